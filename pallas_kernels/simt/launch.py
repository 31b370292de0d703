"""Starting a kernel, on a GPU or in the interpreter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.simt import interpreter, lowering

interpreting = jax.make_user_context(False)
# A context that runs kernels on the CPU. An access out of bounds, misaligned or racing raises; unwritten memory is NaN.
interpret = functools.partial(interpreting, True)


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


def kernel(name: str, *, blocks: int, out: Any, scratch: Sequence[Any] = ()) -> Callable[..., Callable[..., Any]]:
    """Makes a kernel of `body(block, *inputs, *outputs, *scratch)`."""
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, unsafe_no_auto_barriers=True
    )

    def decorate(body: Callable[..., None]) -> Callable[..., Any]:
        on_gpu = plgpu.kernel(
            lambda *refs: body(jax.lax.axis_index("block"), *refs),
            out_type=out,
            scratch_types=scratch,
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=params,
            kernel_name=name,
        )
        interpreted = functools.partial(interpreter.launch, name, body, blocks, out, scratch)
        return lambda *operands: (interpreted if interpreting.value else on_gpu)(*operands)

    return decorate
