"""Operations in which a warp's or a block's threads exchange values. All of them must take part."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.simt import lowering
from pallas_kernels.simt.arithmetic import instruction, join_pairs, split_pairs
from pallas_kernels.simt.launch import primitive
from pallas_kernels.simt.memory import barrier, load, store
from pallas_kernels.simt.registers import THREADS, WARPS, Registers, apply, thread, where

_GRID = (WARPS, 8, 4)  # warp, quad, member


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", pure=False)
def _exchange(word: np.ndarray, distance: np.ndarray) -> np.ndarray:
    return np.take_along_axis(word, np.arange(THREADS) ^ distance, axis=1)


@instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pure=False)
def transpose_tiles(pairs: np.ndarray) -> np.ndarray:
    """Transposes the 8 × 8 matrix in which quad q holds row q, and its member m columns 2m and 2m + 1."""
    return join_pairs(split_pairs(pairs).reshape(-1, WARPS, 8, 8).swapaxes(2, 3).reshape(-1, THREADS, 2))


@instruction("redux.sync.max.s32 $0, $1, -1;", pure=False)
def warp_max(x: np.ndarray) -> np.ndarray:
    """The largest integer in a warp."""
    return np.repeat(x.reshape(-1, WARPS, 32).max(2), 32, axis=1)


def mma(total: Registers, a: Registers, b: Registers) -> Registers:
    """Adds a product of bfloat16 matrices to a float32 one, on the tensor cores, in each warp.

    `a[m, half, k]` are pairs of row `(m, half, quad)`, and `b[n, k]` pairs of column `(n, quad)`. The sum runs over
    `k` and over a quad's members, so a member may hold any features as long as it holds the same in `a` and `b`.
    `total[m, half, n, i]` belongs to row `(m, half, quad)` and column `(n, 2 · member + i)`.

    With an int32 `total`, each word holds four signed bytes in place of a pair.
    """
    (m, _, k), n, dtype = a.shape, b.shape[0], total.dtype
    exact = dtype == jnp.int32
    kind = "k32.row.col.s32.s8.s8.s32" if exact else "k16.row.col.f32.bf16.bf16.f32"

    def values(words: np.ndarray) -> np.ndarray:
        """Floats hold these sums of bytes exactly."""
        return words[..., None].copy().view(np.int8).astype(np.float32) if exact else split_pairs(words)

    def twin(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        left, right = values(a).reshape(2 * m, k, *_GRID, -1), values(b).reshape(n, k, *_GRID, -1)
        left, right = (x.transpose(2, 0, 3, 1, 4, 5).reshape(WARPS, 8 * len(x), -1) for x in (left, right))
        product = (left @ right.mT).reshape(WARPS, 2 * m, 8, n, 8).transpose(1, 3, 0, 2, 4).reshape(2 * m, n, -1, 2)
        return total + product.swapaxes(2, 3).reshape(total.shape).astype(total.dtype)

    def build(total: list, a: list, b: list) -> list:
        text = f"mma.sync.aligned.m16n8{kind} " + "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
        for step, column, row in itertools.product(range(0, k, 2), range(n), range(m)):
            cells = [((2 * row + half) * n + column) * 2 + i for half in (0, 1) for i in (0, 1)]
            inputs = [a[(2 * row + half) * k + step + i] for i in (0, 1) for half in (0, 1)]
            inputs += b[column * k + step :][:2] + [total[cell] for cell in cells]
            for cell, value in zip(cells, lowering.ptx(text, inputs, [dtype] * 4), strict=True):
                total[cell] = value
        return total

    return Registers(primitive(twin, build, [total.value, a.value, b.value], 4 * m * n, dtype), total.shape)


def warp_reduce(fn: Callable[..., Any], x: Registers, distances: Iterable[int]) -> Registers:
    """Folds over threads: distances (1, 2) within a quad, and (4, 8, 16) across quads. Each gets the result."""
    for distance in distances:
        x = apply(fn, x, _exchange(x.view(jnp.int32), distance).view(x.dtype))
    return x


def _warp_totals(total: Registers, totals_smem: jax.Ref) -> Registers:
    me = thread()
    barrier()  # an earlier call may still be reading
    store(totals_smem, 0, me.warp, total[None], mask=(me.id & 31).equals(0))
    barrier()
    return load(totals_smem, 0, 0, width=WARPS)


def block_reduce(fn: Callable[..., Any], x: Registers, totals_smem: jax.Ref) -> Registers:
    """Folds over one value from every thread. The scratch is `[1, WARPS]`."""
    return _warp_totals(warp_reduce(fn, x, (1, 2, 4, 8, 16)), totals_smem).reduce(fn, 0)


def block_sum(x: Registers, totals_smem: jax.Ref) -> Registers:
    return block_reduce(operator.add, x, totals_smem)


def block_scan(x: Registers, totals_smem: jax.Ref) -> Registers:
    """The sum of one integer from each thread before this one. The scratch is `[1, WARPS]`."""
    me, before = thread(), x * 0
    for distance in (1, 2, 4, 8, 16):
        other = _exchange(x, distance)
        before, x = before + where((me.id & distance) > 0, other, 0), x + other
    return before + where(me.warp > np.arange(WARPS), _warp_totals(x, totals_smem), 0).sum(0)
