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
from pallas_kernels.contracts import qwen
from pallas_kernels.contracts.errors import (
    Reference,
    by_token,
    counted,
    error_of,
    flattened,
    is_partial,
    worst,
)
from pallas_kernels.mailbox.reference import read_report
from pallas_kernels.matmul import Partial
from pallas_kernels.paging.reference import read
from pallas_kernels.rows import Slots, decode, read_span, take_slots


def _product(reference: Reference, result: Any, x: Array, **matrices: Any) -> Array:
    return by_token(reference, jax.tree.map(flattened, result, is_leaf=is_partial), {"x": flattened(x)}, matrices)


def _streams(reference: Reference, result: Any, streams: Array, projected: Partial, **weights: Any) -> Array:
    return by_token(reference, result, {"streams": streams, "projected": projected}, weights)


def _experts(reference: Reference, result: Array, x: Array, pool: Array, slots: Array) -> Array:
    own = {"x": x, "slots": slots}
    return by_token(reference, result, own, {"pool": pool}, defined=lambda own: own["slots"][..., None] >= 0)


def _attention(reference: Reference, result: Array, **own: Any) -> Array:
    shared = {name: own.pop(name, None) for name in ("sinks", "recent", "rows", "recent_slots", "row_slots")}
    return by_token(reference, result, own, shared, axes=2)


def _scores(reference: Reference, result: Array, rows: Any, slots: Slots = None, **own: Any) -> Array:
    def typical(own: dict[str, Any]) -> Array:
        """The heads may cancel, so the largest of a few scores is no measure of their rounding."""
        terms = own["weights"][..., None] * own["queries"].astype(jnp.float32)
        first = decode(read_span(rows, slots, 0, 1), jnp.float32).astype(jnp.float32)
        return jnp.sqrt(jnp.square(terms).sum((2, 3)) * jnp.square(first).mean(2))

    return by_token(
        reference, result, own, {"rows": rows, "slots": slots}, axes=2, defined=counted(result), floor=typical
    )


def _top(reference: Reference, result: Array, **own: Any) -> Array:
    """Both see the same scores, so even ties must fall the same way."""
    return by_token(reference, result, own, {}, axes=2, defined=counted(result))


def _routes_by_token(reference: Reference, result: Any, logits: Partial, table: Array, tokens: Array) -> Array:
    own = {"logits": Partial.of(flattened(logits)), "tokens": tokens.ravel()}
    return by_token(reference, jax.tree.map(flattened, result), own, {"table": table})


def _routes_by_score(reference: Reference, result: Any, logits: Partial, bias: Array) -> Array:
    """A near-tie may fall either way: the chosen experts must be different ones, that score as the reference's do."""
    (experts, weights), scores = map(flattened, result), jnp.sqrt(jax.nn.softplus(flattened(logits)))
    best, best_weights = map(flattened, reference(logits, bias) if reference else result)
    chosen = jnp.take_along_axis(scores, experts, axis=1, mode="clip")
    due = chosen * (best_weights.sum(1) / (chosen.sum(1) + 1e-20))[:, None] if reference else weights
    ranks = (jnp.take_along_axis(scores + bias, x, axis=1, wrap_negative_indices=False) for x in (experts, best))
    repeats = (experts[:, None] == experts[..., None]).sum((1, 2)) > experts.shape[1]
    return worst([error_of(weights, due), error_of(*ranks), repeats.astype(jnp.float32)])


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


def _fetched(reference: Reference, result: Any, moves: Array, address: Array, **_: Any) -> Array:
    """There is no room for a second pool, so each slot that was filled is compared with its record in RAM."""

    def compare(index: Array, error: Array) -> Array:
        key, slot = moves[1 + index]
        return jnp.maximum(error, error_of(result[0][slot], read(key, address, result[0].shape[1])[0], axes=0))

    return lax.fori_loop(0, moves[0, 0], compare, jnp.float32(0)) if reference else jnp.float32(0)


def _landed(reference: Reference, result: Any, **operands: Any) -> Array:
    return error_of(result.words, (reference(**operands) if reference else result).words, result.key >= 0, axes=0)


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


CONTRACTS: dict[str, Callable[..., Array]] = {
    "matmul": _product, "project": _product, "read_streams": _streams, "run_experts": _experts,
    "windowed_attention": _attention, "score_rows": _scores, "top_rows": _top, "update_caches": _caches,
    "route_by_token": _routes_by_token, "route_by_score": _routes_by_score, "place": _placed, "fetch": _fetched,
    "fetch_ahead": _landed, "post": _posted, "receive": _received, **qwen.CONTRACTS,
}  # fmt: skip
