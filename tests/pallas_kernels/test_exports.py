"""Lowered operations on disk."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import backend

from ds4jax.runtime import programs
from pallas_kernels import exports
from pallas_kernels.matmul import Partial
from pallas_kernels.operation import operation
from pallas_kernels.paging import Landed, fetch_ahead
from pallas_kernels.rows import Int8Rows

X = Partial(np.ones((2, 8), np.float32), (2, 4))


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / exports.FORMAT
    jax.config.update("jax_compilation_cache_dir", before)


def lower(function, *args, **options):
    lowered = function.trace(*args, **options, backend="gpu").lower(lowering_platforms=("cuda",))
    return lowered.as_text(), lowered.out_tree


def start(x=X, factor=2.0):
    """As a new process would. Returns the program, and whether the operation was traced."""
    traces = []

    @operation("factor")
    def scale(unused, x, *, factor, backend):
        traces.append(factor)
        y = factor * x.total()
        return [Partial.of(y)], Landed(y[0], None), (Int8Rows(y.astype(jnp.int32), y.astype(jnp.bfloat16)),)

    return lower(scale, np.zeros(3), x, factor=factor), bool(traces)


def test_a_second_start_gets_the_same_program_without_tracing(folder):
    program, traced = start()
    assert traced and start() == (program, False)
    assert len(list(folder.iterdir())) == 1


def test_only_an_operation_that_is_new_is_compiled_ahead(folder, monkeypatch):
    submitted = []
    monkeypatch.setattr(programs.compilers, "submit", lambda _, function: submitted.append(function))
    with programs.compiling_kernels(jax.devices()[0]):
        start(), start()
    start(factor=3.0)
    assert [function.platforms for function in submitted] == [("cuda",)]


def test_a_kernel_comes_back_whole(folder, monkeypatch):
    def program():
        return lower(operation("record_words")(fetch_ahead.__wrapped__.__wrapped__), key, address, key, record_words=4)

    key, address = np.zeros(1, np.int32), np.zeros((1, 2), np.int32)
    first = program()
    monkeypatch.setattr("pallas_kernels.paging.fetch_gpu.fetch_ahead", None)
    assert "mosaic_gpu" in first[0] and program() == first


def test_whatever_changes_the_program_is_in_the_key(folder, monkeypatch):
    start()
    assert start(factor=3.0)[1]
    for change in ({"start": 4}, {"parts": np.ones((4, 8), np.float32)}, {"parts": np.ones((2, 8), np.int32)}):
        assert start(dataclasses.replace(X, **change))[1]
    with jax.default_matmul_precision("highest"):
        assert start()[1]
    card = SimpleNamespace(compute_capability="8.6")
    for change in ((exports, "_SOURCE", ""), (jax, "__version__", ""), (backend, "get_default_device", lambda: card)):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert start()[1]
    assert not start()[1]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-1], lambda x: x.replace(b"float32", b"float16", 1)])
def test_a_damaged_file_is_made_anew(folder, damage):
    program, _ = start()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert start() == (program, True) and start() == (program, False)


def test_a_place_that_cannot_be_written_only_costs_time(folder):
    program, _ = start()
    (path,) = folder.iterdir()
    path.unlink()
    path.mkdir()
    assert start() == (program, True) and list(folder.iterdir()) == [path]
    path.rmdir()
    folder.rmdir()
    folder.touch()
    assert start() == (program, True)
