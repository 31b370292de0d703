"""Layers that architectures share."""

import itertools

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import Compute, Weights
from pallas_kernels.matmul import matmul


class Linear(nnx.Module):
    """One or more matrices on the same input. Those of one format run as one product."""

    def __init__(self, weights: Weights, compute: Compute, *names: str) -> None:
        matrices, self.sizes = weights.matrices(*names)
        self.matrices = nnx.Param(matrices)
        self.compute = compute

    def __call__(
        self, x: Float[Array, "*tokens inputs"], *, groups: int = 1, dtype: DTypeLike = jnp.float32
    ) -> Float[Array, "*tokens outputs"]:
        x, backend = x.astype(self.compute.dtype), self.compute.backend
        outputs = [matmul(x, m, groups=groups, dtype=dtype, backend=backend) for m in self.matrices.get_value()]
        return jnp.concatenate(outputs, axis=-1)

    def each(self, x: Float[Array, "*tokens inputs"]) -> list[Float32[Array, "*tokens _"]]:
        """One output for each name."""
        return jnp.split(self(x), list(itertools.accumulate(self.sizes[:-1])), axis=-1)

    def rows(self, index: Int32[Array, "*tokens"]) -> Float32[Array, "*tokens inputs"]:
        """The matrix as an embedding table."""
        return self.matrices.get_value()[0].take(index)


def inverse_rms(x: Float[Array, "*tokens width"], epsilon: float) -> Float32[Array, "*tokens 1"]:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.weight = nnx.Param(weights.array(name))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return self.weight[...] * (x * inverse_rms(x, self.epsilon))


def rotate(
    x: Float[Array, "batch tokens *heads width"],
    positions: Int32[Array, "batch tokens"],
    frequencies: tuple[float, ...],
) -> Float32[Array, "batch tokens *heads width"]:
    """RoPE on the last `2 · len(frequencies)` values, as adjacent pairs."""
    angles = positions[..., None] * jnp.array(frequencies, jnp.float32)
    angles = jnp.expand_dims(angles, range(2, x.ndim - 1))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Factors for the whole width make this one pass. The barrier stops XLA from taking each sine again for every head.
    plain = [(0, 0)] * (x.ndim - 1) + [(x.shape[-1] // 2 - len(frequencies), 0), (0, 0)]
    own = jnp.pad(jnp.stack([cos, cos], axis=-1), plain, constant_values=1)
    own, other = lax.optimization_barrier((own, jnp.pad(jnp.stack([-sin, sin], axis=-1), plain)))
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return (pairs * own + pairs[..., ::-1] * other).reshape(x.shape)


def best(scores: Float32[Array, "*tokens experts"], count: int) -> Int32[Array, "*tokens count"]:
    """`lax.top_k`'s indices. They are in range even if a score is NaN."""
    if scores.size > scores.shape[-1]:
        return lax.top_k(scores, count)[1]
    # For one token, counting is quicker than a GPU's sort. For many, XLA takes minutes to compile it.
    index = jnp.arange(scores.shape[-1])
    mine, other = scores[..., :, None], scores[..., None, :]
    ranks = ((other > mine) | ((other == mine) & (index < index[:, None]))).sum(-1)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], index, 0).max(-1)


def take_tokens(x: Float[Array, "batch tokens width"], index: Int32[Array, "batch count"]) -> Float[Array, "..."]:
    """`x[b, index[b]]`, where an index past the end means the last."""
    return jnp.take_along_axis(x, index[..., None], axis=1, mode="clip")


def append(
    log: Float[Array, "batch capacity ..."], rows: Float[Array, "batch rows ..."], places: Int32[Array, "batch rows"]
) -> Float[Array, "batch capacity ..."]:
    """Writes each row at its place, unless that is −1."""
    sequences = jnp.arange(len(log))[:, None]
    return log.at[sequences, places].set(rows.astype(log.dtype), mode="drop", wrap_negative_indices=False)
