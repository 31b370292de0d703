import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.caches import SLACK, Compression, Normed, Updated, update_caches
from pallas_kernels.caches.gpu import RUN
from pallas_kernels.rows import BLOCK
from pallas_kernels.simt import THREADS
from tests.kernel_cases import (
    BATCHES,
    FREQUENCIES,
    LARGE,
    assert_near,
    in_8_bits,
    in_parts,
    in_slots,
    normal,
    on_kernels,
    out_of_slots,
)

WINDOW, CONTEXT, PASS = 24, 384, RUN * THREADS


@pytest.mark.parametrize(
    ("tokens", "ratio", "groups", "width", "steps", "int8"),
    [
        (1, 4, 2, PASS, [(3, 1), (19, 1), (CONTEXT + 3, 1)], False),
        (SLACK, 4, 2, 128, [(0, SLACK), (29, SLACK - 1), (7, 0)], False),
        (3, 128, 1, 128, [(126, 3), (255, 1), (381, 2)], False),
        (1, 4, 2, PASS + 128, [(3, 1), (18, 1), (CONTEXT - 1, 1), (CONTEXT + 3, 1)], True),
    ],
)
def test_kernel_matches_reference_and_writes_nothing_else(tokens, ratio, groups, width, steps, int8):
    """Each step is a sequence's position and length."""
    rng, batch, (starts, lengths) = np.random.default_rng(0), len(steps), np.array(steps).T[..., None]
    positions = np.where(np.arange(tokens) < lengths, starts + np.arange(tokens), -1).astype(np.int32)

    def projected(width):
        return in_parts(np.where(positions[..., None] < 0, np.float32(np.nan), 2 * normal(rng, batch, tokens, width)))

    latent = Normed(in_parts(normal(rng, batch, tokens, PASS + 128)), normal(rng, PASS + 128))
    state = normal(rng, batch, groups * ratio + SLACK, 2 * groups * width), normal(rng, batch, CONTEXT // ratio, width)
    parameters = normal(rng, ratio, groups * width), normal(rng, width)
    if int8:
        state = state[0], in_8_bits(rng, state[1])
        parameters[1][:BLOCK], parameters[1][BLOCK : 2 * BLOCK] = 0, 1e6
    compression = Compression(projected(groups * width), projected(groups * width), *parameters, *state)
    key, window = Normed(projected(width), normal(rng, width)), normal(rng, batch, WINDOW + SLACK, width)
    args, options = (latent, key, window, [compression], positions), {"frequencies": FREQUENCIES, "epsilon": 1e-6}

    expected = update_caches(*args, **options, backend="reference")
    (window, tail, rows), slots = in_slots((window, *state))
    actual = on_kernels(
        update_caches, latent, key, window, [compression._replace(tail=tail, rows=rows)], positions, slots, **options
    )
    window, keys, compressed = out_of_slots((actual.window, actual.keys, actual.compressed))
    actual = Updated(actual.latent, window, keys, None, compressed)
    if int8:
        (_, got), (_, want) = actual.compressed.pop(), expected.compressed.pop()
        np.testing.assert_array_equal(got.scales, want.scales)
        steps_off = np.asarray(got.words).view(np.int8).astype(int) - np.asarray(want.words).view(np.int8)
        assert np.abs(steps_off).max() <= 1 and np.count_nonzero(steps_off) <= 2  # within float32's error of a tie
    # Float32 throughout, with the card's approximate exp and reciprocal.
    jax.tree.map(lambda a, b: assert_near(a, b, 2e-5), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("batch", BATCHES)
def test_a_batch_with_empty_rows_and_activations_past_float16(batch):
    """In bfloat16, as on a GPU. The large gains put large values in the caches themselves."""
    rng, ratio, width = np.random.default_rng(0), 4, 128
    positions = np.resize(np.array([3, -1, 0, 31, CONTEXT - 1, 14, -1], np.int32), (batch, 1))

    def projected(width, size=LARGE):
        return in_parts(np.where(positions[..., None] < 0, np.nan, size * normal(rng, batch, 1, width)))

    latent, key = (Normed(projected(width), LARGE * normal(rng, width)) for _ in range(2))
    window, rows = (normal(rng, batch, n, width).astype(jnp.bfloat16) for n in (WINDOW + SLACK, CONTEXT // ratio))
    tail = normal(rng, batch, 2 * ratio + SLACK, 4 * width)
    tail[positions[:, 0] < 1] = np.nan  # nothing has been written there
    parameters = normal(rng, ratio, 2 * width), LARGE * normal(rng, width)
    compression = Compression(projected(2 * width), projected(2 * width, 1), *parameters, tail, rows)
    args, options = (latent, key, window, [compression], positions), {"frequencies": FREQUENCIES, "epsilon": 1e-6}

    actual, expected = on_kernels(update_caches, *args, **options), update_caches(*args, **options, backend="reference")
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        sizes = np.sqrt(np.mean(want**2, -1, keepdims=True))
        # Float32's error, as above; and one step of bfloat16, for a value that is near a tie.
        np.testing.assert_allclose(got / sizes, want / sizes, rtol=2**-7, atol=2e-5)
        assert np.isfinite(got[positions[:, 0] > 0]).all() and np.nanmax(got) > 65504
