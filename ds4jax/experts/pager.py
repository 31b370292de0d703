"""The host's side of a pool: it copies records into slots, by itself or when a step calls back."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Int32

from ds4jax.experts.host import HostCache
from ds4jax.experts.link import Link
from ds4jax.experts.slots import Key
from ds4jax.experts.traffic import Traffic
from pallas_kernels.paging.directory import TALLY_SIZE, WAITED

type Advance = Callable[[int], None]  # is told of the bytes loaded


class Pager:
    """An exception in a callback would cost the step its donated buffers. So it is kept for `take_error`, and until
    then every request fails.
    """

    def __init__(self, host: HostCache, link: Link, layers: tuple[int, ...], experts: int) -> None:
        self.host, self.link, self._layers, self._experts = host, link, layers, experts
        self.traffic = Traffic()
        self.tally = np.zeros(TALLY_SIZE, np.int32)  # as it was when last added to `traffic`
        self._error: BaseException | None = None

    def copy(self, address: int, moves: Mapping[int, int], *, passing: bool, advance: Advance | None = None) -> None:
        """Fills each key's slot in the pool at this address, and waits."""
        slots = {(self._layers[key // self._experts], key % self._experts): slot for key, slot in moves.items()}

        def deliver(key: Key, record: np.ndarray, from_disk: bool) -> None:
            self.link.upload(address + slots[key] * record.nbytes, record)
            self.traffic.from_disk += from_disk
            self.traffic.from_ram += not from_disk
            self.traffic.moved_bytes += record.nbytes
            if advance:
                advance(record.nbytes)

        self.host.fetch(list(slots), deliver, passing=passing)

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

    def close(self) -> None:
        """Gives back the RAM. JAX's caches keep a pager itself for as long as the process lives."""
        del self.host, self.link

    def take_error(self) -> BaseException | None:
        """What went wrong in the steps that have finished."""
        error, self._error = self._error, None
        return error
