"""A view of a model in which dense matrices that have a scale, which no product takes, are floats."""

import math
import warnings
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int32

from converters import ModelFiles
from converters.architectures.expected import SCALE
from converters.model import TensorInfo
from pallas_kernels.quant import decode
from pallas_kernels.quant.formats import BF16, F32

BAND_VALUES = 1 << 22

_decode = jax.jit(decode, static_argnums=(1, 2))


def widened(files: ModelFiles, dtype: DTypeLike) -> ModelFiles:
    """`dtype` is what products round their weights to anyway."""
    if not (names := [name for name in files.tensors if name + SCALE in files.tensors]):
        return files
    view = Widened(files, dtype)
    old, new = (sum(4 * math.prod(model.tensors[name].packed_shape) for name in names) for model in (files, view))
    if new > old:
        warnings.warn(
            f"{files.path}: dense matrices with a scale, such as {names[0]}, are decoded as they load, which makes "
            f"each token slower: they take {new / 2**20:,.0f} MiB, and not {old / 2**20:,.0f}",
            stacklevel=1,
        )
    return view


class Widened:
    """`ModelFiles` that applies the scales as it reads, and has no tensors for them."""

    def __init__(self, source: ModelFiles, dtype: DTypeLike) -> None:
        self._source, self.path, self.files, self.tables = source, source.path, source.files, source.tables
        self.architecture, self.config, self.vocabulary = source.architecture, source.config, source.vocabulary
        self.expert_layouts, self._dtype = source.expert_layouts, np.dtype(dtype)
        floats = F32 if self._dtype == np.float32 else BF16
        self.tensors: Mapping[str, TensorInfo] = {
            name: TensorInfo(floats, info.shape) if name + SCALE in source.tensors else info
            for name, info in source.tensors.items()
            if not name.endswith(SCALE)
        }

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        words, stored = self._source.read(name, rows), self._source.tensors[name]
        if name + SCALE not in self._source.tensors:
            return words
        scale, columns = self._source.read(name + SCALE).view(np.float32)[0, 0], stored.shape[-1]
        out, step = np.zeros((len(words), self.tensors[name].packed_shape[1]), np.int32), max(1, BAND_VALUES // columns)
        for start in range(0, len(words), step):
            values = np.asarray(_decode(words[start : start + step], stored.format, columns))
            out.view(self._dtype)[start : start + step, :columns] = scale * values
        return out

    def read_expert(self, layer: int, expert: int, out: Int32[np.ndarray, " record"], *, direct: bool = False) -> None:
        self._source.read_expert(layer, expert, out, direct=direct)

    def read_experts(self, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
        self._source.read_experts(layer, first, out)

    def close(self) -> None:
        self._source.close()
