"""What lies outside a kernel's arrays: the host's memory, and the clock."""

import ctypes
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from pallas_kernels.simt import lowering
from pallas_kernels.simt.launch import interpreting, primitive
from pallas_kernels.simt.registers import THREADS, Operand, Registers, broadcast, full

POLL_SECONDS = 2e-4


# Where a device sees pinned memory at another address than the host does, as under WSL2: the host's, then its own.
moved: dict[range, range] = {}


def _translated(address: int, pairs: Iterable[tuple[range, range]]) -> int:
    return next((target.start + address - source.start for source, target in pairs if address in source), address)


def address_of(memory: np.ndarray) -> Int32[np.ndarray, "2"]:
    """As a kernel sees it: the low word, then the high one."""
    return np.array([_translated(memory.ctypes.data, moved.copy().items())], np.uint64).view(np.int32)


def words_at(address: Int32[np.ndarray, "2"], first: int, count: int) -> Int32[np.ndarray, " count"]:
    """The reverse of `address_of`."""
    start = _translated(np.array(address).view(np.uint64).item(), (pair[::-1] for pair in moved.copy().items()))
    return np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(start + 4 * first))


def call_host(function: Callable[..., Any], shapes: Any, *operands: Any) -> Any:
    """`jax.pure_callback`, on NumPy's arrays. An operation on JAX's could queue behind programs that wait for it."""
    return jax.pure_callback(lambda *arrays: function(*jax.tree.map(np.asarray, arrays)), shapes, *operands)


def load_remote(
    address: tuple[Operand, Operand], row_words: int, row: Operand, column: Operand, *, volatile: bool = False
) -> Registers:
    """`[..., 4]` words of a matrix in the host's pinned memory. `column` is a multiple of four.

    Words that the host may have changed since the program began are `volatile`.
    """
    opcode = "ld.volatile.global" if volatile else "ld.global.nc.L1::no_allocate.L2::128B"
    inputs, shape = broadcast(*address, row, column)
    count = 4 * math.prod(shape)

    def twin(low: np.ndarray, high: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        line = words_at(np.array([low[0, 0], high[0, 0]]), int(rows[0, 0]) * row_words, row_words)
        return line[columns[:, None] + np.arange(4)[:, None]].reshape(count, THREADS)

    def build(*operands: list) -> list:
        text = f"{{.reg .b64 a; mov.b64 a, {{$4, $5}}; mad.wide.u32 a, $6, {4 * row_words}, a; "
        text += f"mad.wide.u32 a, $7, 4, a; {opcode}.v4.b32 {{$0,$1,$2,$3}}, [a];}}"
        return [x for inputs in zip(*operands, strict=True) for x in lowering.ptx(text, inputs, [jnp.int32] * 4)]

    return Registers(primitive(twin, build, inputs, count, jnp.int32), (*shape, 4))


def store_remote(
    address: tuple[Array, Array],
    row_words: int,
    row: Operand,
    column: Operand,
    words: Registers,
    *,
    mask: Registers,
    release: bool = False,
) -> None:
    """The reverse of `load_remote`, where `mask` holds. Only a later launch may read those words.

    The host may poll for a `release`, and then sees all that the block stored before. Every thread must take part.
    """
    opcode = "bar.sync 0; @p fence.acq_rel.sys; @p st.volatile.global" if release else "@p st.global"
    inputs, _ = broadcast(*address, row, column, mask.astype(jnp.int32), *(words[..., i] for i in range(4)))

    def twin(low: np.ndarray, high: np.ndarray, rows: np.ndarray, columns: np.ndarray, *rest: np.ndarray) -> None:
        line, own = words_at(np.array([low[0, 0], high[0, 0]]), int(rows[0, 0]) * row_words, row_words), rest[0] != 0
        if (columns[own] % 4).any() or row_words % 4:
            raise IndexError(f"Misaligned store to a row of {row_words} words in the host's memory")
        line[columns[own][:, None] + np.arange(4)] = np.stack(rest[1:], axis=-1)[own]

    def build(*operands: list) -> None:
        text = f"{{.reg .b64 a; .reg .pred p; mov.b64 a, {{$0, $1}}; mad.wide.u32 a, $2, {4 * row_words}, a; "
        text += "mad.wide.u32 a, $3, 4, a; setp.ne.s32 p, $4, 0; " + opcode + ".v4.b32 [a], {$5,$6,$7,$8};}"
        for inputs in zip(*operands, strict=True):
            lowering.ptx(text, inputs)

    primitive(twin, build, inputs, 0, jnp.int32)


def lead(count: SupportsInt, other: SupportsInt) -> int:
    """How far a count of 32 bits is ahead of another, if either may have wrapped."""
    return (int(count) - int(other) + 2**31) % 2**32 - 2**31


def poll(words: Int32[np.ndarray, " words"], least: int, seconds: float) -> np.int32:
    """Returns the first word when it has counted up to `least`, or when the time is up."""
    deadline = time.monotonic() + seconds
    while lead(word := words[0], least) < 0 and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return word


def await_remote(address: tuple[Array, Array], least: Array, seconds: float) -> Registers:
    """`poll`, of the host's word at this address. Later loads see what the host wrote before it."""

    def twin(low: np.ndarray, high: np.ndarray, least: np.ndarray) -> np.ndarray:
        return np.full((1, THREADS), poll(words_at(np.array([low[0, 0], high[0, 0]]), 0, 1), least[0, 0], seconds))

    def build(*operands: list) -> list:
        text = "{.reg .b64 a, now, end; .reg .b32 word, lead; .reg .pred p; "
        text += "mov.b64 a, {$1, $2}; mov.u64 end, %globaltimer; "
        text += f"add.u64 end, end, {int(seconds * 1e9)}; again: ld.acquire.sys.global.b32 word, [a]; "
        text += "mov.u64 now, %globaltimer; sub.s32 lead, word, $3; setp.lt.s32 p, lead, 0; "
        text += "setp.lt.and.u64 p, now, end, p; @p bra again; "
        return lowering.ptx(text + "mov.b32 $0, word;}", [scalars[0] for scalars in operands], [jnp.int32])

    return Registers(primitive(twin, build, broadcast(*address, least)[0], 1, jnp.int32), ())


def microseconds() -> Registers:
    """A clock that wraps. It stands still in the interpreter."""
    if interpreting.value:
        return full((), 0)
    text = "{.reg .b64 t; mov.u64 t, %globaltimer; div.u64 t, t, 1000; cvt.u32.u64 $0, t;}"
    return Registers(lowering.emit(lambda: lowering.ptx(text, [], [jnp.int32]), [], 1), ())
