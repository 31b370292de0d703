"""Per-thread access to two-dimensional refs, in global or shared memory.

An access covers `ref[row, column + offset :][:width]`: at most 16 bytes, aligned to its size. `row`, `column` and
`offset` broadcast against each other; `offset` is known while tracing, so it costs no instruction. Addresses have
64 bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.simt import lowering
from pallas_kernels.simt.arithmetic import join_pairs, pack_pair
from pallas_kernels.simt.launch import interpreting
from pallas_kernels.simt.registers import THREADS, Operand, Registers, full


class _Access:
    """The places that one call touches."""

    def __init__(self, ref: jax.Ref, row: Operand, column: Operand, offset: Any, width: int, *others: Any) -> None:
        self.shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in (row, column, offset)), *others)
        self.ref, self.width, self.offsets = ref, width, np.broadcast_to(offset, self.shape).ravel()
        self.inputs = [ref, full(self.shape, row).value, full(self.shape, column).value]
        self.words = width * ref.dtype.itemsize // 4
        self.vector = f".v{self.words}.b32" if self.words > 1 else ".b32" if self.words else ".b16"

    def addresses(self, memref: ir.Value, rows: list, columns: list) -> Iterator[tuple[ir.Value, int]]:
        """While lowering: each place as a register and a constant, in bytes."""
        size = self.ref.dtype.itemsize
        integer = ir.IntegerType.get_signless(32 if mgpu.utils.is_smem_ref(memref) else 64)
        base = llvm.ptrtoint(integer, mgpu.utils.memref_ptr(memref))
        known: dict[Any, ir.Value] = {}

        def scaled(index: ir.Value, stride: int) -> ir.Value:
            return arith.muli(index if integer.width == 32 else arith.extui(integer, index), mgpu.c(stride, integer))

        for row, column, offset in zip(rows, columns, self.offsets.tolist(), strict=True):
            if (row, column) not in known:
                start = arith.addi(base, scaled(row, self.ref.shape[1] * size))
                known[row, column] = arith.addi(start, scaled(column, size))
            yield known[row, column], offset * size

    def simulate(self, fn: Callable[..., Array], mask: Array | bool, *args: Array) -> Array:
        """In the interpreter: `fn(contents, index, *args)`, where a masked index lies past the end."""
        (height, length), (_, rows, columns) = self.ref.shape, self.inputs

        @jax.jit
        def locate(rows: Array, columns: Array, mask: Array) -> tuple[Array, Array]:
            columns = columns + self.offsets[:, None].astype(np.int32)
            inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns + self.width <= length)
            start = rows * length + columns
            faulty = (mask & ~(inside & (start % self.width == 0))).any()
            return jnp.where(mask, start, height * length)[..., None] + jnp.arange(self.width), faulty

        index, faulty = locate(rows, columns, mask)
        # A faulty access moves this read off the end, which the interpreter reports.
        contents = self.ref[pl.ds(faulty.astype(jnp.int32), height)]
        return jax.jit(fn)(contents.reshape(-1), index, *args)


def _space(memref: ir.Value) -> str:
    return "shared" if mgpu.utils.is_smem_ref(memref) else "global"


def load(ref: jax.Ref, row: Operand, column: Operand, offset: Any = 0, *, width: int = 1) -> Registers:
    """Returns `[..., width]` values, or `[..., width / 2]` pairs from a bfloat16 ref.

    In global memory the ref must be an input: the load goes through the read-only cache.
    """
    access = _Access(ref, row, column, offset, width)
    words, paired = access.words, ref.dtype == jnp.bfloat16
    dtype = jnp.int32 if paired else ref.dtype

    def twin(contents: Array, index: Array) -> Array:
        values = join_pairs(contents[index].reshape(-1, THREADS, words, 2)) if paired else contents[index]
        return values.swapaxes(1, 2).reshape(-1, THREADS)

    def build(memref: ir.Value, *place: list) -> list:
        opcode = "ld.shared" if mgpu.utils.is_smem_ref(memref) else "ld.global.nc.L2::128B"
        text = f"{opcode}{access.vector} {lowering.operand_list(0, words)}, [${words}"
        places = access.addresses(memref, *place)
        return [x for base, offset in places for x in lowering.ptx(f"{text}+{offset}];", [base], [dtype] * words)]

    count = access.offsets.size * words
    value = access.simulate(twin, True) if interpreting.value else lowering.emit(build, access.inputs, count, dtype)
    return Registers(value, (*access.shape, words))


def _write(opcode: str, update: str, access: _Access, values: Registers, mask: Operand) -> None:
    enabled = full(access.shape, mask).astype(jnp.int32).value
    values = values.broadcast_to((*access.shape, access.width))
    if interpreting.value:

        def twin(contents: Array, index: Array, values: Array) -> Array:
            values = values.reshape(-1, access.width, THREADS).swapaxes(1, 2).astype(contents.dtype)
            return getattr(contents.at[index], update)(values, mode="drop").reshape(access.ref.shape)

        access.ref[...] = access.simulate(twin, enabled != 0, values.value)
        return
    if access.ref.dtype == jnp.bfloat16:
        values = pack_pair(values[..., ::2], values[..., 1::2]) if access.words else values.astype(jnp.bfloat16)
        values = values if access.words else values.view(jnp.int16)
    count = values.shape[-1]

    def build(memref: ir.Value, rows: list, columns: list, enabled: list, values: list) -> None:
        data = lowering.operand_list(2, count) if count > 1 else "$2"
        for i, (base, offset) in enumerate(access.addresses(memref, rows, columns)):
            text = f"{{.reg .pred p; setp.ne.s32 p, $1, 0; @p {opcode.format(_space(memref))} [$0+{offset}], {data};}}"
            lowering.ptx(text, [base, enabled[i], *values[i * count : (i + 1) * count]])

    lowering.emit(build, [*access.inputs, enabled, values.value])


def store(
    ref: jax.Ref, row: Operand, column: Operand, values: Registers, offset: Any = 0, *, mask: Operand = 1
) -> None:
    """Writes `[..., width]` values where `mask` holds. Float32 values are rounded for a bfloat16 ref."""
    access = _Access(ref, row, column, offset, values.shape[-1], values.shape[:-1], getattr(mask, "shape", ()))
    _write("st.{}" + access.vector, "set", access, values, mask)


def increment(counts_smem: jax.Ref, row: Operand, column: Operand, *, mask: Operand) -> None:
    """Atomically adds one where `mask` holds."""
    _write("red.{}.add.u32", "add", _Access(counts_smem, row, column, 0, 1), full((1,), 1), mask)


def copy_async(
    source_gmem: jax.Ref,
    source: tuple[Operand, Operand, Any],
    target_smem: jax.Ref,
    target: tuple[Operand, Operand, Any],
) -> None:
    """Starts copies of 16 bytes, each from and to a `(row, column, offset)`. See `await_copies`."""
    width = 16 // source_gmem.dtype.itemsize
    reads = _Access(source_gmem, *source, width)
    writes = _Access(target_smem, *target, width, reads.shape)
    if interpreting.value:
        values = reads.simulate(lambda contents, index: contents[index].swapaxes(1, 2).reshape(-1, THREADS), True)
        _write("", "set", writes, Registers(values, (*reads.shape, width)), 1)
        return

    def build(*args: Any) -> None:
        for (to, to_offset), (at, offset) in zip(writes.addresses(*args[3:]), reads.addresses(*args[:3]), strict=True):
            lowering.ptx(f"cp.async.cg.shared.global [$0+{to_offset}], [$1+{offset}], 16;", [to, at])

    lowering.emit(build, [*reads.inputs, *writes.inputs])


def _order(text: str) -> None:
    if not interpreting.value:  # the interpreter moves a block's threads in step
        lowering.emit(lambda: lowering.ptx(text, []), [])


def barrier() -> None:
    """Waits for the block's threads, and makes what they wrote to shared memory visible."""
    _order("bar.sync 0;")


def await_copies() -> None:
    """Waits for the whole block's `copy_async` calls."""
    _order("cp.async.wait_all; bar.sync 0;")
