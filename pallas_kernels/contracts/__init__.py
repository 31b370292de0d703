"""What it means for each operation's result to match its reference: only what its contract defines is compared.

A contract takes the reference, the result and the operands, and returns each token's error: the largest difference, as
a share of the token's largest value. With None for the reference, it only finds what is not finite.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.caches import SLACK, Updated
from pallas_kernels.contracts.errors import LEAST_RUN, RUNS, Reference, by_token, error_of, is_partial, tokenwise, worst
from pallas_kernels.delta import Inputs
from pallas_kernels.delta.reference import settle
from pallas_kernels.mailbox.reference import read_report
from pallas_kernels.matmul import Partial
from pallas_kernels.mixer import Written
from pallas_kernels.paging.jobs_reference import keys_of, read_job
from pallas_kernels.paging.reference import locate, read
from pallas_kernels.rows import Slots, decode, read_span, slot_of, take_slots
from pallas_kernels.sparse.records import NOT_WANTED, read_blocks


def _flattened(x: Array | Partial) -> Array:
    return (x.total() if isinstance(x, Partial) else x).reshape(-1, x.shape[-1])


def _counted(got: Array, counts: Array, **_: Any) -> Array:
    return jnp.arange(got.shape[-1]) < counts[..., None]


def _choice_errors(experts: Array, best: Array, scores: Array) -> list[Array]:
    """A near-tie may fall either way: the chosen experts must be different ones, that score as the best do."""
    ranks = (jnp.take_along_axis(scores, x, axis=1, wrap_negative_indices=False) for x in (experts, best))
    repeats = (experts[:, None] == experts[..., None]).sum((1, 2)) > experts.shape[1]
    return [error_of(*ranks), repeats.astype(jnp.float32)]


def _product(reference: Reference, result: Any, x: Array, **matrices: Any) -> Array:
    return by_token(reference, jax.tree.map(_flattened, result, is_leaf=is_partial), {"x": _flattened(x)}, matrices)


def _experts(reference: Reference, result: Array, x: Array, pool: Array, slots: Array, **first: Array) -> Array:
    own = {"x": x, "slots": slots}
    return by_token(reference, result, own, {"pool": pool, **first}, defined=lambda _, x, slots: slots[..., None] >= 0)


def _typical_score(queries: Array, weights: Array, rows: Any, slots: Slots, **_: Any) -> Array:
    """The heads may cancel, so the largest of a few scores is no measure of their rounding."""
    terms = weights[..., None] * queries.astype(jnp.float32)
    first = decode(read_span(rows, slots, 0, 1), jnp.float32).astype(jnp.float32)
    return jnp.sqrt(jnp.square(terms).sum((2, 3)) * jnp.square(first).mean(2))


def _routes_by_token(reference: Reference, result: Any, logits: Partial, table: Array, tokens: Array) -> Array:
    own = {"logits": Partial.of(_flattened(logits)), "tokens": tokens.ravel()}
    return by_token(reference, jax.tree.map(_flattened, result), own, {"table": table})


def _routes_by_score(reference: Reference, result: Any, logits: Partial, bias: Array) -> Array:
    (experts, weights), scores = map(_flattened, result), jnp.sqrt(jax.nn.softplus(_flattened(logits)))
    best, best_weights = map(_flattened, reference(logits, bias) if reference else result)
    chosen = jnp.take_along_axis(scores, experts, axis=1, mode="clip")
    due = chosen * (best_weights.sum(1) / (chosen.sum(1) + 1e-20))[:, None] if reference else weights
    return worst([error_of(weights, due), _choice_errors(experts, best, scores + bias)])


def _caches(reference: Reference, got: Updated, positions: Array, compressions: Any, **operands: Any) -> Array:
    """What is wrong in a sequence's rings or rows counts for all its tokens. Rows past its end hold anything."""

    def own(x: Updated) -> Updated:
        window, compressed = take_slots((x.window, x.compressed), operands.get("slots"))
        return Updated(x.latent, window, take_slots(x.keys, x.key_slots), None, compressed)

    has_kernel = positions.shape[1] <= SLACK
    want = reference(positions=positions, compressions=compressions, **operands) if reference and has_kernel else got
    got, want = own(got), own(want)
    errors = [error_of(got.window, want.window, axes=2).max(1), error_of(got.keys, want.keys, axes=2).max(1)]
    for c, (tail, rows), (due_tail, due_rows) in zip(compressions, got.compressed, want.compressed, strict=True):
        written = jnp.arange(rows.shape[1]) < (positions.max(1, keepdims=True) + 1) // c.ratio
        both = decode(rows, jnp.float32), decode(due_rows, jnp.float32)
        errors += [error_of(tail, due_tail, axes=2).max(1), error_of(*both, written[..., None], axes=2).max(1)]
    return jnp.maximum(error_of(got.latent, want.latent, axes=2), worst(errors)[:, None]).ravel()


def _placed(reference: Reference, result: Any, **operands: Any) -> Array:
    want = reference(**operands) if reference else result
    made = jnp.arange(len(want[2]))[:, None] <= want[2][0, 0]
    errors = jax.tree.map(functools.partial(error_of, axes=0), result[:2], want[:2])
    return worst([errors, error_of(result[2], want[2], made, axes=0)])


