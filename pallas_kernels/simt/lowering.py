"""The bridge to MLIR: arrays of shape `[registers, 128]`, in which each thread holds one column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

THREADS = 128
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "f32": "f"}


class Spread(NamedTuple):
    """The input `source[places]`, which its reader makes by itself. Every equation saved shortens a first start."""

    source: jax.Array | np.ndarray  # registers; or a constant for each, the same in every thread
    places: np.ndarray


def traced(inputs: Sequence[Any]) -> list[Any]:
    """All but the constants."""
    return [y for x in inputs if not isinstance(y := x.source if isinstance(x, Spread) else x, np.ndarray)]


def restored(inputs: Sequence[Any], given: Iterable[Any], constants: Callable[[np.ndarray], Any]) -> Iterator[Any]:
    """Each input, from what is `given` for those that are `traced`. Registers are NumPy arrays, of any type."""
    rest = iter(given)
    for x in inputs:
        if isinstance(x, Spread):
            yield (constants(x.source) if isinstance(x.source, np.ndarray) else next(rest))[x.places]
        else:
            yield next(rest)


def layout(count: int) -> Any:
    return plgpu.Layout.WG_STRIDED((count, THREADS), vec_size=1)


def mlir_type(dtype: DTypeLike) -> ir.Type:
    return mgpu.utils.dtype_to_ir_type(jnp.dtype(dtype))


def emit(build: Callable[..., Any], inputs: Sequence[Any], count: int = 0, dtype: DTypeLike = jnp.int32) -> Any:
    """Calls `build` while lowering, with each array as a list of one thread's scalars, and each ref as a memref.

    It returns the `count` scalars of the result.
    """
    types = [plgpu.RefType() if isinstance(x, jax.Ref) else layout(x.shape[0]) for x in traced(inputs)]
    result = plgpu.ShapeDtypeStruct((count, THREADS), jnp.dtype(dtype), layout=layout(count)) if count else None

    def scalars(x: Any) -> Any:
        return x if isinstance(x, ir.Value) else _objects([vector.extract(r, [], [0]) for r in x.registers])

    def constants(values: np.ndarray) -> np.ndarray:
        kind = mlir_type(values.dtype)
        return _objects([mgpu.c(value, kind) for value in values.tolist()])

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def lowered(_: Any, *args: Any) -> Any:
        operands = restored(inputs, map(scalars, args), constants)
        values = build(*(x if isinstance(x, ir.Value) else x.tolist() for x in operands))
        if not count:
            return None
        boxed = ir.VectorType.get((1,), mlir_type(dtype))
        return _fragments([vector.broadcast(boxed, value) for value in values], dtype)

    return lowered(*traced(inputs))


def pick(arrays: Sequence[jax.Array], index: np.ndarray) -> jax.Array:
    """`concatenate(arrays)[index]`, which only renames registers."""
    result = plgpu.ShapeDtypeStruct((index.size, THREADS), arrays[0].dtype, layout=layout(index.size))

    @plgpu.inline_mgpu(arg_types=[layout(x.shape[0]) for x in arrays], return_type=result)
    def lowered(_: Any, *args: Any) -> Any:
        return _fragments(np.concatenate([x.registers for x in args])[index], result.dtype)

    return lowered(*arrays)


def _objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _fragments(registers: Any, dtype: DTypeLike) -> mgpu.FragmentedArray:
    array = _objects(registers)
    return mgpu.FragmentedArray(
        _registers=array, _layout=layout(len(array)).to_mgpu(), _is_signed=mgpu.utils.is_signed(jnp.dtype(dtype))
    )


def ptx(
    text: str, inputs: Sequence[ir.Value], outputs: Sequence[DTypeLike] = (), *, pure: bool = False, tied: int = 0
) -> list[Any]:
    """Inline PTX. In `text`, `$0` onwards are the outputs, then the inputs. The first `tied` share registers."""
    types = [mlir_type(dtype) for dtype in outputs]
    constraints = ["=" + _CONSTRAINTS[str(t)] for t in types] + list(map(str, range(tied)))
    constraints += [_CONSTRAINTS[str(x.type)] for x in inputs[tied:]]
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    result = llvm.inline_asm(result_type, list(inputs), text, ",".join(constraints), has_side_effects=not pure)
    if len(types) > 1:
        return [llvm.extractvalue(t, result, [i]) for i, t in enumerate(types)]
    return [result] if types else []


def operand_list(first: int, count: int) -> str:
    return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"
