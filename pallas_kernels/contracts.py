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
from pallas_kernels.delta import Inputs
from pallas_kernels.delta.reference import settle
from pallas_kernels.matmul import Partial
from pallas_kernels.mixer import Written
from pallas_kernels.paging.reference import read
from pallas_kernels.rows import decode
from pallas_kernels.sparse.records import NOT_WANTED, read_blocks

KERNEL_NOT_FINITE, NEITHER_FINITE = 2.0**120, 2.0**121  # in place of an error
RUNS, LEAST_RUN = 16, 128  # a reference takes a chunk in up to so many runs of tokens, which bounds its memory

type Reference = Callable[..., Any] | None


def _error(got: Array, want: Array, defined: Any = True, *, axes: int = 1, floor: Any = 0) -> Array:
    """Over all but the first `axes`. Integers must be equal."""
    rest = tuple(range(axes, got.ndim))
    if jnp.issubdtype(got.dtype, jnp.integer):
        return ((got != want) & defined).any(rest).astype(jnp.float32)
    got, want = (jnp.where(defined, x.astype(jnp.float32), 0) for x in (got, want))
    error = jnp.abs(got - want).max(rest) / (jnp.fmax(jnp.abs(want).max(rest), floor) + 1e-30)
    error = jnp.where(jnp.isfinite(got).all(rest), jnp.minimum(error, 1e30), KERNEL_NOT_FINITE)
    return jnp.where(jnp.isfinite(want).all(rest), error, NEITHER_FINITE)


def _worst(errors: Any) -> Array:
    return functools.reduce(jnp.maximum, jax.tree.leaves(errors))


