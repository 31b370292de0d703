"""Layers that architectures share."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import Compute, Weights
from pallas_kernels.matmul import Partial, Projection, matmul, project, swiglu
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.norm import inverse_rms


class Linear(nnx.Module):
    """One or more matrices on the same input. Those of one format run as one product."""

    def __init__(self, weights: Weights, compute: Compute, *names: str, dtype: DTypeLike = jnp.float32) -> None:
        matrices, self.sizes = weights.matrices(*names)
        self.matrices = nnx.Param(matrices)
        self.compute, self.dtype = compute, dtype

    def __call__(self, x: Float[Array, "*tokens inputs"], *, groups: int = 1) -> Float[Array, "*tokens outputs"]:
        x, backend = x.astype(self.compute.dtype), self.compute.backend
        outputs = [matmul(x, m, groups=groups, dtype=self.dtype, backend=backend) for m in self.matrices.get_value()]
        return jnp.concatenate(outputs, axis=-1)

    def each(self, x: Float[Array, "*tokens inputs"]) -> list[Float32[Array, "*tokens _"]]:
        """One output for each name."""
        return jnp.split(self(x), list(itertools.accumulate(self.sizes[:-1])), axis=-1)

    def projections(self) -> list[Projection]:
        return [Projection(matrix, self.dtype) for matrix in self.matrices.get_value()]

    def outputs(self, products: Sequence[Partial]) -> list[Partial]:
        """From one result for each projection to one for each name."""
        outputs: list[Partial] = []
        for product in products:
            sizes = self.sizes[len(outputs) :]
            outputs += product.cut(sizes[: list(itertools.accumulate(sizes)).index(product.shape[-1]) + 1])
        return outputs

    def rows(self, index: Int32[Array, "*tokens"]) -> Float32[Array, "*tokens inputs"]:
        """The matrix as an embedding table."""
        return self.matrices.get_value()[0].take(index)

    def first(self, count: int | None) -> "Linear":
        """The layer with at most so many outputs."""
        if count is None or count >= sum(self.sizes):
            return self
        (matrix,), layer = self.matrices.get_value(), copy.copy(self)
        layer.matrices, layer.sizes = nnx.Param((dataclasses.replace(matrix, words=matrix.words[:count]),)), (count,)
        return layer


class SwiGLU(Linear):
    """A gate and an up matrix. Through `together`, it has one output: `silu(min(gate, limit)) ⊙ clip(up, ±limit)`."""

    def __init__(self, weights: Weights, compute: Compute, gate: str, up: str, limit: float) -> None:
        super().__init__(weights, compute, gate, up)
        self.limit = limit

    def projections(self) -> list[Projection]:
        matrices = self.matrices.get_value()
        return (
            [Projection(matrices[0], self.compute.dtype, self.limit)] if len(matrices) == 1 else super().projections()
        )

    def outputs(self, products: Sequence[Partial]) -> list[Partial]:
        if len(products) == 1:
            return list(products)
        return [Partial.of(swiglu(products[0].total(), products[1].total(), self.limit))]


def together(x: Float[Array, "*tokens inputs"], *layers: Linear) -> list[Partial]:
    """The outputs for all these layers' names, in order. In decode they take one launch."""
    compute, projections = layers[0].compute, [layer.projections() for layer in layers]
    x, every = x.astype(compute.dtype), list(itertools.chain(*projections))
    # Apart, products are lowered once for each format, and not for each mix of formats.
    launches = [every] if x.size <= MAX_TOKENS * x.shape[-1] else [[projection] for projection in every]
    products = (product for launch in launches for product in project(x, launch, backend=compute.backend))
    return [
        y for layer, own in zip(layers, projections, strict=True) for y in layer.outputs([next(products) for _ in own])
    ]


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.weight = nnx.Param(weights.array(name))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return self.weight[...] * (x * inverse_rms(x, self.epsilon))


def best(scores: Float32[Array, "*tokens experts"], count: int) -> Int32[Array, "*tokens count"]:
    """`lax.top_k`'s indices. They are in range even if a score is NaN."""
    if scores.size > scores.shape[-1]:
        return lax.top_k(scores, count)[1]
    # For one token, counting is quicker than a GPU's sort. For many, XLA takes minutes to compile it.
    index = jnp.arange(scores.shape[-1])
    mine, other = scores[..., :, None], scores[..., None, :]
    ranks = ((other > mine) | ((other == mine) & (index < index[:, None]))).sum(-1)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], index, 0).max(-1)
