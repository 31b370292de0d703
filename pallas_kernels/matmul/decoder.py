"""What a decoder is: packed rows to bfloat16 pairs, in registers, ready for the tensor cores.

A quad reads a row in *steps*. In each, a member fetches a few runs of up to 16 bytes, and decodes them into *pieces* of
eight adjacent columns. Which columns those are is the format's own affair: the input is read in the same order.
A new format is one `Decoder`, which every matmul kernel then uses.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels import simt
from pallas_kernels.matmul.pairs import Pieces, merge_last
from pallas_kernels.quant import FORMATS
from pallas_kernels.simt import Operand, Registers

PIECE = 8
TABLE_WORDS = 512  # a block copies this many at once, and a table's size is a multiple
NO_TABLE = np.zeros((1, TABLE_WORDS), np.int32)

Read = Callable[[int, Operand, int], Registers]  # (field, word in the field's run, width) -> [..., width]
Column = Callable[[Operand, Operand], Operand]  # (member, piece) -> first column; a sum of a term for each
Raw = tuple[Registers, ...]


@dataclasses.dataclass(frozen=True)
class Decoder:
    step_columns: int
    column: Column
    fetch: Callable[[Read, Registers, Registers], Raw]  # (read, step, member)
    decode: Callable[..., Pieces]  # (*raw, member, table_smem)
    table: Callable[[], np.ndarray] | None = None

    @property
    def pieces(self) -> int:
        return self.step_columns // (4 * PIECE)


class Share(NamedTuple):
    """What a member reads of one field in one step: `size` bytes at each of `runs`, counted from `start(member)`."""

    size: int
    start: Callable[[Registers], Operand] = lambda member: 0
    runs: Sequence[int] = (0,)


def quarter(size: int) -> Share:
    """Each member has this many bytes, in turn."""
    return Share(min(size, 16), lambda member: size * member, range(0, size, 16))


def of_shares(
    name: str,
    step_columns: int,
    column: Column,
    shares: Sequence[Share],
    decode: Callable[..., Pieces],
    table: Callable[[], np.ndarray] | None = None,
) -> Decoder:
    """`decode` gets each field as `[..., words]`; or, if it is no more than a word, in the low bits of `[...]`."""
    format = FORMATS[name]
    strides = [size * step_columns // format.block_values for _, size in format.fields]

    def place(field: int, step: Registers, member: Registers) -> Registers:
        return step * strides[field] + shares[field].start(member)

    def fetch(read: Read, step: Registers, member: Registers) -> Raw:
        def words(field: int, share: Share) -> Registers:
            first = place(field, step, member) >> 2
            runs = merge_last(
                simt.stack([read(field, first + run // 4, -(-share.size // 4)) for run in share.runs], -2)
            )
            return runs[..., 0] if runs.shape[-1] == 1 else runs

        return step, *(words(field, share) for field, share in enumerate(shares))

    def aligned(step: Registers, *rest: Any) -> Pieces:
        """Shifting in `fetch` would wait for the loads."""
        *fields, member, table_smem = rest
        for field, share in enumerate(shares):
            if share.size < 4:
                fields[field] >>= 8 * (place(field, step, member) & 3)
        return decode(*fields, member, table_smem)

    return Decoder(step_columns, column, fetch, aligned, table)


def in_turn(columns: int) -> Column:
    return lambda member, piece: columns * member + PIECE * piece


def in_planes(member: Operand, piece: Operand) -> Operand:
    """Two members share half a block, and each has 16 columns of every 32."""
    return 128 * (member >> 1) + 16 * (member & 1) + 32 * (piece >> 1) + 8 * (piece & 1)
