"""Pooling each complete group of tokens into one row."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from ds4jax.models.base import Chunk, Weights
from ds4jax.models.deepseek.config import INDEXED_RATIO, Config
from ds4jax.models.layers import RMSNorm, append, rotate, take_tokens


def state_shapes(
    ratio: int, width: int, *, batch: int, context: int, dtype: DTypeLike
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The values and scores of the latest tokens, as far back as a row reaches; and the rows."""
    groups = 2 if ratio == INDEXED_RATIO else 1
    tail = jax.ShapeDtypeStruct((batch, groups * ratio, 2 * groups * width), jnp.float32)
    return tail, jax.ShapeDtypeStruct((batch, max(1, context // ratio), width), dtype)


class Compressor(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: Config, ratio: int) -> None:
        self.place_bias = nnx.Param(weights.array(f"{name}_ape"))
        self.norm = RMSNorm(weights, f"{name}_norm", config.epsilon)
        self.ratio, self.frequencies = ratio, config.frequencies(ratio)

    @jax.named_scope("compressor")
    def __call__(
        self,
        projected: Float32[Array, "batch tokens values_and_scores"],
        tail: Float32[Array, "batch reach values_and_scores"],
        rows: Float[Array, "batch rows width"],
        chunk: Chunk,
    ) -> tuple[Float32[Array, "batch reach values_and_scores"], Float[Array, "batch rows width"]]:
        (batch, tokens, _), reach, ratio, width = projected.shape, tail.shape[1], self.ratio, rows.shape[2]
        history = jnp.concatenate([tail, projected], axis=1)
        groups = chunk.starts[:, None] // ratio + jnp.arange(-(-tokens // ratio))  # those that the chunk may complete
        ends = (groups + 1) * ratio - chunk.starts[:, None]
        members = take_tokens(history, (ends[..., None] + jnp.arange(reach)).reshape(batch, -1))
        values, scores = jnp.split(members.reshape(*groups.shape, reach, -1), 2, axis=-1)
        scores += jnp.tile(self.place_bias[...], (reach // ratio, 1))

        if ratio == INDEXED_RATIO:  # the group before gives its first half, this group its second
            earlier = (jnp.arange(reach) < ratio)[:, None]
            values, scores = (jnp.where(earlier, x[..., :width], x[..., width:]) for x in (values, scores))
            scores = jnp.where(earlier & (groups == 0)[..., None, None], -jnp.inf, scores)

        pooled = (jax.nn.softmax(scores, axis=2) * values).sum(2)
        new_rows = rotate(self.norm(pooled), groups * ratio, self.frequencies)
        rows = append(rows, new_rows, jnp.where(ends <= chunk.lengths[:, None], groups, -1))
        return take_tokens(history, chunk.lengths[:, None] + jnp.arange(reach)), rows
