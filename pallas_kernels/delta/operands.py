"""What `gated_delta` takes and gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.matmul import Partial

FEW_TOKENS = 8  # the longest step that can be undone
UNIT_EPSILON = 1e-6  # of the queries' and keys' L2 norms


class Inputs(NamedTuple):
    """The layer's projections, each `[batch, tokens, ...]`."""

    mixed: Partial  # the channels: queries, keys and values, before the convolution
    gate: Partial  # heads · width
    beta: Partial  # heads
    alpha: Partial  # heads


class Parameters(NamedTuple):
    taps: Float32[Array, "channels taps"]
    rates: Float32[Array, " heads"]
    bias: Float32[Array, " heads"]
    gain: Float32[Array, " width"]

    @property
    def key_heads(self) -> int:
        return (len(self.taps) // len(self.gain) - len(self.rates)) // 2


class Recurrence(NamedTuple):
    """The memory holds the tokens before position `settled`. Those from there on are pending, and may yet be undone.

    A pending token is its key, its update, and four copies of its `g`, which keep rows aligned. Each head has its own
    `settled`, so that no block of a kernel reads what another writes.
    """

    memory: Float32[Array, "slots heads width width"]  # from keys to values
    pending: Float32[Array, "slots heads later_tokens key_update_and_g"]
    settled: Int32[Array, "slots heads"]
    history: Float32[Array, "slots size channels"]  # a ring of `mixed`: position p has row `p mod size`


def recurrence_shapes(batch: int, *, heads: int, key_heads: int, width: int, taps: int) -> Recurrence:
    shapes: list[Any] = [
        jax.ShapeDtypeStruct((batch, heads, width, width), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads, FEW_TOKENS - 1, 2 * width + 4), jnp.float32),
        jax.ShapeDtypeStruct((batch, heads), jnp.int32),
        jax.ShapeDtypeStruct((batch, taps - 1 + FEW_TOKENS, (2 * key_heads + heads) * width), jnp.float32),
    ]
    return Recurrence(*shapes)
