"""Choosing tokens for a batch of answers, on the device, each by its own rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from ds4jax.runtime.sampler import KEY_KIND, NOT_FINITE, Draws

IDLE = -2  # in place of a verdict
BARRED = -1e30  # added to a logit: far below any other, and still finite


@jax.jit
def key_after(key_data: UInt32[Array, "2"], draws: int) -> UInt32[Array, "2"]:
    """As `Draws` would leave it."""
    key = jax.random.wrap_key_data(key_data, impl=KEY_KIND)
    return jax.random.key_data(lax.fori_loop(0, draws, lambda _, key: jax.random.split(key)[0], key))


class Crew(NamedTuple):
    """A `Chooser`. A row halts by itself, so its state never runs past the end of its answer."""

    draws: Draws  # with a batch axis
    token: Int32[Array, " batch"]  # to be fed next
    remaining: Int32[Array, " batch"]  # steps before it halts
    until: Int32[Array, " batch"]  # a token that halts it
    allowed: Bool[Array, "batch vocab"]
    ends: Bool[Array, " vocab"]  # tokens that halt any row
    logits: Float32[Array, "batch vocab"]  # of the latest step

    @property
    def lengths(self) -> Int32[Array, " batch"]:
        return (self.remaining > 0).astype(jnp.int32)

    def choose(
        self, logits: Float32[Array, "batch vocab"]
    ) -> tuple[Int32[Array, "batch 1"], Int32[Array, " batch"], "Crew"]:
        def choose_row(draws: Draws, logits: Array, active: Array) -> tuple[Array, Draws]:
            _, verdict, moved = draws.choose(logits)
            return jnp.where(active, verdict, IDLE), jax.tree.map(lambda a, b: jnp.where(active, a, b), moved, draws)

        active = self.remaining > 0
        verdicts, draws = jax.vmap(choose_row)(self.draws, logits + jnp.where(self.allowed, 0, BARRED), active)
        token = jnp.where(verdicts >= 0, verdicts, self.token)
        halts = ~active | (verdicts == NOT_FINITE) | self.ends[token] | (token == self.until)
        remaining = jnp.where(halts, 0, self.remaining - 1)
        return token[:, None], verdicts, self._replace(draws=draws, token=token, remaining=remaining, logits=logits)
