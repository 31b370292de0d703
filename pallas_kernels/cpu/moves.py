"""Reading and copying a record on several threads. Decode waits for one at a time, which is too brief for Python's."""

import ctypes
import functools
import os
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64

from pallas_kernels import cpu
from pallas_kernels.quant import Format

LEAST_BYTES = 1 << 19  # anything smaller is as quick on one thread
MOVERS = min(8, os.cpu_count() or 1)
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


def pays(*arrays: np.ndarray) -> bool:
    return sum(array.nbytes for array in arrays) >= LEAST_BYTES and _library() is not None


def read_packed(matrices: Sequence[Stored], descriptor: int) -> int:
    """Returns the bytes that it packed: all, or none. The file may be open for direct reads."""
    table = [
        (offset_bytes, len(out), format.raw_bytes(columns), out.ctypes.data, out.strides[0], *_blocks(format))
        for format, columns, offset_bytes, out in matrices
    ]
    done = cpu.library().read_packed(descriptor, np.array(table, np.int64).ctypes, len(table))
    return done * sum(matrix.out.nbytes for matrix in matrices)


def copy(out: Int32[np.ndarray, " words"], words: Int32[np.ndarray, " words"]) -> None:
    if pays(out):
        cpu.library().copy(out.ctypes, words.ctypes, ctypes.c_int64(out.nbytes))
    else:
        np.copyto(out, words)


def await_difference(pairs: Int64[np.ndarray, "pairs 2"]) -> None:
    """Returns as soon as the words at any pair of addresses differ, and within a few milliseconds in any case."""
    if built := _library():
        built.await_difference(pairs.ctypes, len(pairs), YIELDS)
    else:
        time.sleep(NAP_SECONDS)
