"""Most of the suite's time goes to tracing and compiling programs that run once. These settings make that cheap."""

import contextlib
import importlib.util
import os

import jax

_BACKEND_OPTIONS = (
    "xla_cpu_disable_new_fusion_emitters",  # they make an MLIR module of each fusion, which takes most of the time
    "xla_cpu_disable_loop_unrolling",
    "xla_cpu_disable_slp_vectorizer",
    "-fast-isel",
)
QUICK_FLAGS = (
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes "
    f"--xla_backend_extra_options={','.join(_BACKEND_OPTIONS)}"
)


def configure(name, value):
    """For this process and those that it starts."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def compile_quickly():
    """Only before JAX starts. A GPU's programs stay as a user gets them."""
    if not any(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {QUICK_FLAGS}"
        configure("jax_disable_most_optimizations", True)
        configure("jax_traceback_in_locations_limit", 0)


def as_for_a_user(environment):
    """That of a process which compiles with XLA's defaults."""
    flags = environment.get("XLA_FLAGS", "").replace(QUICK_FLAGS, "").strip()  # XLA takes a space for a path
    return environment | {"XLA_FLAGS": flags, "JAX_DISABLE_MOST_OPTIMIZATIONS": "False"}


@contextlib.contextmanager
def optimising():
    """Programs take about half as long again to compile, and run several times as fast."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def with_room_for_frames(function, *arguments):
    """CPython keeps frames in chunks of 16 KiB, and maps and unmaps one at every call that crosses into it, which
    tracing does all the time. A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest holds all the deeper ones.
    """
    return function(*arguments)


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=1 << 17)
