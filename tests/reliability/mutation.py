"""Plants one fault at a time in a copy of the kernels, and shows which test catches it. It fails if one survives.

The faults are off-by-ones, and barriers taken out, which only the race check may catch. Words choose among them:

    python -m tests.reliability.mutation [attention barrier ...]
"""

import argparse
import contextlib
import importlib.util
import io
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.reliability.mutants import KERNELS, OFF_BY_ONE, Mutant, missing_waits

# Each run is a fork of a process that has imported these, and none of the project.
LIBRARIES = ["pytest", "jax", "jaxtyping", "gguf", "jax.experimental.pallas.mosaic_gpu", "jax.experimental.mosaic.gpu"]
CHECKS = {"RaceError:": "race", "Out-of-bounds": "bounds", "AssertionError": "values"}


class Failure(NamedTuple):
    test: str
    check: str | None  # none if the fault merely broke the code


class _Watcher:
    def __init__(self, first: str) -> None:
        self.first = first
        self.failure: Failure | None = None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: self.first not in item.name)

    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            error = call.excinfo.exconly() + call.excinfo.typename
            self.failure = Failure(item.nodeid, next((name for text, name in CHECKS.items() if text in error), None))


def _run_here(copy: Path, tests: list[str], first: str) -> Failure | None:
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    for name in [name for name in sys.modules if name.split(".")[0] == "tests"]:
        del sys.modules[name]
    import pallas_kernels

    assert Path(pallas_kernels.__file__).is_relative_to(copy)
    watcher, options = _Watcher(first), ["-x", "--tb=no", "--noconftest", "-o", "addopts=--import-mode=importlib"]
    with contextlib.redirect_stdout(io.StringIO()):
        status = pytest.main([*options, *tests], [watcher])
    return watcher.failure or (Failure(f"pytest's exit status is {int(status)}", None) if status else None)


def run_tests(copy: Path, tests: list[str], first: str = "") -> Failure | None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_run_here, copy, tests, first).result()


def _rewrite(path: Path, source: str) -> None:
    """Python tells stale bytecode by the source's size and its time in seconds, and neither need have changed."""
    path.write_text(source)
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)


def try_planting(copy: Path, mutant: Mutant) -> Failure | None:
    path, (operation, _, first) = copy / KERNELS.name / mutant.file, mutant.tests.partition(" ")
    original = path.read_text()
    _rewrite(path, mutant.planted())
    try:
        return run_tests(copy, [f"tests/pallas_kernels/test_{operation}.py"], first)
    finally:
        _rewrite(path, original)


def try_all(copy: Path, mutants: list[Mutant]) -> int:
    caught = []
    for mutant in mutants:
        failure = try_planting(copy, mutant)
        if failure and failure.check in (CHECKS.values() if mutant in OFF_BY_ONE else ["race"]):
            caught.append(failure.test)
            verdict = f"{failure.check:8}{failure.test.removeprefix('tests/pallas_kernels/')}"
        else:
            verdict = f"FAILED FOR ANOTHER REASON: {failure.test}" if failure else "SURVIVED"
        print(f"{mutant.file:29}{mutant.name:43}{verdict}", flush=True)
    if caught and (failure := run_tests(copy, sorted(set(caught)))):
        sys.exit(f"error: {failure.test} fails with nothing planted")
    print(f"{len(caught)} of {len(mutants)} caught")
    return int(len(caught) < len(mutants))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""], help="parts of a fault's file or name")
    words = parser.parse_args().words
    mutants = [p for p in OFF_BY_ONE + missing_waits() if any(word in f"{p.file} {p.name}" for word in words)]
    if not mutants:
        sys.exit(f"error: no fault matches {' or '.join(words)}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        for name in (KERNELS.name, "tests"):
            shutil.copytree(KERNELS.parent / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(KERNELS.parent / "pyproject.toml", copy)
        os.environ |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": str(copy / "programs"),  # the references are compiled once
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        return try_all(copy, mutants)


if __name__ == "__main__":
    sys.exit(main())
