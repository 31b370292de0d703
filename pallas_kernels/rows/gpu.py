"""Inside a kernel, `rows` is a matrix's ref, or `Int8Rows` of two."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import simt
from pallas_kernels.matmul.integer_decoders import scale_bytes
from pallas_kernels.rows import BLOCK, LARGEST, LEAST_PEAK, Int8Rows, Rows
from pallas_kernels.simt import Operand, Registers

_BLOCK_BITS = BLOCK.bit_length() - 1
_ROUNDER = 1.5 * 2**23  # a float32 of this size has units in its lowest bit

type Fetched = tuple[Registers, ...]  # words; for 8-bit rows, also pairs of scales, and which of each pair is theirs


def as_matrix(rows: Rows) -> Rows:
    """With its sequences one after another, in a type that `load_pairs` takes."""
    rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), rows)
    return rows if isinstance(rows, Int8Rows) else rows.astype(jnp.bfloat16)


def fetch(rows: Any, index: Registers, column: Registers, pieces: np.ndarray) -> Fetched:
    """The loads of `load_pairs`, and nothing that waits for them."""
    row = index[:, None]
    if not isinstance(rows, Int8Rows):
        return (simt.load(rows, row, column, pieces, width=8),)
    refs: Any = rows
    words, block = simt.load(refs.words, row, column >> 2, pieces // 4, width=2), (column + pieces) >> _BLOCK_BITS
    return words, simt.load(refs.scales, row, block & ~1, width=2), block & 1


def as_pairs(fetched: Fetched) -> Registers:
    words, *scales = fetched
    if scales:
        two_scales, which = scales
        words = scale_bytes(words, simt.permute_bytes(two_scales, 0, (0x1010 + 0x2222 * which)[:, None]))
    return words.reshape(words.shape[0], -1)


def load_pairs(rows: Any, index: Registers, column: Registers, pieces: np.ndarray) -> Registers:
    """`[rows, 4 · pieces]` bfloat16 pairs: the eight values from each `column + piece` on."""
    return as_pairs(fetch(rows, index, column, pieces))


def store_runs(rows: Any, row: Operand, columns: Registers, x: Registers, *, mask: Registers) -> None:
    """Writes `[runs, 4]` values. Neighbouring threads hold neighbouring runs, and whole warps must take part."""
    if not isinstance(rows, Int8Rows):
        return simt.store(rows, row, columns, x, mask=mask)
    refs: Any = rows
    peak = simt.warp_reduce(lax.max, simt.apply(jnp.abs, x).reduce(lax.max, 1), 2 ** np.arange(_BLOCK_BITS - 2))
    scale = (simt.pack_pair(0.0, simt.maximum(peak, LEAST_PEAK) * (1 / LARGEST))).view(jnp.float32)[:, None]
    values = (x * simt.reciprocal(scale) + _ROUNDER).view(jnp.int32)
    halves = simt.permute_bytes(values[:, ::2], values[:, 1::2], 0x40)
    simt.store(refs.words, row, columns >> 2, simt.permute_bytes(halves[:, :1], halves[:, 1:], 0x5410), mask=mask)
    simt.store(refs.scales, row, columns >> _BLOCK_BITS, scale, mask=mask & (columns & BLOCK - 1).equals(0))
