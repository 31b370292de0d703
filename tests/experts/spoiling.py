"""A pool as a step leaves it that fails after it has returned. Only a CPU is sure to fail so."""

import jax
import numpy as np
import pytest


def spoilt(pool):
    failed = jax.jit(lambda x: jax.lax.sort(jax.lax.iota(np.float32, 2**46) * x)[0].astype(int))(2.0)
    pool = jax.jit(lambda pool, x: jax.tree.map(lambda own: own + x, pool))(pool, failed)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        pool.words.block_until_ready()
    return pool
