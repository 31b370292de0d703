"""Attention's gradients, for a few tokens at a time."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.attention import causal
from pallas_kernels.gradients import pull_back_in_turns
from pallas_kernels.norm import inverse_rms
from pallas_kernels.rotary import Frequencies, rotate
from pallas_kernels.rows import Rows, Slots, decode, take_slots

TOKENS_AT_ONCE = 64
VALUES_AT_ONCE = 1 << 26  # of scores, queries and gathered keys


def _attend(
    queries: Array, positions: Array, row_counts: Array, selected: Array | None, rope_positions: Array,
    sinks: Array, recent: Array, rows: Array,
    *, window: int, frequencies: Frequencies, epsilon: float | None, precision: str,
) -> Array:  # fmt: skip
    """As the reference, but every token meets all of its sequence's rows, with a mask. Their gradient is then a plain
    product, where gathered rows would have to be added back one by one.
    """
    (batch, tokens, heads, width), product = queries.shape, functools.partial(jnp.einsum, precision=precision)
    turned = rotate(queries, rope_positions, frequencies) * (1 if epsilon is None else inverse_rms(queries, epsilon))
    earlier, sequences = positions[..., None] - jnp.arange(window), jnp.arange(batch)[:, None, None]
    seen = jnp.arange((rows if selected is None else selected.mT).shape[1]) < row_counts[..., None]
    if selected is not None:
        places = sequences, jnp.arange(tokens)[:, None], jnp.where(seen, selected, rows.shape[1])
        seen = jnp.zeros((batch, tokens, rows.shape[1]), bool).at[places].set(True, mode="drop")
    near = jnp.where(earlier[..., None] >= 0, recent[sequences, earlier % recent.shape[1]], 0)
    far, turned = jnp.where(seen.any(1)[..., None], rows, 0), turned / width**0.5
    scores = (
        jnp.broadcast_to(sinks[:, None], (batch, tokens, heads, 1)),
        jnp.where(earlier[:, :, None] >= 0, product("bthw,btkw->bthk", turned, near), -jnp.inf),
        jnp.where(seen[:, :, None], product("bthw,bkw->bthk", turned, far), -jnp.inf),
    )
    top = lax.stop_gradient(functools.reduce(jnp.maximum, (x.max(3, keepdims=True) for x in scores)))
    sunk, of_near, of_far = (jnp.exp(x - top) for x in scores)
    out = product("bthk,btkw->bthw", of_near, near) + product("bthk,bkw->bthw", of_far, far)
    out /= sunk + of_near.sum(3, keepdims=True) + of_far.sum(3, keepdims=True)
    return rotate(out, -rope_positions, frequencies).astype(queries.dtype)


def windowed_attention(
    cotangent: Array, result: Array, *, backend: str, recent_slots: Slots, row_slots: Slots, **arguments: Any
) -> dict[str, Any]:
    """On a GPU the operands of its products are rounded to bfloat16."""
    if arguments["rope_positions"] is None:
        arguments["rope_positions"] = arguments["positions"]
    own = {name: arguments.pop(name) for name in ("queries", "positions", "row_counts", "selected", "rope_positions")}
    shared = {name: arguments.pop(name) for name in ("sinks", "recent", "rows")}
    arguments["precision"] = "BF16_BF16_F32" if backend == "gpu" else "highest"

    def attend(recent: Array, rows: Rows, **operands: Any) -> Array:
        rows = decode(take_slots(rows, row_slots), jnp.float32)
        return _attend(recent=take_slots(recent, recent_slots), rows=rows, **operands, **arguments)

    batch, _, heads, width = cotangent.shape
    each = heads * (shared["rows"].shape[1] + arguments["window"] + width) + arguments["window"] * width
    return pull_back_in_turns(attend, own, shared, cotangent, at_once=max(1, VALUES_AT_ONCE // (batch * each)))


def causal_attention(
    cotangent: Array, result: Array, *, queries: Array, starts: Array, lengths: Array, slots: Slots, dtype: DTypeLike,
    backend: str, **caches: Rows,
) -> dict[str, Any]:  # fmt: skip
    def attend(queries: Array, positions: Array, keys: Rows, values: Rows) -> Array:
        first = positions[:, 0]
        return causal.attend(queries, keys, values, first, starts + lengths - first, slots, dtype, every_span=True)

    own = {"queries": queries, "positions": starts[:, None] + jnp.arange(queries.shape[1])}
    return pull_back_in_turns(attend, own, caches, cotangent, at_once=TOKENS_AT_ONCE)
