"""A view of a model in which the large float matrices are Q8_0."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from converters.architectures import NAME_MAPS
from converters.architectures.expected import Role
from converters.errors import Ds4jaxError
from converters.model import ModelFiles, TensorInfo, read_each
from pallas_kernels.quant.formats import BF16, F16, F32, Q8_0, ExpertLayout, Format

BAND_VALUES = 1 << 17  # small enough for the temporaries to stay in cache
LARGEST = 127 * float(np.finfo(np.float16).max)  # a block's scale is a float16
FLOATS = {F32: np.float32, F16: np.float16, BF16: jnp.bfloat16}


def _target(format: Format, columns: int) -> Format:
    return Q8_0 if format in FLOATS and columns % Q8_0.block_values == 0 else format


class Quantized:
    """`ModelFiles` that quantises as it reads, with llama.cpp's rounding."""

    def __init__(self, source: ModelFiles) -> None:
        self._source, self.path, self.files = source, source.path, source.files
        self.architecture, self.config, self.vocabulary = source.architecture, source.config, source.vocabulary
        self.tables = source.tables
        expected = NAME_MAPS[source.architecture].expected_tensors(source.config, source.tensors)
        matrices = {tensor.name for tensor in expected if tensor.role is Role.MATRIX}
        self.tensors: Mapping[str, TensorInfo] = {
            name: TensorInfo(_target(info.format, info.shape[-1]), info.shape) if name in matrices else info
            for name, info in source.tensors.items()
        }
        self.expert_layouts = tuple(
            ExpertLayout.of(
                *(_target(part.format, part.columns) for part in layout.parts),
                embed=layout.gate.columns,
                hidden=layout.gate.rows,
                scaled=layout.scaled,
            )
            for layout in source.expert_layouts
        )

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        words, old, new = self._source.read(name, rows), self._source.tensors[name], self.tensors[name]
        if old == new:
            return words
        out = np.empty((len(words), new.packed_shape[1]), np.int32)
        self._quantize(words, old.format, old.shape[-1], out, f"tensor {name!r}")
        return out

    def read_expert(self, layer: int, expert: int, out: Int32[np.ndarray, " record"], *, direct: bool = False) -> None:
        layout = self._source.expert_layouts[layer]
        record = np.empty(layout.record_words, np.int32)
        self._source.read_expert(layer, expert, record, direct=direct)
        out[self.expert_layouts[layer].scales] = record[layout.scales]
        for old, new in zip(layout.parts, self.expert_layouts[layer].parts, strict=True):
            if old.format == new.format:
                new.rows_in(out)[...] = old.rows_in(record)
            else:
                what = f"layer {layer}, expert {expert}"
                self._quantize(old.rows_in(record), old.format, old.columns, new.rows_in(out), what)

    def read_experts(self, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
        read_each(self, layer, first, out)

    def _quantize(self, words: np.ndarray, format: Format, columns: int, out: np.ndarray, what: str) -> None:
        import gguf

        step = max(1, BAND_VALUES // columns)
        for start in range(0, len(words), step):
            values = words[start : start + step].view(FLOATS[format])[:, :columns].astype(np.float32)
            if not np.abs(values).max() <= LARGEST:
                raise Ds4jaxError(f"{self.path}: {what} has a weight that is not finite, or too large for Q8_0")
            # A block of subnormal values overflows the inverse of its scale; the scale rounds to zero all the same.
            with np.errstate(over="ignore", invalid="ignore"):
                raw = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
            Q8_0.pack(raw, out[start : start + step])

    def close(self) -> None:
        self._source.close()
