"""RoPE. It has no launch of its own: `gpu` has the pieces with which other kernels turn their vectors."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

type Frequencies = tuple[float, ...]  # of the pairs that turn, in radians a position


def by_pair(positions: Int32[Array, "batch tokens *axes"], pairs: np.ndarray) -> Int32[Array, "batch tokens _"]:
    """The position that turns each of these pairs. If a position has several axes, the pairs take them in turn."""
    return positions[..., None] if positions.ndim == 2 else positions[..., pairs % positions.shape[2]]


def rotate(
    x: Float[Array, "batch tokens *heads width"], positions: Int32[Array, "batch tokens"], frequencies: Frequencies
) -> Float32[Array, "batch tokens *heads width"]:
    """RoPE on the last `2 · len(frequencies)` values, as adjacent pairs."""
    angles = positions[..., None] * jnp.array(frequencies, jnp.float32)
    angles = jnp.expand_dims(angles, range(2, x.ndim - 1))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # Factors for the whole width make this one pass. The barrier stops XLA from taking each sine again for every head.
    plain = [(0, 0)] * (x.ndim - 1) + [(x.shape[-1] // 2 - len(frequencies), 0), (0, 0)]
    own = jnp.pad(jnp.stack([cos, cos], axis=-1), plain, constant_values=1)
    own, other = lax.optimization_barrier((own, jnp.pad(jnp.stack([-sin, sin], axis=-1), plain)))
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return (pairs * own + pairs[..., ::-1] * other).reshape(x.shape)
