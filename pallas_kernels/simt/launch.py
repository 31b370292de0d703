"""Starting a kernel, on a GPU or in the interpreter."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

interpreting = jax.make_user_context(False)


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Runs kernels on the CPU. An access that is out of bounds or misaligned raises, and unwritten memory is NaN."""
    with interpreting(True), plgpu.force_gpu_interpret_mode():
        yield


def shared(rows: int, columns: int, dtype: DTypeLike) -> Any:
    """A block's scratch array in shared memory."""
    return plgpu.SMEM((rows, columns), dtype)


def kernel(name: str, *, blocks: int, out: Any, scratch: Sequence[Any] = ()) -> Callable[..., Callable[..., Any]]:
    """Makes a kernel of `body(block, *inputs, *outputs, *scratch)`."""
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, unsafe_no_auto_barriers=True
    )

    def decorate(body: Callable[..., None]) -> Callable[..., Any]:
        return plgpu.kernel(
            lambda *refs: body(jax.lax.axis_index("block"), *refs),
            out_type=out,
            scratch_types=scratch,
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=params,
            kernel_name=name,
        )

    return decorate
