"""`python -m ds4jax` as a process: its streams, signals and program cache."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

OWN_LINES = ("loaded in ", "compile: ")
ENDLESS = ["--temp", "0", "--raw-prompt", "--prompt", "1"]


@pytest.fixture(scope="module")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def start(tiny_granite, cache_home):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    processes = []
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

    def start(*flags):
        words = [sys.executable, "-m", "ds4jax", "run", tiny_granite, "--dtype", "float32", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(words, cwd=Path(__file__).parents[2], env=environment, **pipes))
        return processes[-1]

    yield start
    signal.signal(signal.SIGINT, inherited)
    for process in processes:
        process.kill()
        process.wait()


def finish(process):
    """Returns the status and standard output, having checked that nothing stray went to standard error."""
    out, err = process.communicate(timeout=300)
    assert all(line.startswith(OWN_LINES) for line in err.decode().splitlines()), err.decode()
    return process.returncode, out


def test_a_second_run_from_the_program_cache_is_as_quiet_as_the_first(start, cache_home):
    status, answer = finish(start("-p", "Hello", "-n", "8", "--temp", "0"))
    assert status == 0 and answer.strip()
    assert any((cache_home / "ds4jax" / "programs").iterdir())
    assert finish(start("-p", "Hello", "-n", "8", "--temp", "0")) == (0, answer)


def test_ctrl_c(start):
    process = start(*ENDLESS)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == -signal.SIGINT


def test_a_closed_pipe(start):
    process = start(*ENDLESS)
    process.stdout.close()
    assert finish(process)[0] == 1
