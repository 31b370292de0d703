"""Expert records in RAM, read from disk in parallel."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from converters import ModelFiles
from ds4jax.experts.link import Link
from ds4jax.experts.slots import Key, Slots

STAGING_SLOTS = 32  # the room that reads need when nothing is to be kept
SLOTS_PER_ALLOCATION = 32


class HostCache:
    """Records of one size. RAM is taken as slots are first used; with no slots, every fetch reads the disk."""

    def __init__(self, files: ModelFiles, record_words: int, slots: int, link: Link, half_life: float) -> None:
        self._files, self._record_words, self._link = files, record_words, link
        self._slots, self._keeps = Slots(slots or STAGING_SLOTS, half_life), slots > 0
        self._memory: list[np.ndarray] = []
        self._readers = ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1)), "ds4jax-read")

    def _record(self, slot: int) -> np.ndarray:
        while slot >= len(self._memory):
            count = min(SLOTS_PER_ALLOCATION, self._slots.count - len(self._memory))
            self._memory.extend(self._link.allocate(count, self._record_words))
        return self._memory[slot]

    def fetch(self, keys: Sequence[Key], upload: Callable[[Key, np.ndarray, bool], None]) -> None:
        """Hands each record to `upload` as it arrives, with whether it came from disk.

        If a read fails, the others end before the error is raised.
        """
        for batch in itertools.batched(keys, self._slots.count):
            self._link.wait()  # an earlier upload may still be reading a slot that is claimed below
            found = self._slots.find(batch)
            claimed = {key: self._slots.claim() for key in batch if key not in found}
            reads = {}
            try:
                for key, slot in claimed.items():
                    reads[key] = self._readers.submit(self._files.read_expert, *key, self._record(slot))
                for key, slot in found.items():
                    upload(key, self._record(slot), False)
                for key, read in reads.items():
                    read.result()
                    upload(key, self._record(claimed[key]), True)
            finally:
                for key, slot in claimed.items():
                    if key in reads and reads[key].exception() is None and self._keeps:
                        self._slots.commit(key, slot)
                    else:
                        self._slots.release(slot)
