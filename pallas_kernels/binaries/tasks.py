"""An operation at one shape, which is the unit that is built and kept; and its trace."""

import dataclasses
import functools
import hashlib
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.extend import backend

from pallas_kernels.binaries import encoding
from pallas_kernels.binaries.overlap import overlapping
from pallas_kernels.simt import launch
from pallas_kernels.simt.launch import Kernel

TARGET = "ds4jax_launch"
# Read on import: the files may be replaced while the process runs.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


class Binary(NamedTuple):
    number: int
    name: str
    blocks: int
    shared_bytes: int  # given at the launch
    overlaps: bool  # it may start before the kernel ahead of it has ended
    buffers: list[int]  # for each parameter: its place among the operands and then the outputs
    cubin: bytes
    report: str  # the assembler's


class Call(NamedTuple):
    kernel: Kernel
    operands: Any  # their shapes
    in_place: list[int]  # among the leaves


def _shapes(tree: Any) -> Any:
    def shape(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((like := jax.typeof(x)).shape, like.dtype, weak_type=like.weak_type)

    return jax.tree.map(shape, tree)


@dataclasses.dataclass(frozen=True)
class Task:
    module: str
    name: str
    operands: tuple[Any, dict[str, Any]]  # their shapes
    options: dict[str, Any]
    architecture: str
    portable: bool
    overlaps: bool
    x64: bool
    cuda: str

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any, named: dict[str, Any], options: dict[str, Any]) -> "Task":
        cuda = backend.get_backend().platform_version
        overlaps = overlapping.value and launch.generation() >= launch.HOPPER
        settings = launch.architecture(), launch.portable.value, overlaps, jax.config.jax_enable_x64, cuda
        return cls(function.__module__, function.__name__, _shapes((args, named)), options, *settings)

    def calls(self) -> dict[int, Call]:
        """Traces it again from its shapes, as a builder does."""
        own, found = inspect.unwrap(getattr(importlib.import_module(self.module), self.name)), dict[int, Call]()

        def run(args: Any, named: dict[str, Any]) -> None:
            found.update(traced(self, functools.partial(own, *args, **named, **self.options))[1])

        jax.eval_shape(run, *self.operands)
        return found

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(encoding.encode((self, _SOURCE, jax.__version__, jaxlib.__version__))).hexdigest()


def traced[Result](task: Task, run: Callable[[], Result]) -> tuple[Result, dict[int, Call]]:
    """Each kernel that `run` calls becomes a custom call with a number. Its body is not traced."""
    calls, key = dict[int, Call](), task.key

    def launcher(kernel: Kernel, *operands: Any) -> Any:
        leaves, (out, tree) = jax.tree.leaves(operands), jax.tree.flatten(kernel.out)
        in_place = [i for i, x in enumerate(leaves) if isinstance(x, jax.Ref)]
        arrays = [x[...] if i in in_place else x for i, x in enumerate(leaves)]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        # A builder that traces anything else comes to other numbers, so its kernels are never launched for these.
        identity = key, len(calls), kernel.name, kernel.blocks, kernel.shared_bytes, shapes, out
        number = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]) >> 1
        calls[number] = Call(kernel, jax.tree.unflatten(jax.tree.structure(operands), shapes), in_place)
        aliases = {place: len(out) + i for i, place in enumerate(in_place)}
        call = jax.ffi.ffi_call(TARGET, [*out, *(shapes[i] for i in in_place)], input_output_aliases=aliases)
        with jax.named_scope(kernel.name):
            results = call(*arrays, kernel=np.int64(number))
        for place, result in aliases.items():
            leaves[place][...] = results[result]
        return jax.tree.unflatten(tree, results[: len(out)])

    earlier = launch.launcher.set(launcher)
    try:
        return run(), calls
    finally:
        launch.launcher.reset(earlier)
