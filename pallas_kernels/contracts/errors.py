"""Measuring each token's error."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.matmul import Partial

KERNEL_NOT_FINITE, NEITHER_FINITE = 2.0**120, 2.0**121  # in place of an error
RUNS, LEAST_RUN = 16, 128  # a reference takes a chunk in up to so many runs of tokens, which bounds its memory

type Reference = Callable[..., Any] | None


def error_of(got: Array, want: Array, defined: Any = True, *, axes: int = 1, floor: Any = 0) -> Array:
    """Over all but the first `axes`. Integers must be equal."""
    rest = tuple(range(axes, got.ndim))
    if jnp.issubdtype(got.dtype, jnp.integer):
        return ((got != want) & defined).any(rest).astype(jnp.float32)
    got, want = (jnp.where(defined, x.astype(jnp.float32), 0) for x in (got, want))
    error = jnp.abs(got - want).max(rest) / (jnp.fmax(jnp.abs(want).max(rest), floor) + 1e-30)
    error = jnp.where(jnp.isfinite(got).all(rest), jnp.minimum(error, 1e30), KERNEL_NOT_FINITE)
    return jnp.where(jnp.isfinite(want).all(rest), error, NEITHER_FINITE)


def worst(errors: Any) -> Array:
    return functools.reduce(jnp.maximum, jax.tree.leaves(errors))


def by_token(
    reference: Reference, result: Any, own: dict[str, Any], shared: dict[str, Any], *, axes: int = 1,
    defined: Callable[..., Any] = lambda *_, **__: True, floor: Callable[..., Any] = lambda **_: 0,
) -> Array:  # fmt: skip
    """For an operation whose tokens do not meet. They are the last of the first `axes` axes of `own` and the result.

    `defined` is given an array of the result, and the operands by name; `floor` only the operands.
    """

    def totals(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.total() if isinstance(x, Partial) else x, tree, is_leaf=is_partial)

    arrays, result = totals(own), totals(result)
    shape = jax.tree.leaves(arrays)[0].shape[:axes]
    size = min(shape[-1], max(LEAST_RUN, -(-shape[-1] // RUNS)))

    def compare(index: Array | int, errors: Array) -> Array:
        """The last run may overlap the one before."""
        given, got = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size, axes - 1), (arrays, result))
        operands = {name: Partial.of(x) if is_partial(own[name]) else x for name, x in given.items()}
        want = totals(reference(**operands, **shared)) if reference else got
        error = functools.partial(error_of, axes=axes, floor=floor(**given, **shared))
        each = jax.tree.map(lambda got, want: error(got, want, defined(got, **given)), got, want)
        return lax.dynamic_update_slice_in_dim(errors, worst(each), index * size, axes - 1)

    runs, errors = -(-shape[-1] // size), jnp.zeros(shape)
    return (compare(0, errors) if runs == 1 else lax.fori_loop(0, runs, compare, errors)).ravel()


def tokenwise(*shared: str, **manner: Any) -> Callable[..., Array]:
    """The contract of an operation that `by_token` suits as it is. These operands have no axis of tokens."""

    def contract(reference: Reference, result: Any, **own: Any) -> Array:
        return by_token(reference, result, own, {name: own.pop(name, None) for name in shared}, **manner)

    return contract


def is_partial(x: Any) -> bool:
    return isinstance(x, Partial)
