import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.matmul import Partial
from pallas_kernels.rotary import Frequencies, rotate
from pallas_kernels.rows import Rows, Slots, decode, read_span

TOKENS_AT_ONCE = 32  # bounds the tokens × heads × rows array
ROWS_AT_ONCE = 1024  # of a slot: a product's operand is a copy


def score_rows(
    queries: Array,
    positions: Array,
    weights: Partial,
    rows: Rows,
    counts: Array,
    slots: Slots,
    frequencies: Frequencies,
) -> Array:
    def score_sequence(queries: Array, weights: Array, rows: Array) -> Array:
        def score(token: tuple[Array, Array]) -> Array:
            matches = jnp.dot(token[0], rows.T, precision="highest", preferred_element_type=jnp.float32)
            return jnp.dot(token[1], jax.nn.relu(matches), precision="highest")

        return lax.map(score, (queries, weights), batch_size=TOKENS_AT_ONCE)

    def score_all(rows: Rows) -> Array:
        keys = decode(rows, queries.dtype)
        return jax.vmap(score_sequence)(turned.astype(keys.dtype), weights.total(), keys)

    def add_span(index: Array, scores: Array) -> Array:
        first = jnp.minimum(index * span, capacity - span)
        return lax.dynamic_update_slice_in_dim(scores, score_all(read_span(rows, slots, first, span)), first, 2)

    turned, capacity, span = rotate(queries, positions, frequencies), rows.shape[1], min(ROWS_AT_ONCE, rows.shape[1])
    if slots is None:
        return score_all(rows)
    return lax.fori_loop(0, -(-counts.max() // span), add_span, jnp.zeros((*counts.shape, capacity), jnp.float32))


def top_rows(scores: Array, counts: Array, top: int) -> Array:
    scores = jnp.where(scores == 0, 0, scores)  # −0 ties with +0
    visible = jnp.arange(scores.shape[-1]) < counts[..., None]
    return jnp.sort(lax.top_k(jnp.where(visible, scores, -jnp.inf), top)[1])
