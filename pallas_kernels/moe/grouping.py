"""Sorting (token, expert) pairs into tiles that each meet one expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32


class Groups(NamedTuple):
    """Tile i is the pairs `order[starts[i] :][: sizes[i]]`. Unused tiles have size 0."""

    order: Int32[Array, " pairs"]
    slots: Int32[Array, " tiles"]
    starts: Int32[Array, " tiles"]
    sizes: Int32[Array, " tiles"]


def rows_of(slots: Int32[Array, "*pairs"], first: Int32[Array, ""] | None) -> Int32[Array, "*pairs"]:
    """The pool's, for slots that count from its row `first`."""
    return slots if first is None else jnp.where(slots < 0, -1, slots + first)


def group(slots: Int32[Array, " pairs"], *, tile: int, experts: int) -> Groups:
    """Leaves out pairs whose slot is −1. The others name at most `experts` different slots."""
    pairs = slots.size
    places = jnp.arange(pairs)
    if tile == 1:
        return Groups(places, slots, places, (slots >= 0).astype(jnp.int32))
    ordered, order = lax.sort_key_val(slots, places)
    run_starts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), places, 0))
    opens = ((places - run_starts) % tile == 0) & (ordered >= 0)
    bounds = jnp.flatnonzero(opens, size=min(pairs, pairs // tile + experts) + 1, fill_value=pairs)
    return Groups(order, ordered[jnp.minimum(bounds[:-1], pairs - 1)], bounds[:-1], jnp.diff(bounds))
