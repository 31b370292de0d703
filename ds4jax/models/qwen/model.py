"""Layers of a delta net or sparse attention, and then experts. The n-gram embedding comes before one of them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from ds4jax.models.base import (
    Batch,
    Compute,
    Experts,
    Footprint,
    LayerCache,
    Model,
    Routes,
    Tokens,
    Weights,
    WeightsAndTables,
    read_config,
    suits_kernels,
)
from ds4jax.models.layers import Linear
from ds4jax.models.qwen import attention, delta_net, ngrams
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.moe import Moe
from ds4jax.models.qwen.streams import Hidden, HyperConnection, Streams
from pallas_kernels import WIDTH_MULTIPLE
from pallas_kernels.delta.rule import SPAN
from pallas_kernels.indexer import SCORES_PER_TOKEN
from pallas_kernels.sparse.reference import TURNS


class Embedder(nnx.Module):
    def __init__(self, weights: Weights, config: Config, compute: Compute) -> None:
        self.table, self.streams = Linear(weights, compute, "token_embd"), config.streams

    def __call__(self, batch: Batch) -> Streams:
        return jnp.repeat(self.table.rows(batch.tokens)[:, :, None], self.streams, axis=2)


class Block(nnx.Module):
    """Its `recurrent` is a pair: the mixer's, and the n-grams' or nothing."""

    def __init__(self, weights: WeightsAndTables, config: Config, layer: int, compute: Compute) -> None:
        name = f"blk.{layer}"
        self.ngrams = ngrams.Ngrams(weights, name, config, compute) if layer in config.ngram_layers else None
        self.before_mixer = HyperConnection(weights, f"{name}.hc_attn", config.epsilon, compute)
        self.mixer = (
            delta_net.DeltaNet(weights, name, config, compute)
            if config.recurrent[layer]
            else attention.Attention(weights, name, config, config.ratios[layer], compute)
        )
        self.before_moe = HyperConnection(weights, f"{name}.hc_ffn", config.epsilon, compute)
        self.moe = Moe(weights, name, config.active, compute)

    def __call__(
        self, streams: Streams, state: LayerCache, chunk: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        recent, history = state.recurrent
        if self.ngrams:
            added, history = self.ngrams(streams, history, chunk)
            streams += added
        x, write = self.before_mixer(streams)
        y, (recent, log) = self.mixer(x, LayerCache(recent, state.kv), chunk)
        x, write = self.before_moe(write.streams, write.of(y))
        return write(self.moe(x, experts)), LayerCache((recent, history), log)

    def route(self, x: Hidden, tokens: Int32[Array, "batch tokens"]) -> Routes:
        return self.moe.route(x)


class Head(nnx.Module):
    def __init__(self, weights: Weights, output: Linear, config: Config, compute: Compute) -> None:
        self.read = HyperConnection(weights, "output_hc", config.epsilon, compute, writes=False)
        self.output = output

    @jax.named_scope("head")
    def __call__(self, streams: Streams) -> Float32[Array, "batch tokens vocab"]:
        return self.output(self.read(streams)[0])


class QwenFlashNext(Model):
    def __init__(self, keys: Mapping[str, Any], weights: WeightsAndTables, compute: Compute) -> None:
        config = read_config(Config, keys)
        self.embed = Embedder(weights, config, compute)
        self.blocks = nnx.List(Block(weights, config, layer, compute) for layer in range(len(config.recurrent)))
        self.head = Head(weights, Linear(weights, compute, "output"), config, compute)

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        for block in self.blocks:
            if block.ngrams:
                block.ngrams.prefetch(tokens, following)

    @staticmethod
    def footprint(
        keys: Mapping[str, Any], *, batch: int, context: int, dtype: DTypeLike, kv: DTypeLike | None = None
    ) -> Footprint:
        c = read_config(Config, keys)

        def layer_shapes(layer: int) -> LayerCache:
            recent, log = (
                delta_net.state_shapes(c, batch)
                if c.recurrent[layer]
                else attention.state_shapes(c, c.ratios[layer], batch=batch, context=context, dtype=dtype, kv=kv)
            )
            return LayerCache((recent, ngrams.state_shapes(c, batch) if layer in c.ngram_layers else ()), log)

        widths = c.embed, c.heads * c.head_width, c.delta_heads * c.delta_width, c.expert_width, c.shared_width
        on_kernels = suits_kernels(dtype, widths) and c.delta_width == WIDTH_MULTIPLE
        scratch = _scratch_on_kernels(c) if on_kernels else _scratch_bytes(c)
        state = tuple(map(layer_shapes, range(len(c.recurrent))))
        return Footprint(state, scratch, widths, jax.ShapeDtypeStruct((c.streams, c.embed), jnp.float32), sparse=True)


def _scratch_on_kernels(c: Config) -> int:
    """In bytes, for each token of a chunk. A small pool takes a layer in waves, which keep two outputs."""
    streams = 4 * c.streams * c.embed
    delta = 7 * (c.delta_channels + c.delta_heads * c.delta_width)
    sparse = 12 * c.heads * c.head_width + 5 * SCORES_PER_TOKEN
    moe = streams + 6 * c.embed + 2 * c.active * (2 * c.embed + c.expert_width)
    return max(delta, sparse, moe) + streams


def _scratch_bytes(c: Config) -> int:
    """The same on the references."""
    delta = 2 * c.delta_channels + c.delta_heads * (6 * c.delta_width + 4 * SPAN)
    gathered = 4 * c.index_tokens * c.key_heads * c.head_width // TURNS
    sparse = 5 * c.heads * c.head_width + 3 * SCORES_PER_TOKEN + gathered
    moe = 2 * c.active * (c.embed + c.expert_width)
    return 4 * (max(delta, sparse, moe) + 5 * c.streams * c.embed)
