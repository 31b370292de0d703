"""The host's side of a pool: it copies records into slots, or puts them where the device can fetch them."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float32, Int32

from ds4jax.experts.host import HostCache
from ds4jax.experts.link import allocate
from ds4jax.experts.slots import Key
from ds4jax.experts.traffic import Traffic
from ds4jax.experts.workers import Workers, link_share
from pallas_kernels.cpu import moves as movers
from pallas_kernels.paging import board
from pallas_kernels.paging.directory import TALLY_SIZE, WAITED
from pallas_kernels.simt.remote import address_of, lead

type Advance = Callable[[int], None]  # is told of the bytes loaded


class Sharing(NamedTuple):
    """What a device needs in order to leave some of a pool's misses to the CPU."""

    address: Int32[np.ndarray | Array, "2"]  # of its jobs
    number: Int32[np.ndarray | Array, ""]  # the pool's, among its workers' sources
    terms: Float32[np.ndarray | Array, "2"]  # of a `Split`


class Pager:
    """An exception in a callback would cost the step its donated buffers. So it is kept for `take_error`, and until
    then every request fails.
    """

    def __init__(self, host: HostCache, layers: tuple[int, ...], experts: int) -> None:
        self.host, self.link, self._layers, self._experts = host, host.link, layers, experts
        self.address: Int32[np.ndarray, "2"] | None = None  # of the board, if there is one
        self.complete = False  # every record is on the board, and stays there
        self.workers: Workers | None = None
        self.sharing: Sharing | None = None  # with them
        self.traffic = Traffic()
        self.tally = np.zeros(TALLY_SIZE, np.int32)  # as it was when last added to `traffic`
        self._error: BaseException | None = None

    def name(self, key: int) -> Key:
        return self._layers[key // self._experts], key % self._experts

    def open_board(self) -> None:
        """If its memory can be pinned. It must come before any record."""
        keys, rows = len(self._layers) * self._experts, {layer: row for row, layer in enumerate(self._layers)}
        words, self._staging = allocate(1, board.words(keys))[0], allocate(board.ROUND, self.host.record_words)
        if self.link.pin(words) and self.link.pin(self._staging):
            self.board, self.address = board.Board.of(words), address_of(words)
            cells, experts, host = self.board.addresses, self._experts, weakref.proxy(self.host)

            def publish(key: Key, slot: int | None) -> None:
                """The device may be reading, so both halves of an address change at once, and the readers go last."""
                cell, readers = cells[rows[key[0]] * experts + key[1]], board.NOBODY
                if slot is not None:
                    readers = board.EITHER if host.lasts_pinned(host.memory[slot]) else board.HOST
                cell.view(np.int64)[0] = readers == board.EITHER and address_of(host.memory[slot]).view(np.int64)[0]
                cell[board.RAM_SLOT] = slot or 0
                cell[board.READERS] = readers

            self.host.publish = publish

    def share_with(self, workers: Workers, number: int, *, link_seconds: float, cpu_seconds: float) -> None:
        """Given the time that each takes for an expert. A fetch beyond the link's share must pay for itself in hits."""
        terms = link_share(link_seconds, cpu_seconds), max(1, link_seconds / cpu_seconds)
        self.workers, self.sharing = workers, Sharing(workers.address, np.array(number, np.int32), np.float32(terms))
        self._counts = self._on_cpu = workers.counts(number)  # as when last given to the host cache, and to `traffic`

    def _count_workers_uses(self) -> list[Key]:
        """Before RAM evicts anything. Returns the experts that it must not."""
        if not (self.workers and self.sharing):
            return []
        earlier, self._counts = self._counts, self.workers.counts(number := int(self.sharing.number))
        self.host.count_use(list(map(self.name, np.flatnonzero(self._counts != earlier).tolist())))
        return list(map(self.name, self.workers.reading(number)))

    def read_log(self) -> bool:
        """Deals with the device's new entries and hints, and returns whether there was an entry."""
        flags, read = self.board.flags, False
        while behind := lead(flags[board.POSTED], flags[board.ANSWERED]):
            number = int(flags[board.ANSWERED]) + max(1, behind - board.RING // 2)  # older ones may be overwritten
            entry = [cell for cell in self.board.log[(number - 1) % board.RING].tolist() if cell[0] >= 0]
            keys, passing = [self.name(cell[0]) for cell in entry], any(cell[2] for cell in entry)
            absent = {keys[place]: place for place, cell in enumerate(entry) if cell[1]}
            if absent and behind == 1:  # or else it has given up waiting
                self._answer(number, keys, absent, passing=passing)
            elif not passing:
                self.host.count_use(keys)
            flags[board.ANSWERED], read = lead(number, 0), True
        if (hints := self.board.hints)[:, 1].any():
            keys, hints[:, 1] = hints[hints[:, 1] > 0, 0].tolist(), 0
            self.host.read_ahead([self.name(key) for key in keys if key >= 0])
        return read

    def _answer(self, number: int, keys: list[Key], absent: dict[Key, int], *, passing: bool) -> None:
        """What the device cannot reach where it lies is copied to a row of the staging area.

        The device goes on as soon as the last is there, and by then RAM has evicted all that it will.
        """
        flags, start = self.board.flags, time.perf_counter()

        def deliver(key: Key, record: np.ndarray, from_disk: bool) -> None:
            if (place := absent.pop(key, None)) is None:
                return
            if not self.host.lasts_pinned(record):
                movers.copy(self._staging[place], record)
                record = self._staging[place]
            self.board.answers[place, :2] = address_of(record)
            self.traffic.from_disk += from_disk
            self.traffic.from_ram -= from_disk  # the device counts every fetch as from RAM
            if not absent:
                self.traffic.stalled_seconds += time.perf_counter() - start
                flags[board.FAILED], flags[board.ANSWERED] = False, lead(number, 0)

        try:
            if not self._error:
                self.host.fetch(keys + self._count_workers_uses(), deliver, passing=passing)
        except BaseException as error:
            self._error = error
        if absent:
            flags[board.FAILED] = True

    def copy(
        self,
        address: int,
        moves: Mapping[int, int],
        *,
        passing: bool,
        keep: bool = True,
        advance: Advance | None = None,
    ) -> None:
        """Fills each key's slot in the pool at this address, and waits."""
        slots = {self.name(key): slot for key, slot in moves.items()}

        def deliver(key: Key, record: np.ndarray, from_disk: bool) -> None:
            self.link.upload(address + slots[key] * record.nbytes, record)
            self.traffic.from_disk += from_disk
            self.traffic.from_ram += not from_disk
            self.traffic.moved_bytes += record.nbytes
            if advance:
                advance(record.nbytes)

        self.host.fetch(list(slots), deliver, passing=passing, keep=keep, uploads=True)

    def fetch(
        self, words: Int32[Array, "slots record"], moves: Int32[Array, "moves 2"], *, passing: bool
    ) -> tuple[Int32[Array, "slots record"], Bool[Array, ""]]:
        """In a step: makes the moves in place, and says whether all were made."""

        def serve(context: Any, outputs: tuple[Any, Any], _: Any, request: Any) -> None:
            try:
                (count, found), *pairs = self.link.download(request, context).tolist()
                if not self._error:
                    self.traffic.from_pool += found
                    if count:
                        start = time.perf_counter()
                        self.copy(self.link.address(outputs[0]), dict(pairs[:count]), passing=passing)
                        self.traffic.stalled_seconds += time.perf_counter() - start
            except BaseException as error:
                self._error = error
            self.link.reply(outputs[1], np.array([self._error is None], np.int32), context)

        call = buffer_callback(serve, (words, jax.ShapeDtypeStruct((1,), jnp.int32)), input_output_aliases={0: 0})
        words, made = call(words, moves)
        return words, made[0] > 0

    def add_tally(self, tally: Int32[np.ndarray, " counts"], record_bytes: int) -> None:
        """The device's counts may have wrapped."""
        added, self.tally = (tally - self.tally).view(np.uint32).tolist(), tally
        found, fetched, guessed, right = added[:WAITED]
        moved_bytes, seconds = (fetched + guessed - right) * record_bytes, max(added[WAITED:]) / 1e6
        self.traffic += Traffic(found, fetched, 0, moved_bytes, seconds, guessed, right)
        if self.workers and self.sharing:
            earlier, self._on_cpu = self._on_cpu, self.workers.counts(int(self.sharing.number))
            computed = int((self._on_cpu - earlier).view(np.uint32).sum())
            self.traffic += Traffic(from_ram=computed, on_cpu=computed)

    def close(self) -> None:
        """Gives back the RAM. JAX's caches keep a pager itself for as long as the process lives."""
        if self.workers:
            self.workers.stop()
        self.workers = None
        for name in "host", "link", "_staging", "board":
            vars(self).pop(name, None)

    def take_error(self) -> BaseException | None:
        """What went wrong in the steps that have finished."""
        error, self._error = self._error, None
        return (self.workers and self.workers.take_error()) or error
