"""Starting a kernel, on a GPU or in the interpreter."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend
from jax.typing import DTypeLike

from pallas_kernels.simt import interpreter, lowering

AMPERE, HOPPER = 8, 9
# The blocks of a kernel that starts early are spread less evenly, which costs a large one more than it gains.
FEW_BLOCKS = 132
SHARED_ALIGNMENT = 1024  # of each scratch array

# With this, any card runs the kernels of Ampere and Ada.
portable = jax.make_user_context(os.environ.get("DS4JAX_PORTABLE") == "1")
interpreting = jax.make_user_context(False)
# A context that runs kernels on the CPU. An access out of bounds, misaligned or racing raises; unwritten memory is NaN.
interpret = functools.partial(interpreting, True)


def architecture() -> str:
    """The default device's. Mosaic takes one that is no GPU for Hopper."""
    return getattr(backend.get_default_device(), "compute_capability", "9.0")


def generation() -> int:
    """Whose instructions a kernel may use."""
    return AMPERE if portable.value else int(float(architecture()))


def primitive(
    twin: Callable[..., Any], build: Callable[..., Any], inputs: Sequence[Any], count: int, dtype: DTypeLike
) -> Any:
    """`count` registers: from `twin` in the interpreter, and otherwise from the instructions that `build` emits."""
    if interpreting.value:
        return interpreter.simulate(twin, inputs, count, dtype)
    return lowering.emit(build, inputs, count, dtype)


def shared(rows: int, columns: int, dtype: DTypeLike) -> Any:
    """A block's scratch array in shared memory."""
    return plgpu.SMEM((rows, columns), dtype)


class Kernel(NamedTuple):
    """`body(block, *inputs, *outputs, *scratch)`, in each of the blocks."""

    name: str
    blocks: int
    out: Any
    scratch: Sequence[Any]
    body: Callable[..., None]
    early: Callable[..., None] | None  # like `body`, but it only prefetches: see binaries/overlap.py

    @property
    def shared_bytes(self) -> int:
        sizes = (math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in self.scratch)
        return sum(size + -size % SHARED_ALIGNMENT for size in sizes)

    def __call__(self, *operands: Any) -> Any:
        def run(*given: Any) -> None:
            if self.early:
                self.early(*given)
            self.body(*given)

        if interpreting.value:
            return interpreter.launch(self.name, run, self.blocks, self.out, self.scratch, *operands)
        return launcher.get()(self, *operands)

    def in_pallas(self, *operands: Any) -> Any:
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, unsafe_no_auto_barriers=True
        )
        return plgpu.kernel(
            lambda *refs: self.body(lax.axis_index("block"), *refs),
            out_type=self.out,
            scratch_types=self.scratch,
            grid=(self.blocks,),
            grid_names=("block",),
            compiler_params=params,
            kernel_name=self.name,
        )(*operands)


launcher = ContextVar[Callable[..., Any]]("launcher", default=Kernel.in_pallas)  # (kernel, *operands)


def kernel(name: str, *, blocks: int, out: Any, scratch: Sequence[Any] = ()) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a `Kernel` of its body. With few blocks, it may start while another runs."""
    early = (lambda *_: None) if blocks <= FEW_BLOCKS else None
    return lambda body: Kernel(name, blocks, out, scratch, body, early)
