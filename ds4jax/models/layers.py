"""Layers that architectures share. How their products are merged and launched is decided here alone."""

import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import Batch, Compute, Weights
from pallas_kernels.gradients import dot
from pallas_kernels.matmul import Partial, Projection, matmul, project, swiglu
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.norm import inverse_rms
from pallas_kernels.quant import QuantMatrix
from pallas_kernels.quant.formats import F32

MAX_FUSED_RANK, MAX_FUSED_SPLITS = 32, 2

Hidden = Float[Array, "batch tokens embed"]
Streams = Float32[Array, "batch tokens streams embed"]
Projected = Partial  # stands for an array. Operations read it as it is, and `jnp.asarray` gives the array
type Factors = tuple[Float32[Array, "columns rank"], Float32[Array, "rank rows"]]


class Packed(nnx.Variable):
    """Matrices in their stored format. They have no gradient, so they are no `nnx.Param`."""


@jax.custom_jvp
def _as_product(
    product: Float32[Array, "*tokens rows"], x: Float[Array, "*tokens columns"], matrix: Float32[Array, "rows columns"]
) -> Float32[Array, "*tokens rows"]:
    """Gives a kernel's `x · matrixᵀ` a gradient for the matrix too."""
    return product


@_as_product.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (product, x, matrix), (_, of_x, of_matrix) = primals, tangents
    return product, dot("...c,rc->...r", of_x, matrix) + dot("...c,rc->...r", x, of_matrix)


class Adapter(nnx.Module):
    """LoRA: it adds `scale · (a · b)ᵀ` to each matrix that it names. They share an input, and so one product."""

    def __init__(self, factors: Mapping[str, Factors], scale: float) -> None:
        self.names, self.scale = tuple(factors), scale
        self.lora_a = nnx.LoRAParam(jnp.concatenate([a.T for a, _ in factors.values()]))  # as a matrix is stored
        self.lora_b = nnx.LoRAParam(tuple(jnp.asarray(b) for _, b in factors.values()))

    @property
    def factors(self) -> dict[str, Factors]:
        pairs = zip(jnp.split(self.lora_a[...], len(self.names)), self.lora_b.get_value(), strict=True)
        return {name: (a.T, b) for name, (a, b) in zip(self.names, pairs, strict=True)}

    def projection(self) -> Projection:
        """The first product, which in decode shares the launch of the matrices' own."""
        a, columns = self.lora_a[...].astype(jnp.float32), self.lora_a.shape[1]
        words = jnp.pad(lax.bitcast_convert_type(a, jnp.int32), ((0, 0), (0, F32.row_words(columns) - columns)))
        return Projection(QuantMatrix(words, F32, columns))

    def __call__(
        self, x: Float[Array, "*tokens inputs"], groups: int = 1, projected: Partial | None = None
    ) -> dict[str, Float32[Array, "*tokens _"]]:
        """What it adds to each name's output."""
        tokens, a = x.shape[:-1], self.lora_a[...]
        if projected:
            total = lax.stop_gradient(projected.total())
            # Or XLA would add all the splits up again for each output.
            total = lax.optimization_barrier(total) if projected.splits > MAX_FUSED_SPLITS else total
            low = _as_product(total, x, a)[..., None, :]
        else:
            low = dot("...gc,rc->...gr", x.reshape(*tokens, groups, -1), a)

        def second(low: Array, b: Array) -> Array:
            b = b.reshape(len(b), groups, -1)
            if math.prod(tokens) > MAX_TOKENS or len(b) > MAX_FUSED_RANK:
                return dot("...gr,rgo->...go", low, b)
            first, *rest = (low[..., i, None] * b[i] for i in range(len(b)))
            return sum(rest, first)  # which fuses into whatever reads it

        parts = zip(self.names, jnp.split(self.scale * low, len(self.names), -1), self.lora_b.get_value(), strict=True)
        return {name: second(low, b).reshape(*tokens, -1) for name, low, b in parts}


def _joined(added: Mapping[str, Array], names: Sequence[str], sizes: Sequence[int], tokens: tuple[int, ...]) -> Array:
    """With zeros for the names that have no adapter."""
    pairs = zip(names, sizes, strict=True)
    return jnp.concatenate([added.get(name, jnp.zeros((*tokens, size))) for name, size in pairs], axis=-1)


