"""The contracts of the operations that only Qwen uses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.contracts.errors import (
    LEAST_RUN,
    RUNS,
    Reference,
    by_token,
    counted,
    error_of,
    flattened,
    worst,
)
from pallas_kernels.delta import Inputs
from pallas_kernels.delta.reference import settle
from pallas_kernels.matmul import Partial
from pallas_kernels.mixer import Written
from pallas_kernels.rows import Slots, decode, slot_of, take_slots
from pallas_kernels.sparse.records import NOT_WANTED, read_blocks


def _softmax_routes(result: Any, want: Any, logits: Partial) -> Array:
    """As in `_routes_by_score`. Experts that tie have the same weight."""
    (experts, weights), (best, due) = (map(flattened, routes[:2]) for routes in (result, want))
    ranks = (jnp.take_along_axis(flattened(logits), x, axis=1, wrap_negative_indices=False) for x in (experts, best))
    repeats = (experts[:, None] == experts[..., None]).sum((1, 2)) > experts.shape[1]
    return worst([error_of(weights, due), error_of(*ranks), repeats.astype(jnp.float32)])


def _routes_by_softmax(reference: Reference, result: Any, logits: Partial, **shared: Any) -> Array:
    """With the shared expert's output, if there is one."""
    want = reference(logits, **shared) if reference else result
    outputs = [error_of(flattened(got), flattened(due)) for got, due in zip(result[2:], want[2:], strict=True)]
    return worst([_softmax_routes(result, want, logits), outputs])


def _mixed(reference: Reference, result: Any, streams: Array, written: Written | None, **weights: Any) -> Array:
    def whole(streams: Array, **pending: Any) -> Any:
        return reference and reference(streams, Written(**pending) if pending else None, **weights)

    return by_token(reference and whole, result, {"streams": streams} | (written._asdict() if written else {}), {})


def _recurrence(
    reference: Reference,
    result: Any,
    inputs: Inputs,
    parameters: Any,
    state: Any,
    starts: Array,
    lengths: Array,
    slots: Slots = None,
) -> Array:
    """The reference carries its own state from run to run. A wrong state counts for all its sequence's tokens."""
    out, (got, state), tokens = result[0], take_slots((result[1], state), slots), inputs.mixed.shape[1]
    runs = max(n for n in range(1, RUNS + 1) if n == 1 or (tokens % n == 0 and tokens >= n * LEAST_RUN))

    def compare(state: Any, first: Array) -> tuple[Any, Array]:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=tokens // runs, axis=1)
        given = Inputs(*(Partial.of(cut(x.total())) for x in inputs))
        places = starts + first, jnp.clip(lengths - first, 0, tokens // runs)
        want, state = reference(given, parameters, state, *places) if reference else (cut(out), got)
        return state, error_of(cut(out), want, axes=2)

    due, errors = lax.scan(compare, state, jnp.arange(0, tokens, tokens // runs))
    both = ((settle(x, starts + lengths, lengths), x.settled, x.history) for x in (got, due))
    return jnp.maximum(errors.swapaxes(0, 1).reshape(-1, tokens), worst(jax.tree.map(error_of, *both))[:, None]).ravel()


def _block_scores(reference: Reference, result: Array, rows: Array, slots: Slots = None, **own: Any) -> Array:
    return by_token(reference, result, own, {"rows": rows, "slots": slots}, axes=2, defined=counted(result))


def _block_attention(reference: Reference, result: Array, **own: Any) -> Array:
    shared = {name: own.pop(name, None) for name in ("keys", "values", "slots")}
    return by_token(reference, result, own, shared, axes=2, defined=lambda own: own["positions"][..., None, None] >= 0)


def _blocks(
    reference: Reference, got: Any, starts: Array, lengths: Array, slots: Slots = None, **operands: Any
) -> Array:
    """Each token answers for its queries, its rows, the block that it ends, and its sequence's ring."""
    want = reference(starts=starts, lengths=lengths, slots=slots, **operands) if reference else got
    steps, ratio = jnp.arange(got.queries.shape[1]), got.caches.ratio
    positions, sequences = starts[:, None] + steps, jnp.arange(len(starts))[:, None]
    own, origins = slot_of(slots, sequences), operands.get("origins")
    where = (own, positions) if origins is None else (sequences, positions - origins[:, None])

    def owned(x: Any) -> list[Array]:
        rows = [decode(cache[where], jnp.float32) for cache in (x.caches.keys, x.caches.values)]
        block = x.caches.block_keys[own, positions // ratio]
        return [x.queries, x.index_queries, *rows, jnp.where((positions % ratio == ratio - 1)[..., None], block, 0)]

    errors = worst(jax.tree.map(functools.partial(error_of, axes=2), owned(got), owned(want)))
    ring = error_of(*take_slots((got.caches.ring, want.caches.ring), slots))[:, None]
    return jnp.where(steps < lengths[:, None], jnp.maximum(errors, ring), 0).ravel()


def _stored(
    reference: Reference, result: Array, new: Any, starts: Array, lengths: Array, slots: Slots = None, **_: Any
) -> Array:
    """The rows are read back from RAM."""
    if not reference:
        return jnp.float32(0)
    steps, ratio = jnp.arange(new[0].shape[1]), reference.keywords["ratio"]  # type: ignore[attr-defined]
    real, (blocks, rows) = steps < lengths[:, None], jnp.divmod(starts[:, None] + steps, ratio)

    def compare(held: Array, want: Array) -> Array:
        return error_of(held[jnp.arange(len(real))[:, None], steps, rows], want, real[..., None, None], axes=2)

    held = read_blocks(take_slots(result, slots), new, jnp.where(real, blocks, -1), ratio)
    return worst(jax.tree.map(compare, held, new)).ravel()


def _staged(reference: Reference, result: Any, moves: Array, **operands: Any) -> Array:
    """Bits are compared, since rows past the end may be NaN."""

    def compare(got: Array, want: Array) -> Array:
        return error_of(*(jnp.nan_to_num(x).view(f"int{8 * x.dtype.itemsize}") for x in (got, want)), axes=0)

    def wanted(x: Array) -> Array:
        return jnp.where((moves != NOT_WANTED)[..., None], x.reshape(*moves.shape, -1), 0)

    both = result, reference(moves=moves, **operands) if reference else result
    return worst(jax.tree.map(compare, *((jax.tree.map(wanted, staged), frames) for staged, frames in both)))


CONTRACTS: dict[str, Callable[..., Array]] = {
    "mix_streams": _mixed, "route_by_softmax": _routes_by_softmax, "route_beside_shared": _routes_by_softmax,
    "update_blocks": _blocks, "score_blocks": _block_scores, "attend_blocks": _block_attention,
    "gated_delta": _recurrence, "store_rows": _stored, "stage_blocks": _staged,
}  # fmt: skip