def _by_token(
    reference: Reference, result: Any, own: dict[str, Any], shared: dict[str, Any], *, axes: int = 1,
    defined: Callable[[dict[str, Any]], Any] = lambda _: True, floor: Callable[[dict[str, Any]], Any] = lambda _: 0,
) -> Array:  # fmt: skip
    """For an operation whose tokens do not meet. They are the last of the first `axes` axes of `own` and the result."""

    def totals(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.total() if isinstance(x, Partial) else x, tree, is_leaf=_is_partial)

    arrays, result = totals(own), totals(result)
    shape = jax.tree.leaves(arrays)[0].shape[:axes]
    size = min(shape[-1], max(LEAST_RUN, -(-shape[-1] // RUNS)))

    def compare(index: Array | int, errors: Array) -> Array:
        """The last run may overlap the one before."""
        given, got = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size, axes - 1), (arrays, result))
        operands = {name: Partial.of(x) if _is_partial(own[name]) else x for name, x in given.items()}
        want = totals(reference(**operands, **shared)) if reference else got
        error = functools.partial(_error, defined=defined(given), axes=axes, floor=floor(given))
        return lax.dynamic_update_slice_in_dim(errors, _worst(jax.tree.map(error, got, want)), index * size, axes - 1)

    runs, errors = -(-shape[-1] // size), jnp.zeros(shape)
    return (compare(0, errors) if runs == 1 else lax.fori_loop(0, runs, compare, errors)).ravel()


def _is_partial(x: Any) -> bool:
    return isinstance(x, Partial)


def _flat(x: Array | Partial) -> Array:
    return (x.total() if isinstance(x, Partial) else x).reshape(-1, x.shape[-1])


def _product(reference: Reference, result: Any, x: Array, **matrices: Any) -> Array:
    return _by_token(reference, jax.tree.map(_flat, result, is_leaf=_is_partial), {"x": _flat(x)}, matrices)


def _streams(reference: Reference, result: Any, streams: Array, projected: Partial, **weights: Any) -> Array:
    return _by_token(reference, result, {"streams": streams, "projected": projected}, weights)


def _experts(reference: Reference, result: Array, x: Array, pool: Array, slots: Array) -> Array:
    own = {"x": x, "slots": slots}
    return _by_token(reference, result, own, {"pool": pool}, defined=lambda own: own["slots"][..., None] >= 0)


def _attention(reference: Reference, result: Array, sinks: Array, recent: Array, rows: Any, **own: Any) -> Array:
    return _by_token(reference, result, own, {"sinks": sinks, "recent": recent, "rows": rows}, axes=2)


def _counted(result: Array) -> Callable[[dict[str, Any]], Array]:
    return lambda own: jnp.arange(result.shape[-1]) < own["counts"][..., None]


def _scores(reference: Reference, result: Array, rows: Any, **own: Any) -> Array:
    def typical(own: dict[str, Any]) -> Array:
        """The heads may cancel, so the largest of a few scores is no measure of their rounding."""
        terms = own["weights"][..., None] * own["queries"].astype(jnp.float32)
        first = decode(rows[:, :1], jnp.float32).astype(jnp.float32)
        return jnp.sqrt(jnp.square(terms).sum((2, 3)) * jnp.square(first).mean(2))

    return _by_token(reference, result, own, {"rows": rows}, axes=2, defined=_counted(result), floor=typical)


def _top(reference: Reference, result: Array, **own: Any) -> Array:
    """Both see the same scores, so even ties must fall the same way."""
    return _by_token(reference, result, own, {}, axes=2, defined=_counted(result))


def _routes_by_token(reference: Reference, result: Any, logits: Partial, table: Array, tokens: Array) -> Array:
    own = {"logits": Partial.of(_flat(logits)), "tokens": tokens.ravel()}
    return _by_token(reference, jax.tree.map(_flat, result), own, {"table": table})


def _routes_by_score(reference: Reference, result: Any, logits: Partial, bias: Array) -> Array:
    """A near-tie may fall either way: the chosen experts must be different ones, that score as the reference's do."""
    (experts, weights), scores = map(_flat, result), jnp.sqrt(jax.nn.softplus(_flat(logits)))
    best, best_weights = map(_flat, reference(logits, bias) if reference else result)
    chosen = jnp.take_along_axis(scores, experts, axis=1, mode="clip")
    due = chosen * (best_weights.sum(1) / (chosen.sum(1) + 1e-20))[:, None] if reference else weights
    ranks = (jnp.take_along_axis(scores + bias, x, axis=1, wrap_negative_indices=False) for x in (experts, best))
    repeats = (experts[:, None] == experts[..., None]).sum((1, 2)) > experts.shape[1]
    return _worst([_error(weights, due), _error(*ranks), repeats.astype(jnp.float32)])


def _softmax_routes(result: Any, want: Any, logits: Partial) -> Array:
    """As in `_routes_by_score`. Experts that tie have the same weight."""
    (experts, weights), (best, due) = (map(_flat, routes[:2]) for routes in (result, want))
    ranks = (jnp.take_along_axis(_flat(logits), x, axis=1, wrap_negative_indices=False) for x in (experts, best))
    repeats = (experts[:, None] == experts[..., None]).sum((1, 2)) > experts.shape[1]
    return _worst([_error(weights, due), _error(*ranks), repeats.astype(jnp.float32)])


def _routes_by_softmax(reference: Reference, result: Any, logits: Partial, **shared: Any) -> Array:
    """With the shared expert's output, if there is one."""
    want = reference(logits, **shared) if reference else result
    outputs = [_error(_flat(got), _flat(due)) for got, due in zip(result[2:], want[2:], strict=True)]
    return _worst([_softmax_routes(result, want, logits), outputs])


def _mixed(reference: Reference, result: Any, streams: Array, written: Written | None, **weights: Any) -> Array:
    def whole(streams: Array, **pending: Any) -> Any:
        return reference and reference(streams, Written(**pending) if pending else None, **weights)

    return _by_token(reference and whole, result, {"streams": streams} | (written._asdict() if written else {}), {})


def _caches(reference: Reference, got: Updated, positions: Array, compressions: Any, **operands: Any) -> Array:
    """What is wrong in a sequence's rings or rows counts for all its tokens. Rows past its end hold anything."""
    has_kernel = positions.shape[1] <= SLACK
    want = reference(positions=positions, compressions=compressions, **operands) if reference and has_kernel else got
    errors = [_error(got.window, want.window, axes=2).max(1), _error(got.keys, want.keys, axes=2).max(1)]
    for c, (tail, rows), (due_tail, due_rows) in zip(compressions, got.compressed, want.compressed, strict=True):
        written = jnp.arange(rows.shape[1]) < (positions.max(1, keepdims=True) + 1) // c.ratio
        both = decode(rows, jnp.float32), decode(due_rows, jnp.float32)
        errors += [_error(tail, due_tail, axes=2).max(1), _error(*both, written[..., None], axes=2).max(1)]
    return jnp.maximum(_error(got.latent, want.latent, axes=2), _worst(errors)[:, None]).ravel()


def _recurrence(
    reference: Reference, result: Any, inputs: Inputs, parameters: Any, state: Any, starts: Array, lengths: Array
) -> Array:
    """The reference carries its own state from run to run. A wrong state counts for all its sequence's tokens."""
    (out, got), tokens = result, inputs.mixed.shape[1]
    runs = max(n for n in range(1, RUNS + 1) if n == 1 or (tokens % n == 0 and tokens >= n * LEAST_RUN))

    def compare(state: Any, first: Array) -> tuple[Any, Array]:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=tokens // runs, axis=1)
        given = Inputs(*(Partial.of(cut(x.total())) for x in inputs))
        places = starts + first, jnp.clip(lengths - first, 0, tokens // runs)
        want, state = reference(given, parameters, state, *places) if reference else (cut(out), got)
        return state, _error(cut(out), want, axes=2)

    due, errors = lax.scan(compare, state, jnp.arange(0, tokens, tokens // runs))
    both = ((settle(x, starts + lengths, lengths), x.settled, x.history) for x in (got, due))
    return jnp.maximum(errors.swapaxes(0, 1).reshape(-1, tokens), _worst(jax.tree.map(_error, *both))[:, None]).ravel()


def _block_scores(reference: Reference, result: Array, rows: Array, **own: Any) -> Array:
    return _by_token(reference, result, own, {"rows": rows}, axes=2, defined=_counted(result))


def _block_attention(reference: Reference, result: Array, keys: Any, values: Any, **own: Any) -> Array:
    shared = {"keys": keys, "values": values}
    return _by_token(reference, result, own, shared, axes=2, defined=lambda own: own["positions"][..., None, None] >= 0)


def _blocks(reference: Reference, got: Any, starts: Array, lengths: Array, **operands: Any) -> Array:
    """Each token answers for its queries, its rows, the block that it ends, and its sequence's ring."""
    want = reference(starts=starts, lengths=lengths, **operands) if reference else got
    steps, ratio = jnp.arange(got.queries.shape[1]), got.caches.ratio
    positions, sequences = starts[:, None] + steps, jnp.arange(len(starts))[:, None]
    places = positions if operands.get("origins") is None else positions - operands["origins"][:, None]

    def owned(x: Any) -> list[Array]:
        rows = [decode(cache[sequences, places], jnp.float32) for cache in (x.caches.keys, x.caches.values)]
        block = x.caches.block_keys[sequences, positions // ratio]
        return [x.queries, x.index_queries, *rows, jnp.where((positions % ratio == ratio - 1)[..., None], block, 0)]

    errors = _worst(jax.tree.map(functools.partial(_error, axes=2), owned(got), owned(want)))
    ring = _error(got.caches.ring, want.caches.ring)[:, None]
    return jnp.where(steps < lengths[:, None], jnp.maximum(errors, ring), 0).ravel()


def _stored(reference: Reference, result: Array, new: Any, starts: Array, lengths: Array, **_: Any) -> Array:
    """The rows are read back from RAM."""
    if not reference:
        return jnp.float32(0)
    steps, ratio = jnp.arange(new[0].shape[1]), reference.keywords["ratio"]  # type: ignore[attr-defined]
    real, (blocks, rows) = steps < lengths[:, None], jnp.divmod(starts[:, None] + steps, ratio)

    def compare(held: Array, want: Array) -> Array:
        return _error(held[jnp.arange(len(real))[:, None], steps, rows], want, real[..., None, None], axes=2)

    return _worst(jax.tree.map(compare, read_blocks(result, new, jnp.where(real, blocks, -1), ratio), new)).ravel()


def _staged(reference: Reference, result: Any, moves: Array, **operands: Any) -> Array:
    """Bits are compared, since rows past the end may be NaN."""

    def compare(got: Array, want: Array) -> Array:
        return _error(*(jnp.nan_to_num(x).view(f"int{8 * x.dtype.itemsize}") for x in (got, want)), axes=0)

    def wanted(x: Array) -> Array:
        return jnp.where((moves != NOT_WANTED)[..., None], x.reshape(*moves.shape, -1), 0)

    both = result, reference(moves=moves, **operands) if reference else result
    return _worst(jax.tree.map(compare, *((jax.tree.map(wanted, staged), slots) for staged, slots in both)))


def _placed(reference: Reference, result: Any, **operands: Any) -> Array:
    want = reference(**operands) if reference else result
    made = jnp.arange(len(want[2]))[:, None] <= want[2][0, 0]
    errors = jax.tree.map(functools.partial(_error, axes=0), result[:2], want[:2])
    return _worst([errors, _error(result[2], want[2], made, axes=0)])


def _fetched(reference: Reference, result: Any, moves: Array, address: Array, **_: Any) -> Array:
    """There is no room for a second pool, so each slot that was filled is compared with its record in RAM."""

    def compare(index: Array, error: Array) -> Array:
        key, slot = moves[1 + index]
        return jnp.maximum(error, _error(result[0][slot], read(key, address, result[0].shape[1])[0], axes=0))

    return lax.fori_loop(0, moves[0, 0], compare, jnp.float32(0)) if reference else jnp.float32(0)


def _landed(reference: Reference, result: Any, **operands: Any) -> Array:
    return _error(result.words, (reference(**operands) if reference else result).words, result.key >= 0, axes=0)


CONTRACTS: dict[str, Callable[..., Array]] = {
    "matmul": _product, "project": _product, "read_streams": _streams, "run_experts": _experts,
    "windowed_attention": _attention, "score_rows": _scores, "top_rows": _top, "update_caches": _caches,
    "route_by_token": _routes_by_token, "route_by_score": _routes_by_score,
    "mix_streams": _mixed, "route_by_softmax": _routes_by_softmax, "route_beside_shared": _routes_by_softmax,
    "update_blocks": _blocks, "score_blocks": _block_scores, "attend_blocks": _block_attention,
    "place": _placed, "fetch": _fetched, "fetch_ahead": _landed,
    "gated_delta": _recurrence, "store_rows": _stored, "stage_blocks": _staged,
}  # fmt: skip
