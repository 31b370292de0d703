"""Sines come from a table: the card's fast ones are wrong at large angles, and XLA shares the table among layers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import simt
from pallas_kernels.rotary import Frequencies, by_pair
from pallas_kernels.simt import Operand, Registers

MAX_RUN = 8  # adjacent values in one thread


def turn_table(positions: Array, frequencies: Frequencies) -> Array:
    """`[tokens, rotated width]`: each pair's cosine, then its sine."""
    if (width := 2 * len(frequencies)) % MAX_RUN:
        raise ValueError(f"rotary: width {width} is not a multiple of {MAX_RUN}")
    positions = by_pair(positions, np.arange(width) // 2) if positions.ndim == 3 else positions
    angles = positions.reshape(np.prod(positions.shape[:2]), -1) * np.repeat(np.array(frequencies, np.float32), 2)
    return jnp.where(np.arange(angles.shape[1]) % 2 == 0, jnp.cos(angles), jnp.sin(angles))


def load_turns(table_gmem: jax.Ref, token: Operand, columns: Registers, *, run: int, width: int) -> Registers:
    """`[runs, run / 2, 2]`: the turns for runs that begin at `columns`, in a vector of this `width`."""
    first = (columns - (width - table_gmem.shape[1]))[:, None]
    turns = simt.load(table_gmem, token, simt.maximum(first, 0), np.arange(0, run, 4), width=4)
    return simt.where((first >= 0)[..., None], turns.reshape(-1, run // 2, 2), np.array([1.0, 0.0]))


def turn(x: Registers, turns: Registers, *, back: bool = False) -> Registers:
    """`x` is `[..., runs, run]`."""
    a, b, cos, sin = x[..., ::2], x[..., 1::2], turns[..., 0], turns[..., 1]
    turned = [a * cos + b * sin, b * cos - a * sin] if back else [a * cos - b * sin, b * cos + a * sin]
    return simt.stack(turned, -1).reshape(*x.shape)
