"""Random operands for the kernels' tests, and a way to run a kernel on whatever this machine has."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import simt
from pallas_kernels.matmul import Partial
from pallas_kernels.quant import FORMATS, QuantMatrix
from pallas_kernels.quant.random import SCALES, random_rows
from pallas_kernels.rows import BLOCK, Int8Rows

ON_GPU = jax.default_backend() == "gpu"
WEIGHT_FORMATS = [name for name in FORMATS if name != "I32"]
FREQUENCIES = tuple((10000 ** -np.linspace(0, 1, 32)).tolist())
LARGE = 2.0**17  # past float16's 65,504; scaling by it rounds nothing
ROW_EDGES = [8, 9, 16, 17, 32, 33]  # around a tensor core's tile, a warp's second fragment, and the end of decode
BATCHES = [8, 32]  # sequences of one token, as in a server's step of decode


def slow(*values):
    """For a test's one parameter."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def on_kernels(operation, *args, **options):
    with contextlib.nullcontext() if ON_GPU else simt.interpret():
        return jax.block_until_ready(operation(*args, **options, backend="gpu"))


def random_matrix(rng, name, rows, columns, gain=1.0):
    """Maps inputs of RMS 1 to outputs of RMS about `gain`."""
    kind, size = FORMATS[name], gain / columns**0.5
    if name in SCALES:
        raw = random_rows(rng, kind, rows, columns, size)
    else:
        dtype = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}[name]
        raw = (rng.standard_normal((rows, columns), np.float32) * size).astype(dtype).view(np.uint8)
    return QuantMatrix(jnp.asarray(kind.pack(raw.reshape(rows, -1))), kind, columns)


def normal(rng, *shape):
    """Float32 values that bfloat16 holds exactly, so that a kernel and its reference start from the same."""
    return rng.standard_normal(shape, np.float32).astype(jnp.bfloat16).astype(np.float32)


def in_8_bits(rng, rows):
    """8-bit rows of the same shape and about the same size, with every byte value. A row of NaN gets such scales."""
    values = rng.integers(-128, 128, rows.shape, np.int8)
    scales = rng.uniform(0.2, 1.6, rows[..., ::BLOCK].shape) / 74 + 0 * rows[..., ::BLOCK]
    return Int8Rows(values.view(np.int32), scales.astype(jnp.bfloat16))


def in_parts(x, splits=2):
    """`x` as a sum that is exact in any order, between columns that must not be read."""
    shares = np.array([*0.5 ** np.arange(1, splits), 0.5 ** (splits - 1)], np.float32)
    parts = (shares[:, None] * np.ravel(x)).reshape(-1, x.shape[-1])
    return Partial(np.pad(parts, ((0, 0), (4, 4)), constant_values=np.nan), x.shape, 4)


def in_slots(caches):
    """The sequences' caches in reverse order between two poisoned slots, and their slots."""

    def spread(x):
        poison = np.full_like(x[:1], -(2**30) if x.dtype == np.int32 else np.nan)
        return np.concatenate([poison, x[::-1], poison])

    batch = len(jax.tree.leaves(caches)[0])
    return jax.tree.map(spread, caches), np.arange(batch, 0, -1, dtype=np.int32)


def out_of_slots(spread):
    """Undoes `in_slots`, if the other slots are as it left them."""
    caches = jax.tree.map(lambda x: np.asarray(x)[-2:0:-1], spread)
    for got, want in zip(jax.tree.leaves(spread), jax.tree.leaves(in_slots(caches)[0]), strict=True):
        np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(want, np.float64))
    return caches


def assert_near(actual, expected, tolerance):
    """No element is further off than `tolerance` times the RMS of the expected values."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * np.sqrt(np.mean(expected**2)), equal_nan=False
    )
