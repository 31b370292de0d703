"""What `update_blocks` takes and gives."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.caches import SLACK, Normed
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Rows


class Inputs(NamedTuple):
    """Each is `[batch, tokens, heads · width]`, and a gain has the width of one head."""

    queries: Normed  # each head's query is followed by its gate
    keys: Normed
    values: Partial
    index_queries: Normed
    raw_keys: Normed  # the indexer's: one head, which is normed after pooling


class Caches(NamedTuple):
    ring: Float32[Array, "slots ratio_and_slack index_width"]  # raw keys: position p has row `p mod size`
    keys: Rows  # [slots, blocks · ratio, key_heads, width]
    values: Rows
    block_keys: Float[Array, "slots blocks index_width"]

    @property
    def ratio(self) -> int:
        return self.ring.shape[1] - SLACK


class Updated(NamedTuple):
    """The queries have the type of the block keys."""

    queries: Float[Array, "batch tokens heads width"]
    index_queries: Float[Array, "batch tokens index_heads index_width"]
    caches: Caches


def rope_places(
    rope_positions: Int32[Array, "batch earlier_and_tokens axes"], starts: Int32[Array, " batch"], ratio: int
) -> tuple[Int32[Array, "batch tokens axes"], Int32[Array, "batch blocks axes"]]:
    """Those of the tokens, and of the blocks that they may complete."""
    firsts = jnp.arange(ratio - 1, rope_positions.shape[1], ratio) - starts[:, None] % ratio
    return rope_positions[:, ratio - 1 :], jnp.take_along_axis(rope_positions, firsts[..., None], axis=1)
