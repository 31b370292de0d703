"""Attention over a sliding window and compressed rows, with the indexer that selects among those."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import Chunk, Compute, LayerState, Weights
from ds4jax.models.deepseek import compressor
from ds4jax.models.deepseek.compressor import Compressor
from ds4jax.models.deepseek.config import INDEXED_RATIO, Config
from ds4jax.models.layers import Linear, RMSNorm, inverse_rms, rotate, take_tokens
from pallas_kernels.attention import windowed_attention
from pallas_kernels.indexer import score_rows, top_rows


def _compressor_widths(config: Config, ratio: int) -> dict[str, int]:
    indexer = {"indexer_compressor": config.index_width} if ratio == INDEXED_RATIO else {}
    return {"attn_compressor": config.head_width, **indexer} if ratio else {}


def state_shapes(config: Config, ratio: int, *, batch: int, context: int, dtype: DTypeLike) -> LayerState:
    state = LayerState({"window": jax.ShapeDtypeStruct((batch, config.window, config.head_width), dtype)}, {})
    for name, width in _compressor_widths(config, ratio).items():
        shapes = compressor.state_shapes(ratio, width, batch=batch, context=context, dtype=dtype)
        state.recent[name], state.log[name] = shapes
    return state


class Attention(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, ratio: int, compute: Compute) -> None:
        self.config, self.ratio, self.compute = config, ratio, compute
        compressors = _compressor_widths(config, ratio)
        names = ["attn_q_a", "attn_kv", *(f"{name}_{part}" for name in compressors for part in ("kv", "gate"))]
        if ratio == INDEXED_RATIO:
            names.append("indexer.proj")
            self.index_queries = Linear(weights, compute, f"{block}.indexer.attn_q_b")
        self.inputs = Linear(weights, compute, *(f"{block}.{name}" for name in names))
        self.latent_norm = RMSNorm(weights, f"{block}.attn_q_a_norm", config.epsilon)
        self.key_norm = RMSNorm(weights, f"{block}.attn_kv_a_norm", config.epsilon)
        self.queries = Linear(weights, compute, f"{block}.attn_q_b")
        self.compressors = nnx.Dict(
            {name: Compressor(weights, f"{block}.{name}", config, ratio) for name in compressors}
        )
        self.sinks = nnx.Param(weights.array(f"{block}.attn_sinks"))
        self.output_a = Linear(weights, compute, f"{block}.attn_output_a")
        self.output_b = Linear(weights, compute, f"{block}.attn_output_b")

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch tokens embed"], state: LayerState, chunk: Chunk
    ) -> tuple[Float32[Array, "batch tokens embed"], LayerState]:
        config, dtype, positions = self.config, self.compute.dtype, chunk.positions
        frequencies = config.frequencies(self.ratio)
        latent, key, *projected = self.inputs.each(x)
        latent = self.latent_norm(latent)
        queries = self.queries(latent, dtype=dtype).reshape(*positions.shape, config.heads, -1)
        queries = (rotate(queries, positions, frequencies) * inverse_rms(queries, config.epsilon)).astype(dtype)
        key = rotate(self.key_norm(key), positions, frequencies).astype(dtype)

        keys = jnp.concatenate([state.recent["window"], key], axis=1)
        new = LayerState({"window": take_tokens(keys, chunk.lengths[:, None] + jnp.arange(config.window))}, {})
        for i, name in enumerate(_compressor_widths(config, self.ratio)):
            both = jnp.concatenate(projected[2 * i : 2 * i + 2], axis=-1)
            new.recent[name], new.log[name] = self.compressors[name](both, state.recent[name], state.log[name], chunk)

        seen = jnp.where(chunk.valid, positions + 1, 0)
        rows, row_counts = (new.log["attn_compressor"], seen // self.ratio) if self.ratio else (keys[:, :1], 0 * seen)
        selected = None
        if self.ratio == INDEXED_RATIO and rows.shape[1] > config.index_top:
            selected = self._select(latent, projected[-1], new.log["indexer_compressor"], row_counts, positions)
            row_counts = jnp.minimum(row_counts, config.index_top)

        window = keys, jnp.minimum(seen, config.window)
        out = windowed_attention(
            queries, self.sinks[...], *window, rows, row_counts, selected, backend=self.compute.backend
        )
        out = rotate(out, -positions, frequencies).reshape(*positions.shape, -1)
        return self.output_b(self.output_a(out, groups=config.output_groups, dtype=dtype)), new

    @jax.named_scope("indexer")
    def _select(
        self,
        latent: Float32[Array, "batch tokens rank"],
        head_weights: Float32[Array, "batch tokens heads"],
        rows: Float[Array, "batch rows width"],
        counts: Int32[Array, "batch tokens"],
        positions: Int32[Array, "batch tokens"],
    ) -> Int32[Array, "batch tokens top"]:
        config, backend = self.config, self.compute.backend
        queries = self.index_queries(latent).reshape(*head_weights.shape, config.index_width)
        queries = rotate(queries, positions, config.frequencies(self.ratio)).astype(rows.dtype)
        head_weights = head_weights * (config.index_heads * config.index_width) ** -0.5
        scores = score_rows(queries, head_weights, rows, counts, backend=backend)
        return top_rows(scores, counts, top=config.index_top, backend=backend)
