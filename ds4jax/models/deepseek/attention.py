"""Attention over a sliding window and compressed rows, with the indexer that selects among those."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from ds4jax.models.base import MAX_ROLLBACK, Batch, Compute, LayerCache, Weights
from ds4jax.models.deepseek.config import INDEXED_RATIO, Config
from ds4jax.models.layers import Hidden, Linear, MergedLinear, Projected
from pallas_kernels.attention import windowed_attention
from pallas_kernels.caches import SLACK, Compression, Normed, Updated, update_caches
from pallas_kernels.indexer import select_rows
from pallas_kernels.rows import Rows, row_shapes

assert MAX_ROLLBACK < SLACK


def _compressor_widths(c: Config, ratio: int) -> dict[str, int]:
    """A compressor pools each complete group of `ratio` tokens into one row."""
    indexer = {"indexer_compressor": c.index_width} if ratio == INDEXED_RATIO else {}
    return {"attn_compressor": c.head_width, **indexer} if ratio else {}


def cache_shapes(c: Config, ratio: int, batch: int, context: int, compute: Compute) -> LayerCache:
    """A compressor has a ring of the latest tokens' values and scores, as far back as a row reaches; and its rows."""
    cache = LayerCache({"window": jax.ShapeDtypeStruct((batch, c.window + SLACK, c.head_width), compute.dtype)}, {})
    groups = 2 if ratio == INDEXED_RATIO else 1
    for name, width in _compressor_widths(c, ratio).items():
        cache.recurrent[name] = jax.ShapeDtypeStruct((batch, groups * ratio + SLACK, 2 * groups * width), jnp.float32)
        cache.kv[name] = row_shapes(batch, max(1, context // ratio), width, dtype=compute.kv or compute.dtype)
    return cache


class Attention(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, ratio: int, compute: Compute) -> None:
        self.config, self.ratio, self.compute = config, ratio, compute
        self.compressors, indexed = tuple(_compressor_widths(config, ratio)), ratio == INDEXED_RATIO
        inputs = ["attn_q_a", "attn_kv", *(f"{name}_{part}" for name in self.compressors for part in ("kv", "gate"))]
        inputs, queries = inputs + ["indexer.proj"] * indexed, ["attn_q_b"] + ["indexer.attn_q_b"] * indexed
        self.inputs = MergedLinear(Linear(weights, compute, *(f"{block}.{name}" for name in inputs)))
        self.queries = MergedLinear(*(Linear(weights, compute, f"{block}.{n}", dtype=compute.dtype) for n in queries))
        self.latent_gain = nnx.Param(weights.array(f"{block}.attn_q_a_norm"))
        self.key_gain = nnx.Param(weights.array(f"{block}.attn_kv_a_norm"))
        self.place_biases = nnx.Param([weights.array(f"{block}.{name}_ape") for name in self.compressors])
        self.row_gains = nnx.Param([weights.array(f"{block}.{name}_norm") for name in self.compressors])
        self.sinks = nnx.Param(weights.array(f"{block}.attn_sinks"))
        self.output_a = Linear(weights, compute, f"{block}.attn_output_a", dtype=compute.dtype)
        self.output_b = Linear(weights, compute, f"{block}.attn_output_b")

    def update(self, x: Hidden, cache: LayerCache, batch: Batch) -> tuple[Updated, list[Projected], LayerCache]:
        """Also returns the weights of the indexer's heads, if there is one."""
        latent, key, *rest = self.inputs(x)
        biases, gains, compressions = self.place_biases.get_value(), self.row_gains.get_value(), []
        for name, bias, gain in zip(self.compressors, biases, gains, strict=True):
            values, scores, *rest = rest
            compressions.append(Compression(values, scores, bias, gain, cache.recurrent[name], cache.kv[name]))
        updated = update_caches(
            Normed(latent, self.latent_gain[...]), Normed(key, self.key_gain[...]), cache.recurrent["window"],
            compressions, batch.places, batch.slots, batch.rope_times,
            frequencies=self.config.frequencies(self.ratio), epsilon=self.config.epsilon, backend=self.compute.backend,
        )  # fmt: skip
        cache = LayerCache({"window": updated.window}, {})
        for name, (tail, rows) in zip(self.compressors, updated.compressed, strict=True):
            cache.recurrent[name], cache.kv[name] = tail, rows
        return updated, rest, cache

    @jax.named_scope("attention")
    def __call__(self, x: Hidden, cache: LayerCache, batch: Batch) -> tuple[Hidden, LayerCache]:
        c, positions = self.config, batch.places
        updated, head_weights, cache = self.update(x, cache, batch)
        if self.ratio:
            rows, counts = cache.kv["attn_compressor"], (positions + 1) // self.ratio
        else:
            rows, counts = jnp.zeros_like(updated.window[:, :1]), jnp.zeros_like(positions)
        if self.ratio == INDEXED_RATIO and rows.shape[1] > c.index_top:
            queries, index_queries = self.queries(updated.latent)
            selected = self._select(index_queries, head_weights[0], cache.kv["indexer_compressor"], counts, batch)
            counts = jnp.minimum(counts, c.index_top)
        else:
            (queries,), selected = self.queries(updated.latent, layers=1), None

        out = windowed_attention(
            self._by_head(queries, c.heads), self.sinks[...], updated.keys, positions, rows, counts, selected,
            updated.key_slots, batch.slots, batch.rope_times,
            window=c.window, frequencies=c.frequencies(self.ratio), epsilon=c.epsilon, backend=self.compute.backend,
        )  # fmt: skip
        return self.output_b(self.output_a(out.reshape(*positions.shape, -1), groups=c.output_groups)), cache

    def _by_head(self, queries: Projected, heads: int) -> Float[Array, "batch tokens heads width"]:
        return jnp.asarray(queries).astype(self.compute.dtype).reshape(*queries.shape[:2], heads, -1)

    @jax.named_scope("indexer")
    def _select(
        self, queries: Projected, weights: Projected, rows: Rows, counts: Int32[Array, "batch tokens"], batch: Batch
    ) -> Int32[Array, "batch tokens top"]:
        """The paper also divides the scores by a constant, which cannot change their order."""
        c, positions = self.config, batch.places if batch.rope_times is None else batch.rope_times
        return select_rows(
            self._by_head(queries, c.index_heads), positions, weights, rows, counts, batch.slots,
            top=c.index_top, frequencies=c.frequencies(self.ratio), backend=self.compute.backend,
        )  # fmt: skip
