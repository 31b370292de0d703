"""A pool's *board*: words in pinned memory that say where each record is, and through which the device asks for more.

It is made of cells of four words. The host keeps a cell for each key, with the record's address, or zero if the device
cannot reach it. The device logs the keys that it fetches, `ROUND` at a time, so that the host can count their uses. If
one of those has no address, the device waits for the host's answer. Only then does the host take a record away. The
device also hints at the keys that it may need next. Nothing waits for a hint, and one may be lost.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64

from pallas_kernels.simt.remote import words_at

CELL = 4
ROUND, RING = 16, 256
ANSWERED, FAILED = 0, 1  # the host's flags: the entries that it has dealt with, and whether it could not answer
ZERO = 2  # which nobody writes
POSTED = 32  # the device's, in a cache line of its own: the entries in the log
ANSWERS = 64
HINTS = ANSWERS + ROUND * CELL
LOG = HINTS + ROUND * CELL
ADDRESSES = LOG + RING * ROUND * CELL
RAM_SLOT, READERS = 2, 3  # in a key's cell, after its address
NOBODY, EITHER, HOST = 0, 1, 2  # who can read a record: it is on disk, in pinned RAM, or in pageable RAM
PATIENCE_SECONDS = 30.0  # for an answer


def words(keys: int) -> int:
    return ADDRESSES + keys * CELL


class Board(NamedTuple):
    """Views of its parts."""

    flags: Int32[np.ndarray, " words"]
    answers: Int32[np.ndarray, "round cell"]  # an address for each key of the entry
    hints: Int32[np.ndarray, "round cell"]  # like an entry of the log
    log: Int32[np.ndarray, "ring round cell"]  # a key or −1; whether it has no address; whether it is a prompt's
    addresses: Int32[np.ndarray, "keys cell"]

    @classmethod
    def of(cls, memory: Int32[np.ndarray, " words"]) -> "Board":
        flags, *cells = np.split(memory, [ANSWERS, HINTS, LOG, ADDRESSES])
        answers, hints, log, addresses = (part.reshape(-1, CELL) for part in cells)
        return cls(flags, answers, hints, log.reshape(RING, ROUND, CELL), addresses)

    def signs(self) -> Int64[np.ndarray, "pairs 2"]:
        """The addresses of words that differ from each other while there is an entry or a hint for the host."""
        pairs = (self.flags[POSTED:], self.flags[ANSWERED:]), *((hint[1:], self.flags[ZERO:]) for hint in self.hints)
        return np.array([[words.ctypes.data for words in pair] for pair in pairs], np.int64)

    @classmethod
    def at(cls, address: Int32[np.ndarray, "2"], keys: int = 0) -> "Board":
        return cls.of(words_at(address, 0, words(keys)))
