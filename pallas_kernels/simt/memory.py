"""Per-thread access to two-dimensional refs, in global or shared memory.

An access covers `ref[row, column + offset :][:width]`: at most 16 bytes, aligned to its size. `row`, `column` and
`offset` broadcast against each other; `offset` is known while tracing, so it costs no instruction. Addresses have
64 bits.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.simt import lowering
from pallas_kernels.simt.arithmetic import pack_pair
from pallas_kernels.simt.interpreter import simulate, synchronise, undefined
from pallas_kernels.simt.launch import HOPPER, generation, interpreting, primitive
from pallas_kernels.simt.races import Manner, Memory
from pallas_kernels.simt.registers import THREADS, WARPS, Operand, Registers, full, spread

_THREADS = np.arange(THREADS, dtype=np.int32)[:, None]  # who touches each of `[places, THREADS, width]`


class _Access:
    """The places that one call touches."""

    def __init__(self, ref: jax.Ref, row: Operand, column: Operand, offset: Any, width: int, *others: Any) -> None:
        self.shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in (row, column, offset)), *others)
        self.ref, self.width, self.offsets = ref, width, np.broadcast_to(offset, self.shape).ravel()
        self.inputs = [ref, spread(self.shape, row), spread(self.shape, column)]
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
                start = arith.addi(base, scaled(row, self.ref.shape[-1] * size))
                known[row, column] = arith.addi(start, scaled(column, size))
            yield known[row, column], offset * size

    def index(self, rows: np.ndarray, columns: np.ndarray, mask: Any = True) -> np.ndarray:
        """In the interpreter: `[places, THREADS, width]` indices into the flat array."""
        (height, length), columns = self.ref.shape, columns + self.offsets[:, None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns + self.width <= length)
        start = rows.astype(np.int64) * length + columns
        if (faulty := mask & ~(inside & (start % self.width == 0))).any():
            place = f"{self.width} at [{rows[faulty][0]}, {columns[faulty][0]}] of {self.ref.shape}"
            raise IndexError(f"Out-of-bounds or misaligned access to {place}")
        return start[..., None] + np.arange(self.width)

    def read(self, memory: Memory, rows: np.ndarray, columns: np.ndarray, used: Any = None) -> np.ndarray:
        """In the interpreter: the words at each place."""
        index = self.index(rows, columns)
        values = memory.values.take(index)
        if used is None:
            memory.note_read(index, _THREADS)
        else:
            memory.note_read(index[used], _THREADS[used.nonzero()[1]])
            values = np.where(used[..., None], values, undefined(values))
        return (values.view(np.int32) if values.dtype == jnp.bfloat16 else values).swapaxes(1, 2).reshape(-1, THREADS)


def _space(memref: ir.Value) -> str:
    return "shared" if mgpu.utils.is_smem_ref(memref) else "global"


def load(
    ref: jax.Ref,
    row: Operand,
    column: Operand,
    offset: Any = 0,
    *,
    width: int = 1,
    used: Callable[[], Operand] | None = None,
    pinned: bool = False,
) -> Registers:
    """Returns `[..., width]` values, or `[..., width / 2]` pairs from a bfloat16 ref.

    A load from global memory goes through the read-only cache, so the launch must not have written those values.
    A place where `used()` is false may race, because its value is thrown away. The interpreter holds the kernel to
    that, by making the value undefined. On a GPU `used` is not called, and every place is loaded.

    The assembler moves global loads across barriers as it likes, often to just before their use. A `pinned` one stays.
    """
    access = _Access(ref, row, column, offset, width)
    words, dtype = access.words, jnp.int32 if ref.dtype == jnp.bfloat16 else ref.dtype

    def build(memref: ir.Value, *place: list) -> list:
        opcode = "ld.shared" if mgpu.utils.is_smem_ref(memref) else f"ld.global{'' if pinned else '.nc'}.L2::128B"
        text = f"{opcode}{access.vector} {lowering.operand_list(0, words)}, [${words}"
        places = access.addresses(memref, *place)
        return [x for base, offset in places for x in lowering.ptx(f"{text}+{offset}];", [base], [dtype] * words)]

    masks = [full(access.shape, used()).astype(bool).value] if used and interpreting.value else []
    value = primitive(access.read, build, access.inputs + masks, access.offsets.size * words, dtype)
    return Registers(value, (*access.shape, words))


def load_tiles(ref_smem: jax.Ref, row: Operand, column: Operand, offset: Any, *, transposed: bool = False) -> Registers:
    """Four 8 × 8 tiles of bfloat16 for each warp, as `[..., 4]` pairs. Its thread `8t + q` names row q of tile t, which
    quad q gets; or, if `transposed`, it gets column q.
    """
    access = _Access(ref_smem, row, column, offset, 8)

    def twin(*operands: Any) -> np.ndarray:
        tiles = np.ascontiguousarray(access.read(*operands).reshape(-1, 4, WARPS, 4, 8).transpose(0, 3, 2, 4, 1))
        if transposed:
            tiles = np.ascontiguousarray(tiles.view(np.int16).swapaxes(-1, -2)).view(np.int32)
        return tiles.reshape(-1, THREADS)

    def build(memref: ir.Value, *place: list) -> list:
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0,$1,$2,$3}}, [$4"
        places = access.addresses(memref, *place)
        return [x for base, offset in places for x in lowering.ptx(f"{text}+{offset}];", [base], [jnp.int32] * 4)]

    return Registers(primitive(twin, build, access.inputs, 4 * access.offsets.size, jnp.int32), (*access.shape, 4))


def word_at(table_smem: jax.Ref, place_bytes: Registers) -> Registers:
    """`load` from the first row, less the multiplication that makes an index an address."""
    if interpreting.value:
        return load(table_smem, 0, place_bytes >> 2)[..., 0]

    def build(memref: ir.Value, places: list) -> list:
        base = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref))
        return [lowering.ptx("ld.shared.b32 $0, [$1];", [arith.addi(base, x)], [jnp.int32])[0] for x in places]

    return Registers(lowering.emit(build, [table_smem, place_bytes.value], len(place_bytes.value)), place_bytes.shape)


def _write(opcode: str, manner: Manner, access: _Access, values: Registers, mask: Operand) -> None:
    enabled = spread(access.shape, mask.astype(jnp.int32) if isinstance(mask, Registers | jax.Array) else mask)
    values = values.broadcast_to((*access.shape, access.width))
    if interpreting.value:

        def twin(memory: Memory, rows: np.ndarray, columns: np.ndarray, mask: Any, values: Any) -> None:
            values, mask = values.reshape(-1, access.width, THREADS).swapaxes(1, 2).astype(access.ref.dtype), mask != 0
            memory.write(access.index(rows, columns, mask)[mask], _THREADS[mask.nonzero()[1]], values[mask], manner)

        simulate(twin, [*access.inputs, enabled, values.value])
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
    _write("st.{}" + access.vector, "store", access, values, mask)


def increment(counts_smem: jax.Ref, row: Operand, column: Operand, *, mask: Operand) -> None:
    """Atomically adds one where `mask` holds."""
    _write("red.{}.add.u32", "atomic", _Access(counts_smem, row, column, 0, 1), full((1,), 1), mask)


def copy_async(
    source_gmem: jax.Ref,
    source: tuple[Operand, Operand, Any],
    target_smem: jax.Ref,
    target: tuple[Operand, Operand, Any],
    *,
    gathers: bool = False,
) -> None:
    """Starts copies of 16 bytes, each from and to a `(row, column, offset)`. See `await_copies`.

    If it `gathers`, a source's row may be −1, which is left out; and no register is spent on keeping its address.
    """
    row_bytes = source_gmem.shape[1] * (size := source_gmem.dtype.itemsize)
    reads = _Access(source_gmem, *source, 16 // size)
    writes = _Access(target_smem, *target, 16 // size, reads.shape)

    def twin(*args: Any) -> None:
        wanted = (args[1] != -1) | (not gathers)
        index, threads = reads.index(args[1], args[2], wanted)[wanted], _THREADS[wanted.nonzero()[1]]
        args[0].note_read(index, threads)
        args[3].write(writes.index(args[4], args[5], wanted)[wanted], threads, args[0].values.take(index), "copy")

    def build(memref: ir.Value, rows: list, columns: list, *target: Any) -> None:
        sources = reads.addresses(memref, [mgpu.c(0, rows[0].type)] * len(rows) if gathers else rows, columns)
        for row, (to, to_offset), (at, offset) in zip(rows, writes.addresses(*target), sources, strict=True):
            copy = f"cp.async.cg.shared.global [$0+{to_offset}], [{'a' if gathers else '$1'}+{offset}], 16;"
            find = f".reg .pred p; .reg .b64 a; setp.ne.s32 p, $2, -1; mad.wide.s32 a, $2, {row_bytes}, $1;"
            lowering.ptx(f"{{{find} @p {copy}}}" if gathers else copy, [to, at, row][: 2 + gathers])

    primitive(twin, build, [*reads.inputs, *writes.inputs], 0, jnp.int32)


def prefetch(ref: jax.Ref, row: jax.Array | int, column: jax.Array | int, size: jax.Array | int) -> None:
    """From Hopper on, a block asks the L2 cache for so many values, if above zero. They may go on into later rows.

    They start and end on multiples of 16 bytes. The cache is coherent, so no result can depend on this.
    """
    access = _Access(ref, row, column, 0, 1)

    def twin(memory: Memory, rows: np.ndarray, columns: np.ndarray, sizes: np.ndarray) -> None:
        first, count = int(rows[0, 0]) * ref.shape[-1] + int(columns[0, 0]), int(sizes[0, 0])
        if count > 0 and (first < 0 or first + count > ref.size or (first | count) * ref.dtype.itemsize % 16):
            raise IndexError(f"Out-of-bounds or misaligned prefetch of {count} at {first} of {ref.shape}")

    def build(memref: ir.Value, rows: list, columns: list, sizes: list) -> None:
        ((address, _),) = access.addresses(memref, rows, columns)
        text = "{.reg .pred p; .reg .s32 t; mov.u32 t, %tid.x; setp.lt.s32 p, t, 1; setp.lt.and.s32 p, 0, $1, p;"
        text += f" mul.lo.s32 t, $1, {ref.dtype.itemsize}; @p cp.async.bulk.prefetch.L2.global [$0], t;}}"
        lowering.ptx(text, [address, *sizes])

    if generation() >= HOPPER:
        primitive(twin, build, [*access.inputs, spread((), size)], 0, jnp.int32)


def _order(first: str, *, copies_land: bool, for_mma: bool = False) -> None:
    """On Hopper, what `mma_shared` will read needs a fence too."""
    text = first + "fence.proxy.async.shared::cta; " * (for_mma and generation() == HOPPER) + "bar.sync 0;"
    primitive(functools.partial(synchronise, copies_land=copies_land), lambda: lowering.ptx(text, []), [], 0, jnp.int32)


def barrier(*, for_mma: bool = False) -> None:
    """Waits for the block's threads, and makes what they wrote to shared memory visible."""
    _order("", copies_land=False, for_mma=for_mma)


def await_copies(*, for_mma: bool = False) -> None:
    """Waits for the whole block's `copy_async` calls."""
    _order("cp.async.wait_all; ", copies_land=True, for_mma=for_mma)


def order_loads() -> None:
    """The `pinned` loads before this start before those after it. It waits for none, and is no barrier to rely on."""
    if not interpreting.value:
        _order("", copies_land=False)
