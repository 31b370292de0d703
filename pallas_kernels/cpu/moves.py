"""Reading and copying a record or a table's rows, on several threads. Each has too little to do for one of Python's."""

import ctypes
import functools
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64

from pallas_kernels import cpu, host
from pallas_kernels.quant import Format

LEAST_BYTES = 1 << 19  # anything smaller is as quick on one thread
MOVERS = min(12, max(2, host.threads() * 3 // 4))
MAX_FIELDS = 5
YIELDS, NAP_SECONDS = 4096, 5e-5


class Stored(NamedTuple):
    """Rows in a file, and where to pack them."""

    format: Format
    columns: int
    offset_bytes: int
    out: Int32[np.ndarray, "rows words"]


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        (built := cpu.library()).use_movers(ctypes.c_int64(MOVERS))
    except OSError:
        warnings.warn("experts will be read more slowly: the C library cannot be built (see `doctor`)", stacklevel=1)
        return None
    return built


@functools.cache
def _blocks(format: Format) -> tuple[int, ...]:
    return format.block_bytes, *sum(format.fields, ()), *(0, 0) * (MAX_FIELDS - len(format.fields))


def pays(size_bytes: int) -> bool:
    return size_bytes >= LEAST_BYTES and _library() is not None


def _described(matrices: Sequence[Stored]) -> Int64[np.ndarray, "matrices fields"]:
    return np.array([
        (offset_bytes, len(out), format.raw_bytes(columns), out.ctypes.data, out.strides[0], *_blocks(format))
        for format, columns, offset_bytes, out in matrices
    ], np.int64)  # fmt: skip


def read_packed(matrices: Sequence[Stored], descriptor: int) -> int:
    """Returns the bytes that it packed: all, or none. The file may be open for direct reads."""
    done = cpu.library().read_packed(descriptor, _described(matrices).ctypes, len(matrices))
    return done * sum(matrix.out.nbytes for matrix in matrices)


def read_scattered(table: Stored, rows: Int64[np.ndarray, " rows"], descriptor: int) -> int:
    """Likewise, for these rows of it."""
    done = cpu.library().read_scattered(descriptor, _described([table]).ctypes, np.ascontiguousarray(rows, "i8").ctypes)
    return done * table.out.nbytes


def copy(out: Int32[np.ndarray, " words"], words: Int32[np.ndarray, " words"]) -> None:
    if pays(out.nbytes):
        cpu.library().copy(out.ctypes, words.ctypes, ctypes.c_int64(out.nbytes))
    else:
        np.copyto(out, words)


def await_difference(pairs: Int64[np.ndarray, "pairs 2"]) -> None:
    """Returns as soon as the words at any pair of addresses differ, and within a few milliseconds in any case."""
    if built := _library():
        built.await_difference(pairs.ctypes, len(pairs), YIELDS)
    else:
        time.sleep(NAP_SECONDS)
