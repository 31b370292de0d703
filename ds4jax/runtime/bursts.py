"""Decoding several tokens in one call.

XLA's work on the host for each call, on every argument and launch, takes longer than a GPU takes for a step.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from ds4jax.models.base import Model
from ds4jax.runtime import steps
from ds4jax.runtime.steps import Pools, State

QUEUED_BURST = 16
BURST_SECONDS = 0.08  # long beside a call's cost, and short for a reader
STRETCH = 2.5  # where bursts are not queued, the GPU waits out each call, so there are fewer
MAX_BURST = int(STRETCH * QUEUED_BURST)

choose = jax.jit(lambda chooser, logits: chooser.choose(logits))


def burst_size(steps: int, seconds: float, queued: bool) -> int:
    """For the next burst, after one of so many steps."""
    stretch = 1 if queued else STRETCH
    return min(int(stretch * QUEUED_BURST), 1 + int(stretch * steps * BURST_SECONDS / seconds))


class Chooser(Protocol):
    """A pytree that picks tokens."""

    @property
    def lengths(self) -> Int32[Array | np.ndarray, " batch"]:
        """1 for each sequence that takes the next step, and 0 for the others."""

    def choose(
        self, logits: Float32[Array, "batch vocab"]
    ) -> tuple[Int32[Array, "batch 1"], Int32[Array, "*batch"], Self]:
        """Returns the tokens as a step's input; as *verdicts*, which are `NOT_FINITE` if a logit was; and what picks
        the next ones.
        """


class Burst(NamedTuple):
    token: Int32[Array, "batch 1"]  # chosen, and not yet fed
    chooser: Chooser
    verdicts: Int32[Array, "max_burst *batch"]  # of the latest burst's steps


type _Carry = tuple[Array, Pools, State, Burst]


def run_burst(
    model: Model, pools: Pools, state: State, burst: Burst, count: Int32[Array, ""], **manner: bool
) -> tuple[Pools, State, Burst]:
    """`count` times, or until every sequence has halted: feeds the tokens, and chooses the next. `manner` is
    `run_model`'s.

    A count of 0 runs one step of padding, for XLA to record. That leaves the state as it is, but not the burst.
    """
    streaming = any(pool.cache for pool in pools)

    def goes_on(carry: _Carry) -> Array:
        return jnp.where(count > 0, (carry[0] < count) & carry[-1].chooser.lengths.any(), carry[0] == 0)

    def body(carry: _Carry) -> _Carry:
        index, changing, state, (token, chooser, verdicts) = carry
        lengths = jnp.where(count > 0, chooser.lengths, 0)
        hidden, changed, state = steps.run_model(model, changing or pools, state, token, lengths, None, **manner)
        token, verdict, chooser = chooser.choose(model.head(hidden)[:, 0])
        return index + 1, changed if streaming else (), state, Burst(token, chooser, verdicts.at[index].set(verdict))

    _, changed, state, burst = lax.while_loop(goes_on, body, (jnp.int32(0), pools if streaming else (), state, burst))
    return changed or pools, state, burst
