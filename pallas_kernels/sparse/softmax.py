"""An online softmax over a warp's 16 rows, of which a thread has a part of two."""

import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels import simt
from pallas_kernels.simt import Registers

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

    def denominator(self) -> Registers:
        return simt.maximum(simt.warp_reduce(operator.add, self.shares_sum, (1, 2)), 1.0)  # below 1 only if empty
