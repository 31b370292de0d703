"""Decoders to signed bytes, for `in_bytes`. They take what the format's `Decoder` fetches, in its order of columns."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels import simt
from pallas_kernels.matmul.decoder import HALVES, TABLE_WORDS, merge_last
from pallas_kernels.quant.decode import codebook
from pallas_kernels.simt import Registers

# A member's 64 weights are a sum of terms: a float, times equal groups that are each an integer times some bytes.
Terms = Iterator[tuple[Registers, list[tuple[Registers, Registers]]]]


class ByteDecoder(NamedTuple):
    decode: Callable[..., Terms]  # (*raw, thread, table_smem)
    order: np.ndarray  # of the eight columns of a piece, among its bytes
    table: Callable[[], np.ndarray] | None = None


_IQ2_ORDER = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def _iq2_xxs_table() -> np.ndarray:
    """A nibble for each weight, which selects its magnitude."""
    levels = np.searchsorted([8, 25, 43], codebook("IQ2_XXS"))[:, _IQ2_ORDER]
    return np.resize((levels << 4 * np.arange(8)).sum(1), (1, TABLE_WORDS)).astype(np.int32)


def _iq2_xxs(quants: Registers, scales: Registers, shift: Registers, me: simt.Thread, table_smem: jax.Ref) -> Terms:
    codes, words, pieces = quants[..., ::2, None], quants[..., 1::2, None], np.arange(4)
    magnitudes = simt.word_at(table_smem, simt.dot_bytes(codes, 4 << 8 * pieces, 0))
    # One product moves each sign to bit 2 of its weight's nibble. The eighth makes their count even.
    signs = (words >> 7 * pieces) & 127
    selectors = simt.masked_xor(signs * (0x204081 << 2) + simt.popcount(signs) * 0xC0000000, 0x44444444, magnitudes)
    positive = 0x2B1908 + (me.id << 24)  # no constant, which the assembler would load again for each use
    weights = merge_last(simt.permute_bytes(positive, 0xD5E7F8, selectors[..., None] >> HALVES))
    odd = (words[..., 0] >> 27) | 1
    yield simt.half_to_float(scales >> shift) * 0.125, [(odd[..., i], weights[..., i, :]) for i in range(2)]


def _q2_k(quants: Registers, scales: Registers, factors: Registers, me: simt.Thread, _: jax.Ref) -> Terms:
    """The odd planes stay two bits up, and so do the even ones' scales."""
    scales = simt.permute_bytes(scales[..., 0], scales[..., 1], 0x6420 + 0x1111 * (me.member & 1))
    steps = simt.masked_xor(scales << 2, 0x003C003C, scales & 0x0F000F00)

    def byte(words: Registers, plane: int) -> Registers:
        return simt.permute_bytes(words, 0, 0x4440 + plane)

    planes = [(quants >> 4 * (plane // 2)) & (0x03030303 << 2 * (plane % 2)) for plane in range(4)]
    yield simt.half_to_float(factors) * 0.25, [(byte(steps, plane), planes[plane]) for plane in range(4)]
    floors, ones = scales & 0xF0F0F0F0, simt.full(quants.shape, 0x01010101)
    yield simt.half_to_float(factors >> 16) * -0.0625, [(byte(floors, plane), ones) for plane in range(4)]


BYTE_DECODERS = {
    "IQ2_XXS": ByteDecoder(_iq2_xxs, _IQ2_ORDER, _iq2_xxs_table),
    "Q2_K": ByteDecoder(_q2_k, np.arange(8)),
}
