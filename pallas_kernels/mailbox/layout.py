"""A mailbox is a matrix of words in the host's pinned memory: a row of flags, a ring of reports, and the masks."""

import numpy as np
from jaxtyping import Int32

from pallas_kernels.simt.remote import words_at

RING, MAX_MASKS = 16, 32
FIRST_REPORT, FIRST_MASK = 1, 1 + RING
READY, LIMIT = 0, 1  # the host's flags: the steps whose masks are written, and the steps that may run
POSTED = 32  # the device's, in a cache line of its own: the steps whose reports are written
MAX_REPORT_WORDS = 2048
TILE_WORDS = 512  # a block moves so many at once
PATIENCE_SECONDS = 1.0  # for masks. Windows resets a card whose kernel runs for two.


def row_words(mask_words: int) -> int:
    return max(MAX_REPORT_WORDS, mask_words + -mask_words % TILE_WORDS)


def matrix_at(address: Int32[np.ndarray, "2"], width: int) -> Int32[np.ndarray, "rows width"]:
    return words_at(address, 0, (FIRST_MASK + MAX_MASKS) * width).reshape(-1, width)