class Linear(nnx.Module):
    """The matrices of these names, one below the other. Neighbours of one format run as one product."""

    adapter: Adapter | None = None

    def __init__(self, weights: Weights, compute: Compute, *names: str, dtype: DTypeLike = jnp.float32) -> None:
        matrices, self.sizes = weights.matrices(*names)
        self.weight = Packed(matrices)
        self.compute, self.dtype = compute, dtype
        # Without the layer's number, so that layers of one kind still share a program.
        self.names = tuple(re.sub(r"^blk\.[0-9]+\.", "", name) for name in names)

    @property
    def matrices(self) -> tuple[QuantMatrix, ...]:
        return self.weight.get_value()

    @property
    def columns(self) -> int:
        return self.matrices[0].columns

    def __call__(self, x: Float[Array, "*tokens inputs"] | Projected, *, groups: int = 1) -> Float[Array, "*tokens _"]:
        inputs, backend = jnp.asarray(x).astype(self.compute.dtype), self.compute.backend
        if self.adapter and groups == 1:
            apart = Linear.outputs(self, inputs, project(inputs, Linear.projections(self), backend=backend))
            return jnp.concatenate([y.total() for y in apart], axis=-1).astype(self.dtype)
        outputs = [matmul(inputs, m, groups=groups, dtype=self.dtype, backend=backend) for m in self.matrices]
        y = jnp.concatenate(outputs, axis=-1)
        return (y + self.added(inputs, groups)).astype(y.dtype) if self.adapter else y

    def added(self, x: Float[Array, "*tokens inputs"], groups: int = 1) -> Float32[Array, "*tokens _"]:
        """By the adapter, to the output."""
        return _joined(self.adapter(x, groups) if self.adapter else {}, self.names, self.sizes, x.shape[:-1])

    def rows(self, indices: Int32[Array, "*tokens"]) -> Float32[Array, "*tokens inputs"]:
        """Of a layer with one name."""
        rows = self.matrices[0].take(indices)
        if not self.adapter:
            return rows
        ((a, b),) = self.adapter.factors.values()
        return rows + self.adapter.scale * dot("r...,cr->...c", b[:, indices], a)

    def projections(self) -> list[Projection]:
        own = [Projection(matrix, self.dtype) for matrix in self.matrices]
        return [self.adapter.projection(), *own] if self.adapter else own  # the first to start is soon hidden

    def outputs(self, x: Float[Array, "*tokens inputs"], products: Sequence[Partial]) -> list[Partial]:
        """From one result for each projection of `x` to one for each name."""
        added, outputs = self.adapter(x, projected=products[0]) if self.adapter else {}, list[Partial]()
        for product in products[-len(self.matrices) :]:
            rest = self.sizes[len(outputs) :]
            sizes = rest[: list(itertools.accumulate(rest)).index(product.shape[-1]) + 1]
            if added.keys() & (names := self.names[len(outputs) :][: len(sizes)]):
                total = product.total() + _joined(added, names, sizes, x.shape[:-1])
                product = Partial.of(total.astype(product.parts.dtype))
            outputs += product.cut(sizes)
        return outputs

    def tied(self, name: str) -> "Linear":
        """A layer with the same weights, which can have an adapter of its own."""
        layer = copy.copy(self)
        layer.names = (name,)
        return layer

    def first(self, count: int | None) -> "Linear":
        """The layer with at most so many outputs."""
        if count is None or count >= sum(self.sizes):
            return self
        (matrix,), layer = self.matrices, copy.copy(self)
        layer.weight, layer.sizes = Packed((dataclasses.replace(matrix, words=matrix.words[:count]),)), (count,)
        return layer


class FusedLinear(Linear):
    """One matrix, whose last additions are left to the operation that reads its output."""

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Projected:  # type: ignore[override]
        x = x.astype(self.compute.dtype)
        return self.outputs(x, project(x, self.projections(), backend=self.compute.backend))[0]


class SwiGLU(Linear):
    """A gate and an up matrix. In a `MergedLinear`, it has one output: `silu(min(gate, limit)) ⊙ clip(up, ±limit)`."""

    def __init__(self, weights: Weights, compute: Compute, gate: str, up: str, limit: float) -> None:
        super().__init__(weights, compute, gate, up)
        self.limit = limit

    @property
    def _fused(self) -> bool:
        return len(self.matrices) == 1 and not self.adapter

    def projections(self) -> list[Projection]:
        return [Projection(self.matrices[0], self.compute.dtype, self.limit)] if self._fused else super().projections()

    def outputs(self, x: Float[Array, "*tokens inputs"], products: Sequence[Partial]) -> list[Partial]:
        if self._fused:
            return list(products)
        gate, up = super().outputs(x, products)
        return [Partial.of(swiglu(gate.total(), up.total(), self.limit))]


class MergedLinear(nnx.Module):
    """Layers that share an input. In decode they take one launch, but for any that an `nnx.LoRA` has wrapped."""

    def __init__(self, *layers: Linear) -> None:
        self.layers, self.compute = nnx.List(layers), layers[0].compute

    def __call__(
        self, x: Float[Array, "*tokens inputs"], *, layers: int | None = None, apart: bool = False
    ) -> list[Projected]:
        """An output for each name, in order; with `layers`, only for those of the first so many.

        Launched `apart`, the larger can go on while what needs only the smaller runs.
        """
        x, chosen, backend = x.astype(self.compute.dtype), list(self.layers)[:layers], self.compute.backend
        every = [projection for layer in chosen if isinstance(layer, Linear) for projection in layer.projections()]
        # Apart, products are lowered once for each format, and not for each mix of formats.
        launches = (
            [every] if x.size <= MAX_TOKENS * x.shape[-1] and not apart else [[projection] for projection in every]
        )
        products = (product for launch in launches for product in project(x, launch, backend=backend))

        def outputs(layer: Linear | nnx.LoRA) -> list[Partial]:
            if isinstance(layer, Linear):
                return layer.outputs(x, [next(products) for _ in layer.projections()])
            return Partial.of(layer(x)).cut(layer.base_module.sizes)  # type: ignore[union-attr]

        return [y for layer in chosen for y in outputs(layer)]


class Embedder(nnx.Module):
    """Each token's row of the table, or the embedding given for it: times any `scale`, and copied to any `streams`."""

    def __init__(self, table: Linear, *, scale: float | None = None, streams: int | None = None) -> None:
        self.table, self.scale, self.streams = table, scale, streams

    def __call__(self, batch: Batch) -> Hidden | Streams:
        x = self.table.rows(batch.tokens)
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
