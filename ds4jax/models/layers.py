"""Layers that architectures share. How their products are merged and launched is decided here alone."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from ds4jax.models.base import Batch, Compute, Weights
from pallas_kernels.matmul import Partial, Projection, matmul, project, swiglu
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.norm import inverse_rms
from pallas_kernels.quant import QuantMatrix

Hidden = Float[Array, "batch tokens embed"]
Streams = Float32[Array, "batch tokens streams embed"]
Projected = Partial  # stands for an array. Operations read it as it is, and `jnp.asarray` gives the array


class Linear(nnx.Module):
    """The matrices of these names, one below the other. Neighbours of one format run as one product."""

    def __init__(self, weights: Weights, compute: Compute, *names: str, dtype: DTypeLike = jnp.float32) -> None:
        matrices, self.sizes = weights.matrices(*names)
        self.weight = nnx.Param(matrices)
        self.compute, self.dtype = compute, dtype

    @property
    def matrices(self) -> tuple[QuantMatrix, ...]:
        return self.weight.get_value()

    def __call__(self, x: Float[Array, "*tokens inputs"] | Projected, *, groups: int = 1) -> Float[Array, "*tokens _"]:
        inputs, backend = jnp.asarray(x).astype(self.compute.dtype), self.compute.backend
        outputs = [matmul(inputs, m, groups=groups, dtype=self.dtype, backend=backend) for m in self.matrices]
        return jnp.concatenate(outputs, axis=-1)

    def projections(self) -> list[Projection]:
        return [Projection(matrix, self.dtype) for matrix in self.matrices]

    def outputs(self, products: Sequence[Partial]) -> list[Partial]:
        """From one result for each projection to one for each name."""
        outputs: list[Partial] = []
        for product in products:
            sizes = self.sizes[len(outputs) :]
            outputs += product.cut(sizes[: list(itertools.accumulate(sizes)).index(product.shape[-1]) + 1])
        return outputs

    def first(self, count: int | None) -> "Linear":
        """The layer with at most so many outputs."""
        if count is None or count >= sum(self.sizes):
            return self
        (matrix,), layer = self.matrices, copy.copy(self)
        layer.weight, layer.sizes = nnx.Param((dataclasses.replace(matrix, words=matrix.words[:count]),)), (count,)
        return layer


class FusedLinear(Linear):
    """One matrix, whose last additions are left to the operation that reads its output."""

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Projected:  # type: ignore[override]
        return project(x.astype(self.compute.dtype), self.projections(), backend=self.compute.backend)[0]


class SwiGLU(Linear):
    """A gate and an up matrix. In a `MergedLinear`, it has one output: `silu(min(gate, limit)) ⊙ clip(up, ±limit)`."""

    def __init__(self, weights: Weights, compute: Compute, gate: str, up: str, limit: float) -> None:
        super().__init__(weights, compute, gate, up)
        self.limit = limit

    def projections(self) -> list[Projection]:
        joined = len(self.matrices) == 1
        return [Projection(self.matrices[0], self.compute.dtype, self.limit)] if joined else super().projections()

    def outputs(self, products: Sequence[Partial]) -> list[Partial]:
        if len(products) == 1:
            return list(products)
        return [Partial.of(swiglu(products[0].total(), products[1].total(), self.limit))]


class MergedLinear(nnx.Module):
    """Layers that share an input. In decode they take one launch."""

    def __init__(self, *layers: Linear) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Float[Array, "*tokens inputs"], *, layers: int | None = None) -> list[Projected]:
        """An output for each name, in order; with `layers`, only for those of the first so many."""
        chosen, compute = list(self.layers)[:layers], self.layers[0].compute
        x, every = x.astype(compute.dtype), [projection for layer in chosen for projection in layer.projections()]
        # Apart, products are lowered once for each format, and not for each mix of formats.
        launches = [every] if x.size <= MAX_TOKENS * x.shape[-1] else [[projection] for projection in every]
        products = (product for launch in launches for product in project(x, launch, backend=compute.backend))
        return [y for layer in chosen for y in layer.outputs([next(products) for _ in layer.projections()])]


class Embedder(nnx.Module):
    """Each token's row of the table, or the embedding given for it: times any `scale`, and copied to any `streams`."""

    def __init__(self, table: Linear, *, scale: float | None = None, streams: int | None = None) -> None:
        self.table, self.scale, self.streams = table, scale, streams

    def __call__(self, batch: Batch) -> Hidden | Streams:
        x = self.table.matrices[0].take(batch.tokens)
        if batch.embeddings is not None:
            x = jnp.where(batch.embeddings.given[..., None], batch.embeddings.values, x)
        x = self.scale * x if self.scale else x
        return jnp.repeat(x[:, :, None], self.streams, axis=2) if self.streams else x


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.weight = nnx.Param(weights.array(name))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return self.weight[...] * (x * inverse_rms(x, self.epsilon))
