"""A thread's private array, with NumPy's indexing and broadcasting. Every index is known while tracing."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.simt import lowering
from pallas_kernels.simt.interpreter import simulate
from pallas_kernels.simt.launch import interpreting, primitive
from pallas_kernels.simt.lowering import THREADS, Spread

WARPS = THREADS // 32

# Registers; or what is the same in every thread: a number, a NumPy array, a traced scalar.
type Operand = Any


def _binary(fn: Callable[..., Any], *, flipped: bool = False) -> Callable[["Registers", Operand], "Registers"]:
    return lambda self, other: apply(fn, other, self) if flipped else apply(fn, self, other)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Registers:
    """`>>` is a logical shift."""

    value: jax.Array  # [size, THREADS]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None  # so that `ndarray + registers` comes here
    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, flipped=True)
    __and__, __or__, __xor__ = _binary(operator.and_), _binary(operator.or_), _binary(operator.xor)
    __lshift__, __rshift__ = _binary(operator.lshift), _binary(lax.shift_right_logical)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    equals = _binary(operator.eq)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def _numbers(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    def __getitem__(self, index: Any) -> "Registers":
        return _pick([self], self._numbers[index])

    def transpose(self, *axes: int) -> "Registers":
        return _pick([self], self._numbers.transpose(axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Registers":
        return _pick([self], np.broadcast_to(self._numbers, shape))

    def reshape(self, *shape: int) -> "Registers":
        return Registers(self.value, self._numbers.reshape(shape).shape)

    def astype(self, dtype: DTypeLike) -> "Registers":
        return Registers(self.value.astype(dtype), self.shape)

    def view(self, dtype: DTypeLike) -> "Registers":
        return Registers(lax.bitcast_convert_type(self.value, dtype), self.shape)

    def reduce(self, fn: Callable[..., Any], axis: int) -> "Registers":
        """Folds an axis in halves, so that the steps overlap."""
        rest = _pick([self], np.moveaxis(self._numbers, axis, 0))
        odd = []
        while (size := rest.shape[0]) > 1:
            odd += [rest[-1]] if size % 2 else []
            rest = apply(fn, rest[: size // 2], rest[size // 2 : size // 2 * 2])
        return functools.reduce(functools.partial(apply, fn), odd, rest[0])

    def sum(self, axis: int) -> "Registers":
        return self.reduce(operator.add, axis)


def _pick(sources: Sequence[Registers], numbers: np.ndarray) -> Registers:
    index, arrays = np.ravel(numbers), [source.value for source in sources]
    if len(arrays) == 1 and np.array_equal(index, np.arange(len(arrays[0]))):
        value = arrays[0]
    elif interpreting.value:
        value = simulate(lambda *arrays: np.concatenate(arrays)[index], arrays, index.size, arrays[0].dtype)
    else:
        value = lowering.pick(arrays, index)
    return Registers(value, np.shape(numbers))


def stack(parts: Sequence[Registers], axis: int = 0) -> Registers:
    numbers = np.arange(math.prod(parts[0].shape)).reshape(parts[0].shape)
    return _pick(parts, np.stack([numbers + i * numbers.size for i in range(len(parts))], axis))


def _constants(x: Operand) -> np.ndarray:
    """Through int64, so that a mask such as 0x80008000 wraps."""
    return (values := np.asarray(x)).astype(np.float32 if values.dtype.kind == "f" else np.int32)


def spread(shape: tuple[int, ...], x: Operand) -> Spread:
    """`full(shape, x).value`, for a primitive's input."""
    if isinstance(x, jax.Array):
        value = jnp.full((1, THREADS), x, x.dtype)
        x = Registers(value if interpreting.value else plgpu.layout_cast(value, lowering.layout(1)), ())
    source = x.value if isinstance(x, Registers) else _constants(x).ravel()
    return Spread(source, np.broadcast_to(np.arange(len(source)).reshape(getattr(x, "shape", ())), shape).ravel())


def full(shape: tuple[int, ...], x: Operand) -> Registers:
    """Any operand as registers of this shape."""
    source, index = own = spread(shape, x)
    if isinstance(source, np.ndarray):
        return Registers(primitive(lambda x: x, lambda x: x, [own], index.size, source.dtype), shape)
    return _pick([Registers(source, (len(source),))], index.reshape(shape))


def _joint_shape(operands: Sequence[Operand]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))


def broadcast(*operands: Operand) -> tuple[list[Spread], tuple[int, ...]]:
    """As a primitive's inputs, and their shape."""
    shape = _joint_shape(operands)
    return [spread(shape, x) for x in operands], shape


def apply(fn: Callable[..., jax.Array], *operands: Operand) -> Registers:
    """An elementwise function that Pallas can lower, such as `jnp.exp`."""
    shape = _joint_shape(operands)
    numbers = [isinstance(x, int | float | np.number) for x in operands]
    if fn is lax.select or all(numbers):  # which would not broadcast
        numbers = [False] * len(operands)
    pairs = zip(operands, numbers, strict=True)
    return Registers(fn(*(_constants(x) if number else full(shape, x).value for x, number in pairs)), shape)


where = functools.partial(apply, lax.select)
minimum = functools.partial(apply, lax.min)
maximum = functools.partial(apply, lax.max)


class Thread(NamedTuple):
    """Where a thread is. Tensor cores see a warp as eight quads of four members."""

    id: Registers
    warp: Registers
    quad: Registers
    member: Registers


def thread() -> Thread:
    def build() -> list:
        return lowering.ptx("mov.u32 $0, %tid.x;", [], [jnp.int32], pure=True)

    index = Registers(primitive(lambda: np.arange(THREADS, dtype=np.int32)[None], build, [], 1, jnp.int32), ())
    return Thread(index, index >> 5, (index >> 2) & 7, index & 3)
