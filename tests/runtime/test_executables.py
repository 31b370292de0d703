"""Compiled programs that are found by their traces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax.runtime import executables
from pallas_kernels.matmul import matmul
from tests.kernel_cases import random_matrix

MATRIX = random_matrix(np.random.default_rng(0), "Q8_0", 4, 32)


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / executables.FORMAT
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def start(folder, monkeypatch):
    """Checks a function's program against the function, and returns whether it had to be lowered."""
    lower, lowered = jax.stages.Traced.lower, []
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda *args: lowered.append(True) or lower(*args))

    def start(function, size=32, **options):
        lowered.clear()
        x = jnp.arange(float(size))
        program = executables.compiler_of(jax.jit(lambda x: {"y": function(x)}, **options).trace(x), x.device)()
        want = function(x)
        np.testing.assert_allclose(program(x)["y"], want, rtol=1e-5)
        return bool(lowered)

    return start


def test_a_second_start_lowers_nothing_unless_the_file_is_damaged(start, folder):
    def layer(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: jax.nn.relu(y), matmul(x, MATRIX, backend="reference"))

    assert start(layer) and not start(layer)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert start(layer) and not start(layer)


def test_whatever_changes_the_program_is_in_the_key(start):
    long = np.zeros(2000, np.float32)
    functions = [
        lambda x: x - 2,
        lambda x: x - 3,
        lambda x: 3 - x,
        lambda x: x + 3,
        lambda x: jnp.roll(x, 1),
        lambda x: jnp.roll(x, 2),
        lambda x: jax.jit(jnp.sin)(x),
        lambda x: jax.jit(jnp.cos)(x),
        jax.custom_jvp(lambda x: x * x),
        jax.custom_jvp(lambda x: x + x),
        lambda x: (x[1] * long).sum(),
        lambda x: (x[1] * (long + (np.arange(2000) == 1000))).sum(),
    ]
    for function in functions[8:10]:
        function.defjvp(lambda *_: None)
    assert all(map(start, functions)) and start(functions[0], size=8) and start(functions[0], donate_argnums=0)
    assert not any(map(start, functions))


def test_a_program_with_a_callback_is_not_kept(start, folder):
    assert start(lambda x: jax.pure_callback(np.negative, x, x)) and not folder.exists()
