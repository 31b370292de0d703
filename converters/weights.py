"""A model's weights as NumPy arrays, decoded when they are asked for."""

import math
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import psutil
from jaxtyping import Int32, Shaped

from converters.architectures.expected import EXPERT_PARTS, SCALE
from converters.errors import Ds4jaxError
from converters.model import ModelFiles
from converters.opening import open_model
from pallas_kernels.quant import Format, decode

BAND_VALUES = 1 << 22  # decoded at a time

type Key = str | tuple[str, int | slice]

_decode = jax.jit(decode, static_argnums=(1, 2))


class NoSuchWeight(Ds4jaxError, KeyError):
    __str__ = Exception.__str__  # a KeyError's is quoted


def _decode_into(out: Shaped[np.ndarray, "rows columns"], words: Int32[np.ndarray, "rows _"], format: Format) -> None:
    """On the CPU, since an engine may have filled the GPU."""
    columns, cpu = out.shape[1], jax.local_devices(backend="cpu")[0]
    for start in range(0, len(out), step := max(1, BAND_VALUES // columns)):
        band = jax.device_put(words[start : start + step], cpu)
        out[start : start + step] = np.asarray(_decode(band, format, format.padded(columns)))[:, :columns]


class ModelWeights(Mapping[str, np.ndarray]):
    """By GGUF name, without `.weight`. `weights[name, index]` reads only those rows, or those experts."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's would read everything

    def __init__(self, files: ModelFiles) -> None:
        self._files, config = files, files.config
        self.shapes = {name: tensor.shape for name, tensor in files.tensors.items() if not name.endswith(SCALE)}
        self.shapes |= {name: table.shape for name, table in files.tables.items()}
        self._experts: dict[str, tuple[int, int]] = {}  # the layer, and the matrix's place in a record
        for layer, layout in enumerate(files.expert_layouts):
            wide = layout.gate.rows, layout.gate.columns
            for place, (part, shape) in enumerate(zip(EXPERT_PARTS, (wide, wide, wide[::-1]), strict=True)):
                self.shapes[name := f"blk.{layer}.{part}"] = config["expert_count"], *shape
                self._experts[name] = layer, place
        weakref.finalize(self, files.close).atexit = False

    def __repr__(self) -> str:
        return f"<{len(self):,} weights of {self._files.path}>"

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.removesuffix(".weight") in self.shapes

    def __getitem__(self, key: Key) -> np.ndarray:
        name: Any
        name, index = key if isinstance(key, tuple) and len(key) == 2 else (key, slice(None))
        if name not in self:
            raise NoSuchWeight(f"{self._files.path}: the model has no weight {name!r}")
        shape = self.shapes[name := name.removesuffix(".weight")]
        try:
            chosen = range(shape[0])[index]
        except (IndexError, TypeError, ValueError):
            raise Ds4jaxError(
                f"{name} is {list(shape)}, and {index!r} is no index or slice of its first axis"
            ) from None
        if len(shape) == 1:
            return self._read(name, range(1), shape)[0, index]
        if isinstance(chosen, int):
            return self._read(name, range(chosen, chosen + 1), shape[1:])[0]
        if chosen.step != 1:
            raise Ds4jaxError(f"a slice of {name} must have a step of 1")
        return self._read(name, chosen, shape[1:])

    def _read(self, name: str, rows: range, each: tuple[int, ...]) -> np.ndarray:
        files = self._files
        if (size_bytes := 4 * len(rows) * math.prod(each)) > psutil.virtual_memory().available:
            raise Ds4jaxError(
                f"{name} would take {size_bytes / 2**30:,.1f} GiB, which is more RAM than is free: "
                f"read a part of it, as in weights[{name!r}, 0]"
            )
        tensor = files.tensors.get(name) or files.tables.get(name)
        out = np.empty((len(rows), *each), np.int32 if tensor and tensor.format.name == "I32" else np.float32)
        if not tensor:
            for expert, matrix in zip(rows, out, strict=True):
                self._read_expert(*self._experts[name], expert, matrix)
        elif rows and name in files.tables:
            files.tables[name].read_rows(
                rows.start, words := np.empty((len(rows), tensor.format.row_words(*each)), "i4")
            )
            _decode_into(out, words, tensor.format)
        elif rows:
            _decode_into(out, files.read(name, rows), tensor.format)
            if name + SCALE in files.tensors:
                out *= files.read(name + SCALE).view(np.float32)[0, 0]
        return out

    def _read_expert(self, layer: int, place: int, expert: int, out: np.ndarray) -> None:
        layout = self._files.expert_layouts[layer]
        record, part = np.empty(layout.record_words, np.int32), layout.parts[place]
        self._files.read_expert(layer, expert, record)
        _decode_into(out, part.rows_in(record), part.format)
        if layout.scaled:
            out *= record[layout.scales].view(np.float32)[place]


def read_weights(model: str | os.PathLike[str], *, ple_gguf: str | os.PathLike[str] | None = None) -> ModelWeights:
    """Opens whatever `load` takes. Values are float32, or int32 where they are experts' ids."""
    return ModelWeights(open_model(model, ple_gguf))
