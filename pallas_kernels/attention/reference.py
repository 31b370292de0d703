import jax
import jax.numpy as jnp
from jax import Array, lax

TOKENS_AT_ONCE = 32  # bounds the memory that gathered keys take


def windowed_attention(
    queries: Array,
    sinks: Array,
    recent: Array,
    recent_counts: Array,
    rows: Array,
    row_counts: Array,
    selected: Array | None,
) -> Array:
    batch, tokens, _, width = queries.shape
    window = recent.shape[1] - tokens

    def attend(index: Array) -> Array:
        b, t = jnp.divmod(index, tokens)
        chosen = rows[b] if selected is None else rows[b, selected[b, t]]
        keys = jnp.concatenate([recent[b, window + t - jnp.arange(window)], chosen])
        seen = jnp.concatenate([jnp.arange(window) < recent_counts[b, t], jnp.arange(len(chosen)) < row_counts[b, t]])
        keys = jnp.where(seen[:, None], keys, 0).astype(jnp.float32)
        scores = jnp.dot(queries[b, t].astype(jnp.float32), keys.T, precision="highest") / width**0.5
        shares = jax.nn.softmax(jnp.column_stack([sinks, jnp.where(seen, scores, -jnp.inf)]))
        return jnp.dot(shares[:, 1:], keys, precision="highest").astype(queries.dtype)

    return lax.map(attend, jnp.arange(batch * tokens), batch_size=TOKENS_AT_ONCE).reshape(queries.shape)
