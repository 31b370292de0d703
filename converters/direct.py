"""Large reads that go round the system's file cache, where that is possible and no slower."""

import contextlib
import io
import itertools
import mmap
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

ALIGNMENT_BYTES = 4096  # of a direct read's offset, size and memory
HUGE_PAGE_BYTES = 2 << 20
TRIALS = 16  # timed reads of each kind
TOLERATED = 1.5  # how much slower direct reads may be


def allocate_pages(size_bytes: int) -> UInt8[np.ndarray, " bytes"]:
    """Memory that a disk can write to, in few pieces if the system has huge pages. It takes RAM only as it is used."""
    memory = mmap.mmap(-1, -(-size_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_DONTFORK)  # a fork would copy whatever is pinned
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size_bytes)


class DirectReader:
    """A second way into an open file. What it leaves unread, for whatever reason, is left to an ordinary read."""

    def __init__(self, path: Path, buffered: io.FileIO) -> None:
        self._buffered, self._direct, self._random = buffered, None, random.Random(0)
        self._seconds_per_byte: dict[bool, list[float]] = {True: [], False: []}  # by whether the read was direct
        self._turns = itertools.cycle((True, False))
        with contextlib.suppress(OSError, AttributeError):  # not on this file system, or not on Linux
            direct = io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))
            if os.path.sameopenfile(direct.fileno(), buffered.fileno()):
                self._direct = direct
            else:  # another file has just taken the name
                direct.close()

    def read(self, out: memoryview, offset_bytes: int) -> int:
        """Returns how many of the first bytes of `out` it filled."""
        size = len(out) - len(out) % ALIGNMENT_BYTES
        if not size or (np.asarray(out).ctypes.data | offset_bytes) % ALIGNMENT_BYTES:
            return 0
        return self.attempt(lambda descriptor: os.preadv(descriptor, [out[:size]], offset_bytes), offset_bytes, size)

    def attempt(self, read: Callable[[int], int], offset_bytes: int, size_bytes: int) -> int:
        """`read` takes a descriptor, reads whole pages that include these bytes, and returns how many bytes it got."""
        if not self._direct or self._is_cached(offset_bytes, size_bytes):
            return 0
        direct, start = self._goes_direct(), time.perf_counter()
        try:
            count = read((self._direct if direct else self._buffered).fileno())
        except OSError:
            return 0
        if count and len(trials := self._seconds_per_byte[direct]) < TRIALS:
            trials.append((time.perf_counter() - start) / count)
        return count

    def _is_cached(self, offset_bytes: int, size_bytes: int) -> bool:
        """Asking about a byte brings it into the cache, so a different one is asked about each time."""
        place = offset_bytes + self._random.randrange(size_bytes)
        try:
            return os.preadv(self._buffered.fileno(), [bytearray(1)], place, os.RWF_NOWAIT) > 0
        except (OSError, AttributeError):
            return False

    def _goes_direct(self) -> bool:
        direct, buffered = self._seconds_per_byte[True], self._seconds_per_byte[False]
        if min(len(direct), len(buffered)) < TRIALS:
            return next(self._turns)  # in turn, so that both kinds meet the same queue
        return statistics.median(direct) <= TOLERATED * statistics.median(buffered)

    def close(self) -> None:
        if self._direct:
            self._direct.close()
