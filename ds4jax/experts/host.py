"""Expert records in RAM, read from disk in parallel."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from converters import ModelFiles
from ds4jax.experts.link import Link, allocate
from ds4jax.experts.slots import Key, Slots
from pallas_kernels.cpu import moves
from pallas_kernels.host import threads
from pallas_kernels.paging.directory import stride_words

READERS = min(16, 4 * threads())
READS_IN_FLIGHT = 2 * READERS  # and so the staging slots, for records that are not kept
PIN_STEP = 32  # slots
GUESS_SLOTS, GUESS_SHARE = 4, 0.25  # set aside for reading ahead: at most so many, and that share of all

Deliver = Callable[[Key, np.ndarray, bool], None]  # (key, record, whether it came from disk)
Publish = Callable[[Key, int | None], None]  # (key, its slot, or None once it has lost that)


def _run_here(function: Callable[..., Any], *operands: Any, **options: Any) -> Future[None]:
    """In place of `submit`, for a caller that would only wait: waking a thread and being woken take 0.2 ms."""
    outcome = Future[None]()
    try:
        outcome.set_result(function(*operands, **options))
    except Exception as error:
        outcome.set_exception(error)
    return outcome


class HostCache:
    """Slots of one size. Empty ones are given out in order, so those that could be pinned go first."""

    def __init__(self, files: ModelFiles, record_words: int, slots: int, link: Link, *, half_life: float) -> None:
        self._files, self.record_words, self.link = files, record_words, link
        self._slots, self._lock = Slots(slots, half_life), threading.Lock()
        self.memory = allocate(slots + READS_IN_FLIGHT, stride_words(record_words))
        self._readers = ThreadPoolExecutor(READERS, "ds4jax-read")
        self.publish: Publish = lambda key, slot: None
        self._pinned = np.zeros(slots, bool)
        self._guessed: dict[Key, tuple[int, Future[None]]] = {}  # with their slots, oldest first
        self._spare: list[int] = []  # slots for further guesses
        self._guess_slots = 0  # none until there has been a guess to read
        self._stages = link.pin(self.memory[slots:]) and link.overlaps

    def pin_slots(self) -> None:
        """As many as the driver allows. Pinning waits for the device, so it is not left until a step needs them."""
        slots = self.memory[: self._slots.count]
        steps = self._readers.map(self.link.pin, (slots[i : i + PIN_STEP] for i in range(0, len(slots), PIN_STEP)))
        self._pinned = np.repeat(list(steps), PIN_STEP)[: len(slots)].astype(bool)

    @property
    def pinned(self) -> int:
        return int(self._pinned.sum())

    @property
    def empty(self) -> int:
        return self._slots.empty

    @property
    def untouched_bytes(self) -> int:
        """RAM that it has yet to take, at most. Pinning takes it at once."""
        return min(self.empty, self._slots.count - self.pinned * self.link.overlaps) * self.memory.strides[0]

    def lasts_pinned(self, record: np.ndarray) -> bool:
        """Whether a record that was delivered is in a slot of its own, which the device can read."""
        slot = (record.ctypes.data - self.memory.ctypes.data) // self.memory.strides[0]
        return slot < self._slots.count and bool(self._pinned[slot])

    def held(self) -> list[Key]:
        with self._lock:
            return self._slots.held()

    def count_use(self, keys: Sequence[Key]) -> None:
        """Of records that the device fetched by itself."""
        with self._lock:
            self._slots.find(keys)

    def read_ahead(self, keys: Sequence[Key]) -> None:
        """Starts to read the first of these guesses that RAM lacks. It evicts nothing: `fetch` sets slots aside."""
        with self._lock:
            key = next((key for key in keys if key not in self._slots), None)
            if key is None or key in self._guessed:
                return
            self._guess_slots = min(GUESS_SLOTS, int(GUESS_SHARE * self._slots.count))
            if not self._spare and (unused := [old for old, (_, read) in self._guessed.items() if read.done()]):
                self._spare.append(self._guessed.pop(unused[0])[0])
            if self._spare:
                self._guessed[key] = (slot := self._spare.pop()), self._read(key, slot)

    def _claim(self) -> int | None:
        return self._slots.claim(lambda evicted: self.publish(evicted, None))

    def _read(self, key: Key, slot: int, *, here: bool = False) -> Future[None]:
        run = _run_here if here else self._readers.submit
        return run(self._files.read_expert, *key, self._record(slot), direct=True)

    def _record(self, slot: int) -> np.ndarray:
        return self.memory[slot, : self.record_words]

    def _start(self, key: Key, staging: list[int], *, keep: bool, here: bool) -> tuple[int, Future[None]]:
        """A slot and the read that fills it, which a guess may have started. One that failed is made again."""
        if key in self._guessed:
            slot, read = self._guessed.pop(key)
            return slot, self._read(key, slot) if read.done() and read.exception() else read
        kept = self._claim() if keep else None
        return (slot := staging.pop() if kept is None else kept), self._read(key, slot, here=here)

    def fetch(
        self, keys: Sequence[Key], deliver: Deliver, *, passing: bool, keep: bool = True, uploads: bool = False
    ) -> None:
        """Hands over each record. Nothing is still being read or uploaded when it returns or raises.

        Those that come from disk take slots only if they are to be kept, and nothing is evicted once the last has
        been handed over. For `uploads`, the readers copy pageable records to pinned memory, which the driver would do
        on one thread.
        """
        with self._lock:
            found = self._slots.find(keys, passing=passing)
            pageable = {key for key, slot in found.items() if uploads and self._stages and not self._pinned[slot]}
            unread = collections.deque(key for key in keys if key not in found or key in pageable)
            staging, uploading = list(range(self._slots.count, len(self.memory))), list[int]()
            reads: collections.deque[tuple[Key, int, Future[None]]] = collections.deque()

            while not passing and len(self._spare) + len(self._guessed.keys() - keys) < self._guess_slots:
                if (spare := self._claim()) is None:
                    break
                self._spare.append(spare)

            def start_reads() -> None:
                if len(uploading) >= READERS:
                    self.link.wait()
                    staging.extend(uploading)
                    uploading.clear()
                while unread and len(reads) + len(uploading) < READS_IN_FLIGHT:
                    if (key := unread.popleft()) in pageable:
                        records = self._record(slot := staging.pop()), self._record(found[key])
                        reads.append((key, slot, self._readers.submit(moves.copy, *records)))
                    else:
                        reads.append((key, *self._start(key, staging, keep=keep, here=not (unread or uploads))))

            def end_read() -> None:
                key, slot, read = reads[0]
                failed = read.exception()
                reads.popleft()
                if slot >= self._slots.count:
                    uploading.append(slot)
                elif failed:
                    self._slots.release(slot)
                else:
                    self._slots.commit(key, slot)
                    self.publish(key, slot)

            try:
                start_reads()
                for key in found.keys() - pageable:
                    deliver(key, self._record(found[key]), False)
                while reads:
                    key, slot, read = reads[0]
                    read.result()
                    deliver(key, self._record(slot), key not in found)
                    end_read()
                    start_reads()
            finally:
                while reads:
                    end_read()
                self.link.wait()
