"""Making pairs of bfloat16 weights, two to a register, from bytes and scales."""

from collections.abc import Iterator

import numpy as np

from pallas_kernels import simt
from pallas_kernels.simt import Operand, Registers

Pieces = Iterator[Registers]  # each [..., 4]: the pairs of eight adjacent columns

HALVES = np.array([0, 16])
SPREAD = np.array([0x4140, 0x4342])  # a word's four bytes, as the low bytes of two pairs
ONES, SIGNS = 0x3F803F80, 0x80008000


def merge_last(x: Registers) -> Registers:
    return x.reshape(*x.shape[:-2], -1)


def twice(x: Registers) -> Registers:
    return simt.pack_pair(x, x)


def look_up(low: Registers, high: Registers, selectors: Registers) -> Registers:
    """Each byte of two words of selectors picks one of the four bfloat16 values in `low` and `high`."""
    return merge_last(simt.permute_bytes(low[..., None, None], high[..., None, None], selectors[..., None] >> HALVES))


def affine(words: Registers, centre: int, step: Registers, middle: Operand = SIGNS) -> Registers:
    """From `[..., n]` words of bytes below 128 to `[..., 2n]` pairs: `(byte − centre) · step + middle`."""
    raised = merge_last(simt.permute_bytes(words[..., None], 0x43, SPREAD))  # 128 + byte
    return simt.fma_pairs(simt.fma_pairs(raised, ONES, (0xC300 + centre) * 0x10001), step, middle)
