"""Kernels against their references, when RoPE's positions are not the caches'. The models' tests pin the references."""

import jax
import numpy as np

from pallas_kernels.attention import windowed_attention
from pallas_kernels.caches import SLACK, Compression, Normed, update_caches
from pallas_kernels.sparse import Caches, Inputs, update_blocks
from tests.kernel_cases import FREQUENCIES, assert_near, in_parts, normal, on_kernels

TOKENS, WIDTH, RATIO = 2, 128, 4
STARTS = np.int32([2, 7])  # a group ends at the second token, and at the first
POSITIONS = STARTS[:, None] + np.arange(TOKENS, dtype=np.int32)


def check(tolerance, operation, *args, **options):
    options |= {"frequencies": FREQUENCIES, "epsilon": 1e-6}
    got, want = on_kernels(operation, *args, **options), operation(*args, **options, backend="reference")
    jax.tree.map(lambda a, b: assert_near(a, b, tolerance), got, want)


def normed(rng, heads=1):
    return Normed(in_parts(normal(rng, 2, TOKENS, heads * WIDTH)), normal(rng, WIDTH))


def test_update_blocks():
    rng = np.random.default_rng(0)
    inputs = Inputs(normed(rng, 2), normed(rng), normed(rng).x, normed(rng), normed(rng))
    caches = Caches(normal(rng, 2, RATIO + SLACK, WIDTH), *normal(rng, 2, 2, 12, 1, WIDTH), normal(rng, 2, 3, WIDTH))
    rope = rng.integers(0, 50, (2, RATIO - 1 + TOKENS, 3), np.int32)
    check(1e-4, update_blocks, inputs, caches, STARTS, np.int32([TOKENS, TOKENS]), None, None, rope)


def test_update_caches():
    rng = np.random.default_rng(0)
    parameters = normal(rng, RATIO, 2 * WIDTH), normal(rng, WIDTH)
    state = normal(rng, 2, 2 * RATIO + SLACK, 4 * WIDTH), normal(rng, 2, 3, WIDTH)
    compression = Compression(normed(rng, 2).x, normed(rng, 2).x, *parameters, *state)
    window, rope = normal(rng, 2, 8 + SLACK, WIDTH), rng.integers(0, 50, POSITIONS.shape, np.int32)
    check(2e-5, update_caches, normed(rng), normed(rng), window, [compression], POSITIONS, None, rope)


def test_windowed_attention():
    """Shares and results are rounded to bfloat16."""
    rng = np.random.default_rng(0)
    operands = 4 * normal(rng, 2, TOKENS, 8, WIDTH), normal(rng, 8), normal(rng, 2, 8 + SLACK, WIDTH), POSITIONS
    rows, rope = normal(rng, 2, 3, WIDTH), rng.integers(0, 50, POSITIONS.shape, np.int32)
    check(0.04, windowed_attention, *operands, rows, (POSITIONS + 1) // RATIO, None, None, None, rope, window=8)
