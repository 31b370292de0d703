"""Rings of what a few earlier tokens left: position p has row `p mod size`, and `MAX_ROLLBACK` rows are spare."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from ds4jax.models.base import MAX_ROLLBACK, Batch, Tokens


def look_back(
    ring: Shaped[Array, "batch size *width"], new: Shaped[Array, "batch tokens *width"], batch: Batch, stride: int
) -> tuple[list[Shaped[Array, "batch tokens *width"]], Shaped[Array, "batch size *width"]]:
    """Returns each token's row, the one `stride` before it, and so on; and the ring with the real rows in it."""
    size, tokens = ring.shape[1], new.shape[1]
    sequence, reach = jnp.arange(len(ring))[:, None], size - MAX_ROLLBACK
    joined = jnp.concatenate([ring[sequence, (batch.starts[:, None] + jnp.arange(-reach, 0)) % size], new], axis=1)
    last = batch.lengths[:, None] - 1
    latest = last - (batch.starts[:, None] + last - jnp.arange(size)) % size  # for each row, the token to go there
    ring = jnp.where(jnp.expand_dims(latest >= 0, range(2, ring.ndim)), new[sequence, jnp.maximum(latest, 0)], ring)
    return [joined[:, first : first + tokens] for first in range(reach, -1, -stride)], ring


def ngrams_after(tokens: Tokens, following: Tokens, size: int) -> Int32[np.ndarray, "following size"]:
    """On the host: each following token, and then those before it, with zeros where `tokens` do not reach so far."""
    earlier = np.concatenate([np.zeros(size, np.int32), np.asarray(tokens[-size:], np.int32)])[1 - size :]
    return sliding_window_view(np.concatenate([earlier, following]), size)[:, ::-1]
