"""Drafts by lookup: what followed the latest tokens when they last occurred, in the prompt or the answer."""

import numpy as np
from jaxtyping import Array, Int32

from ds4jax.runtime.drafters.base import Draft
from ds4jax.runtime.sampler import Sampler
from ds4jax.runtime.steps import Hidden

MAX_MATCH = 32  # tokens compared
EVEN_MATCH = 3  # a match this long is taken to go on half the time


def longest_match(history: Int32[np.ndarray, " tokens"]) -> tuple[int, int]:
    """The length of the longest ending that occurred before, and the place after its latest such occurrence."""
    places, length = np.flatnonzero(history[:-1] == history[-1]) + 1, 0
    place = 0
    while places.size and length < MAX_MATCH:
        place, length = int(places[-1]), length + 1
        places = places[places > length]
        places = places[history[places - length - 1] == history[-length - 1]]
    return length, place


class LookupDrafter:
    reach: int | None = 0
    cost = 0.0

    def __init__(self, size: int, min_p: float) -> None:
        self._size, self._min_p = size, min_p

    def follow(self, hidden: Hidden, following: Array, count: Array) -> None:
        pass

    def propose(self, history: Int32[np.ndarray, " tokens"], sampler: Sampler, limit: int) -> Draft | None:
        length, place = longest_match(history)
        if not length or length / (length + EVEN_MATCH) < self._min_p:
            return None
        tokens = np.zeros((1, self._size), np.int32)
        # A match that runs into the present is a cycle, which `resize` repeats.
        tokens[0, : 1 + limit] = history[-1], *np.resize(history[place : place + limit], limit)
        return Draft(tokens, np.array([1 + limit], np.int32))
