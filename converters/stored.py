"""A tensor where it lies in a GGUF or safetensors file, and reading it as packed rows."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, Int64, UInt8

from converters.direct import ALIGNMENT_BYTES, allocate_pages
from converters.errors import Ds4jaxError
from converters.files import File
from pallas_kernels.cpu import moves
from pallas_kernels.quant import FORMATS, TABLE_FORMATS, Format

BAND_BYTES = 8 << 20  # rows are repacked this much at a time: a whole matrix of any published expert

_thread = threading.local()


def _scratch(size_bytes: int) -> UInt8[np.ndarray, " bytes"]:
    """This thread's buffer, which starts on a page. A new one for each read would cost a page fault every 4 KiB."""
    if len(getattr(_thread, "scratch", ())) < size_bytes:
        _thread.scratch = allocate_pages(size_bytes)
    return _thread.scratch[:size_bytes]


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str  # as the file spells it
    file: File
    offset_bytes: int
    type: str  # may be one that is not supported
    shape: tuple[int, ...]  # NumPy's order
    expert_stride_rows: int | None = None  # where another matrix lies between one expert's rows and the next's
    rotary_width: int | None = None  # where each head of this width has its rotary pairs in halves, not adjacent
    half: int | None = None  # where it is the first (0) or the second (1) half of each stored row

    @functools.cached_property
    def format(self) -> Format:
        if self.type not in TABLE_FORMATS:
            raise Ds4jaxError(
                f"{self.file.path}: tensor {self.name!r} has the unsupported type {self.type}; "
                f"use a file with only {', '.join(FORMATS)}"
            )
        return TABLE_FORMATS[self.type]

    @functools.cached_property
    def row_bytes(self) -> int:
        return self.format.raw_bytes(self.shape[-1])

    @property
    def size_bytes(self) -> int:
        """A tensor that cannot be read counts as empty."""
        return math.prod(self.shape[:-1]) * self.row_bytes if self.type in TABLE_FORMATS and self.shape else 0

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.size_bytes

    def check_extent(self) -> None:
        """Checks that the tensor is whole blocks, all within its file."""
        if self.type not in TABLE_FORMATS or not self.shape:
            return
        if self.shape[-1] % self.format.block_values:
            raise Ds4jaxError(
                f"{self.file.path}: tensor {self.name!r} has rows of {self.shape[-1]}, not whole {self.type} blocks"
            )
        self.file.require(self.end_bytes, f"tensor {self.name!r}")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise Ds4jaxError(
                f"{self.file.path}: tensor {self.name!r} has shape {list(self.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )

    def reshaped(self, *shape: int) -> "StoredTensor":
        return dataclasses.replace(self, shape=shape)

    def cut(self, first: tuple[int, ...], second: tuple[int, ...]) -> tuple["StoredTensor", "StoredTensor"]:
        """The tensors of these shapes that it holds one above the other; if they have experts, for each expert."""
        self.check_shape((*first[:-2], rows := first[-2] + second[-2], first[-1]))
        top = dataclasses.replace(self, shape=first, expert_stride_rows=rows)
        return top, dataclasses.replace(top, shape=second, offset_bytes=self.offset_bytes + first[-2] * self.row_bytes)

    def halves(self, shape: tuple[int, int]) -> tuple["StoredTensor", "StoredTensor"]:
        """The two matrices of this shape that it holds side by side."""
        self.check_shape((shape[0], 2 * shape[1]))
        left = dataclasses.replace(self, shape=shape, half=0)
        left.check_extent()
        return left, dataclasses.replace(left, half=1)

    def read_rows(self, first: int, out: Int32[np.ndarray, "rows words"]) -> None:
        """Fills `out` with packed rows from row `first` on, counted through all leading axes."""
        if self.rotary_width is None:
            rows = moves.Stored(self.format, self.shape[-1], self.offset_bytes + first * self.row_bytes, out)
            read = functools.partial(moves.read_packed, [rows])
            if self.half is not None or not (moves.pays(out.nbytes) and self.file.read_by(read)):
                self._read_in_file_order(first, out)
            return
        whole = np.empty((self.shape[0], out.shape[1]), np.int32)
        self._read_in_file_order(0, whole)
        order = np.arange(len(whole)).reshape(-1, 2, self.rotary_width // 2).swapaxes(1, 2).reshape(-1)
        out[...] = whole[order[first : first + len(out)]]

    def read_scattered(self, rows: Int64[np.ndarray, " rows"]) -> Int32[np.ndarray, "rows words"]:
        """Returns these rows, packed."""
        out = np.empty((len(rows), self.format.row_words(self.shape[-1])), np.int32)
        table = moves.Stored(self.format, self.shape[-1], self.offset_bytes, out)
        read = functools.partial(moves.read_scattered, table, rows)
        if len(rows) and not (moves.pays(self.size_bytes) and self.file.read_by(read)):
            raw = np.empty((len(rows), self.row_bytes), np.uint8)
            for own, row in zip(raw, rows.tolist(), strict=True):
                self.file.read_into(own, self.offset_bytes + row * self.row_bytes)
            self.format.pack(raw, out)
        return out

    def read_expert(self, expert: int, out: Int32[np.ndarray, "rows words"], direct: bool) -> None:
        self._read_in_file_order(self._first_row(expert), out, direct)

    def rows_of(self, expert: int, out: Int32[np.ndarray, "rows words"]) -> moves.Stored:
        offset_bytes = self.offset_bytes + self._first_row(expert) * self.row_bytes
        return moves.Stored(self.format, self.shape[-1], offset_bytes, out)

    def _first_row(self, expert: int) -> int:
        return expert * (self.expert_stride_rows or self.shape[1])

    def _read_in_file_order(self, first: int, out: Int32[np.ndarray, "rows words"], direct: bool = False) -> None:
        format, (parts, own) = self.format, (1, 0) if self.half is None else (2, self.half)
        row_bytes = parts * self.row_bytes
        offset_bytes = self.offset_bytes + first * row_bytes
        if len(format.fields) == parts == 1 and row_bytes == 4 * out.shape[1] and not direct:
            return self.file.read_into(out, offset_bytes)
        step = max(1, BAND_BYTES // row_bytes)
        for start in range(0, len(out), step):
            band = out[start : start + step]
            raw = self._read_pages(offset_bytes + start * row_bytes, len(band) * row_bytes, direct)
            format.pack(raw.reshape(len(band), parts, -1)[:, own], band)

    def _read_pages(self, offset_bytes: int, size_bytes: int, direct: bool) -> UInt8[np.ndarray, " bytes"]:
        """With `direct`, reads all the pages that hold these bytes."""
        end_bytes, unit = offset_bytes + size_bytes, ALIGNMENT_BYTES if direct else 1
        before, after = offset_bytes % unit, min(-end_bytes % unit, self.file.size_bytes - end_bytes)
        pages = _scratch(before + size_bytes + after)
        self.file.read_into(pages, offset_bytes - before, direct=direct)
        return pages[before : before + size_bytes]


class Matrix(NamedTuple):
    """One of an expert's, and where to pack it."""

    tensor: StoredTensor
    expert: int
    out: Int32[np.ndarray, "rows words"]


def read_matrices(matrices: Sequence[Matrix], direct: bool) -> None:
    """In pieces on several threads, or failing that in turn."""
    for file in {matrix.tensor.file for matrix in matrices}:
        own = [matrix for matrix in matrices if matrix.tensor.file is file]
        stored = [tensor.rows_of(expert, out) for tensor, expert, out in own]
        read = functools.partial(moves.read_packed, stored)
        sample = (stored[0].offset_bytes, stored[0].out.nbytes) if direct else None
        if not (moves.pays(sum(matrix.out.nbytes for matrix in own)) and file.read_by(read, sample)):
            for tensor, expert, out in own:
                tensor.read_expert(expert, out, direct)
