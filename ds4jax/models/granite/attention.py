"""Grouped-query attention over a cache, a span of keys at a time, so that the cost follows the tokens in use."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from ds4jax.models.base import Batch
from pallas_kernels.rows import Rows, decode, read_span

SPAN = 256
NOTHING = -1e30  # the score of no key: finite, so that differences are too

Softmax = tuple[Array, Array, Array]  # the best score, the sum of shares, the sum of values


def attend(
    queries: Float[Array, "batch tokens key_heads group width"],
    keys: Rows,  # [slots, capacity, key_heads, width]
    values: Rows,
    batch: Batch,
    dtype: DTypeLike,  # that 8-bit rows are decoded to
) -> Float32[Array, "batch tokens key_heads group width"]:
    """Causal, with queries already scaled. The capacity is a multiple of `SPAN`; unused rows may hold anything."""
    ends = batch.starts + batch.lengths

    def product(formula: str, a: Array, b: Array) -> Array:
        return jnp.einsum(formula, a.astype(b.dtype), b, precision="highest", preferred_element_type=jnp.float32)

    def add_span(index: Array, softmax: Softmax) -> Softmax:
        best, shares_sum, total = softmax
        places = index * SPAN + jnp.arange(SPAN)
        written = (places < ends[:, None])[..., None, None]
        spans = (read_span(rows, batch.slots, index * SPAN, SPAN) for rows in (keys, values))
        k, v = (jnp.where(written, decode(span, dtype), 0) for span in spans)
        seen = (places <= batch.positions[..., None])[:, :, None, None]
        scores = jnp.where(seen, product("bthgw,bshw->bthgs", queries, k), NOTHING)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        shares, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        total = total * decay + product("bthgs,bshw->bthgw", shares, v)
        return new_best, shares_sum * decay + shares.sum(-1, keepdims=True), total

    zeros = jnp.zeros(queries.shape, jnp.float32)
    start = zeros[..., :1] + NOTHING, zeros[..., :1], zeros
    _, shares_sum, total = lax.fori_loop(0, (ends.max(initial=1) + SPAN - 1) // SPAN, add_span, start)
    return total / shares_sum
