"""What a source of drafts must do. Nothing that it proposes can change the answer."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Int32

from ds4jax.runtime.sampler import Sampler
from ds4jax.runtime.steps import Hidden


class Draft(NamedTuple):
    """A step's input: the latest token, the guesses, then padding. It may stay on the device, unread."""

    tokens: Int32[Array | np.ndarray, "1 size"]
    length: Int32[Array | np.ndarray, " 1"]


class Drafter(Protocol):
    """Serves one answer."""

    reach: int | None  # how many of the prompt's last positions `follow` must be shown; None is all
    cost: float  # of one guess, in decode steps

    def follow(self, hidden: Hidden, following: Int32[Array, "1 tokens"], count: Int32[Array, " 1"]) -> None:
        """Is shown, in order, the model's last hidden state at `count` more positions, and the token after each."""

    def propose(self, history: Int32[np.ndarray, " tokens"], sampler: Sampler, limit: int) -> Draft | None:
        """Guesses up to `limit` tokens, and changes nothing here: the proposal may go unused.

        `sampler` is a copy that will draw as the real one does, given the same logits.
        """
