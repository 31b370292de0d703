"""An online softmax over a warp's 16 rows, of which a thread has a part of two; and blocks that split its keys."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import THREADS, WARPS, Registers

TILE_HEADS, TILE_KEYS = 16, 32
NOTHING = -1e30  # the score of no key: finite, so that differences are too


class Softmax(NamedTuple):
    best: Registers  # [2]
    shares_sum: Registers  # [2], of this thread's keys
    total: Registers  # [1, 2, columns / 8, 2], as `simt.mma` has it

    @classmethod
    def empty(cls, columns: int) -> "Softmax":
        return cls(simt.full((2,), NOTHING), simt.full((2,), 0.0), simt.full((1, 2, columns // 8, 2), 0.0))

    def weigh(self, scores: Registers) -> tuple["Softmax", Registers]:
        """Takes in `[2, keys]` scores. Returns their shares as pairs, whose product with the values is yet to add."""
        best = simt.maximum(self.best, simt.warp_reduce(lax.max, scores.reduce(lax.max, 1), (1, 2)))
        shares, decay = simt.apply(jnp.exp, scores - best[:, None]), simt.apply(jnp.exp, self.best - best)
        pairs = simt.pack_pair(shares[None, :, ::2], shares[None, :, 1::2])
        return Softmax(best, self.shares_sum * decay + shares.sum(1), self.total * decay[:, None, None]), pairs

    def closed(self) -> "Softmax":
        """With the shares of all its keys, whose sum is below 1 only if there are none."""
        return self._replace(shares_sum=simt.maximum(simt.warp_reduce(operator.add, self.shares_sum, (1, 2)), 1.0))

    def store(
        self, out: Registers, refs: Any, part: Array, heads: Registers, column: Registers, real: Registers
    ) -> None:
        """A warp's `[2, pieces, 8]` outputs, and their weight among the splits. `refs` are from `run_splits`."""
        out_gmem, weights_gmem = refs
        me, rows = simt.thread(), (heads + part * weights_gmem.shape[1])[:, None]
        simt.store(out_gmem, rows, column, out, 32 * np.arange(out.shape[1]), mask=real[:, None])
        log_weight = self.best + simt.apply(jnp.log, self.shares_sum)
        simt.store(weights_gmem, part, heads, log_weight[:, None], mask=real & ((me.warp | me.member) < 1))


def sum_over_warps(scores: Registers, scores_smem: jax.Ref) -> Registers:
    """From each warp's `simt.mma` of a quarter of the width, to `[2, keys]`."""
    me, rows = simt.thread(), np.arange(TILE_KEYS // 8)
    simt.barrier()  # the last tile's scores have been read
    simt.store(scores_smem, rows, 4 * me.id, scores.reshape(-1, 4))
    simt.barrier()
    return (
        simt.load(scores_smem, rows, 4 * (me.id & 31), np.arange(WARPS)[:, None] * 128, width=4).sum(0).reshape(2, -1)
    )


def run_splits(job: simt.Job, queries: Array, splits: int) -> Array:
    """Gives the job its two outputs, and `sum_over_warps`'s scratch before its own. Returns a row for each head."""
    batch, tokens, heads, width = queries.shape
    shapes = ((batch * tokens * splits * heads, width), jnp.bfloat16), ((batch * tokens * splits, heads), jnp.float32)
    scratch = simt.shared(TILE_KEYS // 8, THREADS * 4, jnp.float32), *job.scratch
    [(out, log_weights)] = simt.run(job._replace(out=tuple(jax.ShapeDtypeStruct(*x) for x in shapes), scratch=scratch))
    return _combine_splits(out, log_weights, splits) if splits > 1 else out


def _combine_splits(parts: Array, log_weights: Array, splits: int) -> Array:
    """A block takes one head of one token, and has all its splits in flight at once."""
    tokens, heads, width = len(log_weights) // splits, log_weights.shape[1], parts.shape[1]

    @simt.kernel(
        "combine_splits", blocks=tokens * heads, out=jax.ShapeDtypeStruct((tokens * heads, width), jnp.bfloat16)
    )
    def kernel(block: Array, parts_gmem: jax.Ref, weights_gmem: jax.Ref, out_gmem: jax.Ref) -> None:
        part, head = simt.full((splits,), np.arange(splits)) + lax.div(block, heads) * splits, lax.rem(block, heads)
        wanted = 4 * simt.thread().id + np.arange(0, width, 4 * THREADS)
        columns = simt.minimum(wanted, width - 4)
        logs = simt.load(weights_gmem, part, head)[:, 0]
        values = simt.unpack_pairs(simt.load(parts_gmem, (part * heads + head)[:, None], columns, width=4))
        weights = simt.apply(jnp.exp, logs - logs.reduce(lax.max, 0))
        total = (values * weights[:, None, None]).sum(0) * simt.reciprocal(weights.sum(0))
        simt.store(out_gmem, block, columns, total, mask=wanted < width)

    return kernel(parts, log_weights)