def _located(reference: Any, result: Array, moves: Array, address: Array, **_: Any) -> Array:
    """The host may have added an address since. Nothing is logged a second time."""
    if not reference:
        return jnp.float32(0)
    keys, in_ram = reference.keywords["keys"], reference.keywords.get("in_ram")
    want = locate(moves, address, result, keys, logs=False, passing=False, in_ram=in_ram)
    wrong = (result != want).any(1) & result.any(1) & (jnp.arange(len(moves)) <= moves[0, 0])
    return wrong[1:].any().astype(jnp.float32)


def _identical(reference: Reference, result: Any, **operands: Any) -> Array:
    want = reference(**operands) if reference else result
    return jnp.stack([(got != own).any() for got, own in zip(result, want, strict=True)]).any().astype(jnp.float32)


def _submitted(
    reference: Reference, result: Array, x: Array, chosen: Array, slots: Array, first: Array, address: Array, **_: Any
) -> Array:
    """The job is read back from RAM, if one was posted."""
    if not reference:
        return jnp.float32(0)
    want, (keys, inputs) = keys_of(chosen, slots, first), read_job(address, result, x.shape[1])
    written = (keys == want).all() & jnp.array_equal(inputs, x.astype(jnp.float32), equal_nan=True)
    return (((result != 0) != (want >= 0)).any() | ((result & 1).any() & ~written)).astype(jnp.float32)


def _collected(reference: Reference, result: Array, tickets: Array, **operands: Any) -> Array:
    want = reference(tickets=tickets, **operands) if reference else result
    return error_of(result, want, tickets[..., None] != 0)


def _fetched(reference: Reference, result: Any, moves: Array, sources: Array, **_: Any) -> Array:
    """There is no room for a second pool, so each slot that was filled is compared with its record in RAM."""

    def compare(row: Array, error: Array) -> Array:
        record = read(sources[row], result[0].shape[1])[0]
        return jnp.maximum(error, error_of(result[0][moves[row, 1]], record, sources[row].any(), axes=0))

    return lax.fori_loop(1, 1 + moves[0, 0], compare, jnp.float32(0)) if reference else jnp.float32(0)


def _landed(reference: Reference, result: Any, **operands: Any) -> Array:
    return error_of(
        result.words, (reference(**operands) if reference else result).words, result.keys[:, None] >= 0, axes=0
    )


def _posted(reference: Any, result: Array, address: Array, step: Array, report: Array) -> Array:
    """The report is read back from RAM. The step must not be negative."""
    flag, words = (
        read_report(address, result, report.size, reference.keywords["width"]) if reference else (result, report)
    )
    return worst([error_of(got, want, axes=0) for got, want in ((result, step + 1), (flag, step + 1), (words, report))])


def _received(reference: Reference, result: Any, waits: Array, **operands: Any) -> Array:
    """The host must leave the mailbox alone meanwhile."""
    want = reference(waits=waits, **operands) if reference else result
    return worst(jax.tree.map(functools.partial(error_of, axes=0), result, want, (waits, True, True)))


def _routes_by_softmax(reference: Reference, result: Any, logits: Partial, **shared: Any) -> Array:
    """With the shared expert's output, if there is one. Experts that tie have the same weight."""
    want = reference(logits, **shared) if reference else result
    (experts, *got), (best, *due) = (map(_flattened, x) for x in (result, want))
    return worst([jax.tree.map(error_of, got, due), _choice_errors(experts, best, _flattened(logits))])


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


def _real_heads(_: Array, positions: Array, **__: Any) -> Array:
    return positions[..., None, None] >= 0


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


def _causal(reference: Reference, result: Array, lengths: Array, **operands: Any) -> Array:
    want = reference(lengths=lengths, **operands) if reference else result
    return jnp.where(jnp.arange(result.shape[1]) < lengths[:, None], error_of(result, want, axes=2), 0).ravel()


CONTRACTS: dict[str, Callable[..., Array]] = {
    "matmul": _product, "project": _product, "run_experts": _experts, "update_caches": _caches,
    "route_by_token": _routes_by_token, "route_by_score": _routes_by_score, "place": _placed, "fetch": _fetched,
    "fetch_ahead": _landed, "post": _posted, "receive": _received, "store_rows": _stored, "stage_blocks": _staged,
    "route_by_softmax": _routes_by_softmax, "route_beside_shared": _routes_by_softmax, "mix_streams": _mixed,
    "causal_attention": _causal, "submit_job": _submitted, "collect_job": _collected,
    "locate": _located, "await_answers": _identical, "pick_guesses": _identical,
    "update_blocks": _blocks, "gated_delta": _recurrence,
    "score_blocks": tokenwise("rows", "slots", axes=2, defined=_counted),
    "attend_blocks": tokenwise("keys", "values", "slots", axes=2, defined=_real_heads),
    "read_streams": tokenwise("scale", "base", "norm"),
    "windowed_attention": tokenwise("sinks", "recent", "rows", "recent_slots", "row_slots", axes=2),
    "score_rows": tokenwise("rows", "slots", axes=2, defined=_counted, floor=_typical_score),
    "top_rows": tokenwise(axes=2, defined=_counted),  # both see the same scores, so even ties must fall the same way
}  # fmt: skip
