"""How a row of weights lies in memory.

A GGUF row is a run of blocks, each a struct of a few fields. Blocks of 34 or 66 bytes defeat aligned loads, so a
*packed* row holds the same bytes field by field: every block's first field, then every block's second, and so on.
It is padded to 16 bytes and read as `int32` words. Rows stay independent: they can be sliced, gathered and joined.
"""

import dataclasses

import numpy as np
from jaxtyping import Int32, UInt8

ROW_ALIGNMENT_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Format:
    """A ggml tensor type."""

    name: str
    block_values: int
    fields: tuple[tuple[int, int], ...]  # (offset, size) in bytes within a GGUF block, in packed order

    @property
    def block_bytes(self) -> int:
        return sum(size for _, size in self.fields)

    def padded(self, columns: int) -> int:
        """The width of a row that ends with a whole block."""
        return -(-columns // self.block_values) * self.block_values

    def raw_bytes(self, columns: int) -> int:
        """The size of a row in a GGUF file."""
        return columns // self.block_values * self.block_bytes

    def row_words(self, columns: int) -> int:
        """The size of a packed row."""
        return -(-self.raw_bytes(columns) // ROW_ALIGNMENT_BYTES) * ROW_ALIGNMENT_BYTES // 4

    def field_starts_bytes(self, columns: int) -> list[int]:
        """Where each field's run begins in a packed row."""
        sizes = [size * (columns // self.block_values) for _, size in self.fields]
        return [sum(sizes[:i]) for i in range(len(sizes))]

    def pack(
        self, raw: UInt8[np.ndarray, "rows bytes"], out: Int32[np.ndarray, "rows words"] | None = None
    ) -> Int32[np.ndarray, "rows words"]:
        """Reorders GGUF rows into packed rows, in `out` if it is given."""
        rows, blocks = raw.shape[0], raw.shape[1] // self.block_bytes
        columns = blocks * self.block_values
        if out is None:
            out = np.empty((rows, self.row_words(columns)), np.int32)
        packed = out.view(np.uint8)
        packed[:, raw.shape[1] :] = 0
        if len(self.fields) == 1:
            packed[:, : raw.shape[1]] = raw
            return out
        source = raw.reshape(rows, blocks, self.block_bytes)
        for (offset, size), start in zip(self.fields, self.field_starts_bytes(columns), strict=True):
            # As one opaque item, a field is copied in one move and not byte by byte.
            field = source[..., offset : offset + size].view(f"V{size}")[..., 0]
            packed[:, start : start + blocks * size].view(field.dtype)[...] = field
        return out


F32 = Format("F32", 1, ((0, 4),))
F16 = Format("F16", 1, ((0, 2),))
BF16 = Format("BF16", 1, ((0, 2),))
I32 = Format("I32", 1, ((0, 4),))
Q8_0 = Format("Q8_0", 32, ((2, 32), (0, 2)))  # quants; scale
Q2_K = Format("Q2_K", 256, ((16, 64), (0, 16), (80, 4)))  # quants; sub-block scales and minima; their two scales
Q4_K = Format("Q4_K", 256, ((16, 128), (0, 16)))  # quants; two scales, then sub-block scales and minima
IQ2_XXS = Format("IQ2_XXS", 256, ((2, 64), (0, 2)))  # codes, signs and sub-block scales; scale
# Longer fields come first, so that each run is aligned for its loads. The decoders' arguments name the fields.
_OTHERS = (
    Format("Q2_0", 64, ((2, 16), (0, 2))),
    Format("Q4_0", 32, ((2, 16), (0, 2))),
    Format("Q4_1", 32, ((4, 16), (0, 4))),
    Format("Q5_0", 32, ((6, 16), (2, 4), (0, 2))),
    Format("Q5_1", 32, ((8, 16), (4, 4), (0, 4))),
    Format("Q3_K", 256, ((32, 64), (0, 32), (96, 12), (108, 2))),
    Format("Q5_K", 256, ((48, 128), (16, 32), (0, 16))),
    Format("Q6_K", 256, ((0, 128), (128, 64), (192, 16), (208, 2))),
    Format("IQ1_S", 256, ((2, 32), (34, 16), (0, 2))),
    Format("IQ1_M", 256, ((0, 32), (32, 16), (48, 8))),
    Format("IQ2_XS", 256, ((2, 64), (66, 8), (0, 2))),
    Format("IQ2_S", 256, ((2, 32), (34, 32), (66, 8), (74, 8), (0, 2))),
    Format("IQ3_XXS", 256, ((2, 64), (66, 32), (0, 2))),
    Format("IQ3_S", 256, ((2, 64), (74, 32), (66, 8), (106, 4), (0, 2))),
    Format("IQ4_NL", 32, ((2, 16), (0, 2))),
    Format("IQ4_XS", 256, ((8, 128), (0, 8))),
    Format("MXFP4", 32, ((1, 16), (0, 1))),
    Format("NVFP4", 64, ((4, 32), (0, 4))),
)

FORMATS = {kind.name: kind for kind in (F32, F16, BF16, I32, Q8_0, Q2_K, Q4_K, IQ2_XXS, *_OTHERS)}
# Only for tables, of which a step decodes a few rows. In the second, a row's scales all follow its values.
TABLE_FORMATS = FORMATS | {
    kind.name: kind for kind in (Format("MXFP8", 32, ((1, 32), (0, 1))), Format("MXFP8_ROWS", 32, ((0, 33),)))
}


@dataclasses.dataclass(frozen=True)
class Part:
    """A packed matrix inside a flat run of words."""

    format: Format
    rows: int
    columns: int
    offset_words: int = 0

    @property
    def row_words(self) -> int:
        return self.format.row_words(self.columns)

    @property
    def end_words(self) -> int:
        return self.offset_words + self.rows * self.row_words

    def rows_in(self, record: Int32[np.ndarray, " record"]) -> Int32[np.ndarray, "rows words"]:
        """A view."""
        return record[self.offset_words : self.end_words].reshape(self.rows, -1)


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """One expert's record: the packed gate, up and down matrices, back to back, and then any `scales`.

    Down's rows are padded to whole blocks. The padding may hold any finite values, and must meet zeros.
    """

    gate: Part
    up: Part
    down: Part
    scaled: bool = False

    @classmethod
    def of(
        cls, gate: Format, up: Format, down: Format, *, embed: int, hidden: int, scaled: bool = False
    ) -> "ExpertLayout":
        first = Part(gate, hidden, embed)
        second = Part(up, hidden, embed, first.end_words)
        return cls(first, second, Part(down, embed, down.padded(hidden), second.end_words), scaled)

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        return self.gate, self.up, self.down

    @property
    def scales(self) -> slice:
        """The words of a float32 factor for each matrix, and one more for alignment; none unless it is `scaled`."""
        return slice(self.down.end_words, self.down.end_words + self.scaled * ROW_ALIGNMENT_BYTES // 4)

    @property
    def record_words(self) -> int:
        return self.scales.stop

    @property
    def record_bytes(self) -> int:
        return 4 * self.record_words
