"""A product's result before its last additions, which cost nothing in whatever reads it and a launch anywhere else."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels import simt
from pallas_kernels.simt import Operand, Registers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partial:
    """Stands for an array of this `shape`: the sum over splits of `parts`, from column `start` on."""

    parts: Float[Array, "splits_by_tokens columns"]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    start: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, x: Float[Array, "*tokens width"]) -> "Partial":
        return cls(x.reshape(-1, x.shape[-1]), x.shape)

    @property
    def tokens(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def splits(self) -> int:
        return self.parts.shape[0] // self.tokens

    def cut(self, widths: Sequence[int]) -> list["Partial"]:
        """Neighbouring runs of columns."""
        starts = itertools.accumulate(widths, initial=self.start)
        return [Partial(self.parts, (*self.shape[:-1], w), start) for w, start in zip(widths, starts, strict=False)]

    def total(self) -> Float[Array, "*tokens width"]:
        parts = jnp.split(self.parts[:, self.start : self.start + self.shape[-1]], self.splits)
        # Plain additions, unlike a reduction, fuse into whatever reads the result.
        return functools.reduce(jnp.add, parts).reshape(self.shape)

    __jax_array__ = total  # for `jnp.asarray`

    def load(
        self, token: Operand, column: Operand, offset: Any = 0, *, width: int = 1, pinned: bool = False
    ) -> Registers:
        """`simt.load` of the total, inside a kernel. The parts must be float32."""
        axes = len(np.broadcast_shapes(*(getattr(x, "shape", ()) for x in (token, column, offset))))
        rows = simt.apply(jnp.add, token, np.arange(self.splits).reshape(-1, *[1] * axes) * self.tokens)
        parts: Any = self.parts
        return simt.load(parts, rows, column, self.start + offset, width=width, pinned=pinned).sum(0)
