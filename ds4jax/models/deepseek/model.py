"""The residual streams, and the sublayers that read and write them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import (
    Batch,
    Compute,
    Experts,
    Footprint,
    LayerCache,
    Model,
    Routes,
    Weights,
    read_config,
    suits_kernels,
)
from ds4jax.models.deepseek.attention import Attention, state_shapes
from ds4jax.models.deepseek.config import Config
from ds4jax.models.deepseek.moe import Moe
from ds4jax.models.layers import Linear, RMSNorm, together
from pallas_kernels.hyper import HyperConfig, read_streams
from pallas_kernels.indexer import SCORES_PER_TOKEN
from pallas_kernels.norm import inverse_rms

Streams = Float32[Array, "batch tokens streams embed"]
Output = Float32[Array, "batch tokens embed"]


class Embedder(nnx.Module):
    def __init__(self, weights: Weights, config: Config, compute: Compute) -> None:
        self.table = Linear(weights, compute, "token_embd")
        self.streams = config.streams

    def __call__(self, batch: Batch) -> Streams:
        return jnp.repeat(self.table.rows(batch.tokens)[:, :, None], self.streams, axis=2)


class HyperConnection(nnx.Module):
    def __init__(self, weights: Weights, name: str, norm: str, config: Config, compute: Compute) -> None:
        self.project = Linear(weights, compute, f"{name}_fn")
        self.scale, self.base = nnx.Param(weights.array(f"{name}_scale")), nnx.Param(weights.array(f"{name}_base"))
        self.norm = RMSNorm(weights, norm, config.epsilon)
        self.config = HyperConfig(config.sinkhorn_iterations, config.hyper_epsilon, config.epsilon)
        self.compute = compute

    @jax.named_scope("hyper_connection")
    def __call__(self, streams: Streams) -> tuple[Float[Array, "batch tokens embed"], Callable[[Output], Streams]]:
        """Returns a sublayer's input, and the function that takes its output into the streams."""
        batch, tokens, count, embed = streams.shape
        flat = streams.reshape(-1, count, embed)
        (projected,) = together(flat.reshape(batch * tokens, -1), self.project)
        parameters = self.scale[...], self.base[...], self.norm.weight[...]
        x, post, mix = read_streams(
            flat, projected, *parameters, config=self.config, dtype=self.compute.dtype, backend=self.compute.backend
        )

        def write(y: Output) -> Streams:
            mixed = sum(mix[:, i, :, None] * flat[:, i, None] for i in range(count))
            return (post[..., None] * y.reshape(-1, 1, embed) + mixed).reshape(streams.shape)

        return x.reshape(batch, tokens, embed), write


class Block(nnx.Module):
    def __init__(self, weights: Weights, config: Config, layer: int, compute: Compute) -> None:
        name = f"blk.{layer}"
        self.before_attention = HyperConnection(weights, f"{name}.hc_attn", f"{name}.attn_norm", config, compute)
        self.attention = Attention(weights, name, config, config.ratios[layer], compute)
        self.before_moe = HyperConnection(weights, f"{name}.hc_ffn", f"{name}.ffn_norm", config, compute)
        self.moe = Moe(weights, name, config, layer, compute)

    def __call__(
        self, streams: Streams, state: LayerCache, chunk: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        x, write = self.before_attention(streams)
        y, state = self.attention(x, state, chunk)
        x, write = self.before_moe(write(y))
        return write(self.moe(x, chunk.tokens, experts)), state

    def route(self, x: Float[Array, "batch tokens embed"], tokens: Int32[Array, "batch tokens"]) -> Routes:
        return self.moe.route(x, tokens)


class Head(HyperConnection):
    """A hyper-connection that only reads."""

    def __init__(self, weights: Weights, output: Linear, config: Config, compute: Compute) -> None:
        super().__init__(weights, "output_hc", "output_norm", config, compute)
        self.output = output

    @jax.named_scope("head")
    def __call__(self, streams: Streams) -> Float32[Array, "batch tokens vocab"]:  # type: ignore[override]
        flat = streams.reshape(*streams.shape[:2], -1)
        projected = self.project(flat) * inverse_rms(flat, self.config.norm_epsilon)
        pre = jax.nn.sigmoid(self.scale[...] * projected + self.base[...]) + self.config.epsilon
        return self.output(self.norm((pre[..., None] * streams).sum(2)))


class DeepSeekV4(Model):
    def __init__(self, keys: Mapping[str, Any], weights: Weights, compute: Compute) -> None:
        config = read_config(Config, keys)
        self.embed = Embedder(weights, config, compute)
        self.blocks = nnx.List(Block(weights, config, layer, compute) for layer in range(len(config.ratios)))
        self.head = Head(weights, Linear(weights, compute, "output"), config, compute)

    @staticmethod
    def footprint(
        keys: Mapping[str, Any], *, batch: int, context: int, dtype: DTypeLike, kv: DTypeLike | None = None
    ) -> Footprint:
        c = read_config(Config, keys)
        state = tuple(state_shapes(c, ratio, batch=batch, context=context, dtype=dtype, kv=kv) for ratio in c.ratios)
        widths = (c.embed, c.head_width, c.query_rank, c.output_groups * c.output_rank, c.expert_width, c.index_width)
        scratch = _scratch_bytes(c, on_kernels=suits_kernels(dtype, widths))
        return Footprint(state, scratch, widths, jax.ShapeDtypeStruct((c.streams, c.embed), jnp.float32))


def _scratch_bytes(c: Config, *, on_kernels: bool) -> int:
    """For each token of a chunk."""
    streams, queries = c.streams * c.embed, c.heads * c.head_width
    experts = c.active * (c.embed + c.expert_width)
    if not on_kernels:
        return 4 * (4 * streams + 3 * queries + experts + SCORES_PER_TOKEN)
    attention = 2 * 2 * queries  # and its output
    indexer = 2 * queries + 2 * 2 * c.index_heads * c.index_width + 5 * SCORES_PER_TOKEN
    moe = 4 * streams + 2 * experts
    # Beside a block's temporaries lie the streams, and as much again if a small pool takes a layer in waves.
    return max(attention, indexer, moe) + 2 * c.embed + 2 * 4 * streams
