"""Attention over a sliding window and compressed rows, with the indexer that selects among those."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import MAX_ROLLBACK, Batch, Compute, LayerCache, Weights
from ds4jax.models.deepseek import compressor
from ds4jax.models.deepseek.compressor import Compressor
from ds4jax.models.deepseek.config import INDEXED_RATIO, Config
from ds4jax.models.layers import Linear, together
from pallas_kernels.attention import windowed_attention
from pallas_kernels.caches import SLACK, Normed, Updated, update_caches
from pallas_kernels.indexer import select_rows
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Rows

assert MAX_ROLLBACK < SLACK


def _compressor_widths(config: Config, ratio: int) -> dict[str, int]:
    indexer = {"indexer_compressor": config.index_width} if ratio == INDEXED_RATIO else {}
    return {"attn_compressor": config.head_width, **indexer} if ratio else {}


def state_shapes(
    config: Config, ratio: int, *, batch: int, context: int, dtype: DTypeLike, kv: DTypeLike | None
) -> LayerCache:
    state = LayerCache({"window": jax.ShapeDtypeStruct((batch, config.window + SLACK, config.head_width), dtype)}, {})
    for name, width in _compressor_widths(config, ratio).items():
        shapes = compressor.state_shapes(ratio, width, batch=batch, context=context, dtype=kv or dtype)
        state.recurrent[name], state.kv[name] = shapes
    return state


class Attention(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, ratio: int, compute: Compute) -> None:
        self.config, self.ratio, self.compute = config, ratio, compute
        compressors = _compressor_widths(config, ratio)
        names = ["attn_q_a", "attn_kv", *(f"{name}_{part}" for name in compressors for part in ("kv", "gate"))]
        if ratio == INDEXED_RATIO:
            names.append("indexer.proj")
            self.index_queries = Linear(weights, compute, f"{block}.indexer.attn_q_b", dtype=compute.dtype)
        self.inputs = Linear(weights, compute, *(f"{block}.{name}" for name in names))
        self.latent_gain = nnx.Param(weights.array(f"{block}.attn_q_a_norm"))
        self.key_gain = nnx.Param(weights.array(f"{block}.attn_kv_a_norm"))
        self.queries = Linear(weights, compute, f"{block}.attn_q_b", dtype=compute.dtype)
        self.compressors = nnx.Dict({name: Compressor(weights, f"{block}.{name}") for name in compressors})
        self.sinks = nnx.Param(weights.array(f"{block}.attn_sinks"))
        self.output_a = Linear(weights, compute, f"{block}.attn_output_a", dtype=compute.dtype)
        self.output_b = Linear(weights, compute, f"{block}.attn_output_b")

    def update(
        self, x: Float[Array, "batch tokens embed"], state: LayerCache, chunk: Batch
    ) -> tuple[list[Partial], Updated, LayerCache]:
        config, positions, backend = self.config, chunk.places, self.compute.backend
        frequencies, names = config.frequencies(self.ratio), list(_compressor_widths(config, self.ratio))

        latent, key, *projected = together(x, self.inputs)
        compressions = [
            self.compressors[name](projected[2 * i], projected[2 * i + 1], state.recurrent[name], state.kv[name])
            for i, name in enumerate(names)
        ]
        normed = Normed(latent, self.latent_gain[...]), Normed(key, self.key_gain[...])
        updated = update_caches(
            *normed, state.recurrent["window"], compressions, positions, chunk.slots,
            frequencies=frequencies, epsilon=config.epsilon, backend=backend,
        )  # fmt: skip
        state = LayerCache({"window": updated.window}, {})
        for name, (tail, rows) in zip(names, updated.compressed, strict=True):
            state.recurrent[name], state.kv[name] = tail, rows
        return projected, updated, state

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch tokens embed"], state: LayerCache, chunk: Batch
    ) -> tuple[Float32[Array, "batch tokens embed"], LayerCache]:
        config, positions, backend = self.config, chunk.places, self.compute.backend
        frequencies, (projected, updated, state) = config.frequencies(self.ratio), self.update(x, state, chunk)
        if self.ratio:
            rows, counts = state.kv["attn_compressor"], (positions + 1) // self.ratio
        else:
            rows, counts = jnp.zeros_like(updated.window[:, :1]), jnp.zeros_like(positions)
        if self.ratio == INDEXED_RATIO and rows.shape[1] > config.index_top:
            queries, index_queries = together(updated.latent, self.queries, self.index_queries)
            selected = self._select(index_queries, projected[-1], state.kv["indexer_compressor"], counts, chunk)
            counts = jnp.minimum(counts, config.index_top)
        else:
            (queries,), selected = together(updated.latent, self.queries), None

        out = windowed_attention(
            self._by_head(queries, config.heads), self.sinks[...], updated.keys, positions, rows, counts, selected,
            updated.key_slots, chunk.slots,
            window=config.window, frequencies=frequencies, epsilon=config.epsilon, backend=backend,
        )  # fmt: skip
        return self.output_b(self.output_a(out.reshape(*positions.shape, -1), groups=config.output_groups)), state

    def _by_head(self, queries: Partial, heads: int) -> Float[Array, "batch tokens heads width"]:
        return queries.total().astype(self.compute.dtype).reshape(*queries.shape[:2], heads, -1)

    @jax.named_scope("indexer")
    def _select(
        self,
        queries: Partial,
        head_weights: Partial,
        rows: Rows,  # [batch, rows, width]
        counts: Int32[Array, "batch tokens"],
        chunk: Batch,
    ) -> Int32[Array, "batch tokens top"]:
        """The paper also divides the scores by a constant, which cannot change their order."""
        config = self.config
        return select_rows(
            self._by_head(queries, config.index_heads), chunk.places, head_weights, rows, counts, chunk.slots,
            top=config.index_top, frequencies=config.frequencies(self.ratio), backend=self.compute.backend,
        )  # fmt: skip
