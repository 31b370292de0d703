"""Dense weights, from the files to the device."""

import hashlib
import itertools
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32, Shaped

from converters import ModelFiles
from ds4jax.experts.link import link_to
from ds4jax.memory import scratch
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute, Footprint
from ds4jax.runtime.tables import DiskTable
from pallas_kernels import Backend
from pallas_kernels.cpu import moves
from pallas_kernels.quant import QuantMatrix, decode

_decode = jax.jit(decode, static_argnums=(1, 2))


def footprint_of(files: ModelFiles, compute: Compute, batch: int, context: int) -> Footprint:
    own = ARCHITECTURES[files.architecture].footprint(files.config, compute, batch, context)
    scratch_bytes, widths = scratch.needs(files.architecture, files.config, compute.dtype)
    return own._replace(scratch_bytes_per_token=scratch_bytes, kernel_widths=widths)


def _hollow(shape: tuple[int, ...], dtype: type) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _joined(parts: list[Int32[np.ndarray, "rows words"]]) -> Int32[np.ndarray, "rows words"]:
    """`np.concatenate`, on several threads: new memory is slow to write."""
    if len(parts) == 1:
        return parts[0]
    whole = np.empty((sum(map(len, parts)), parts[0].shape[1]), np.int32)
    for own, part in zip(np.split(whole, np.cumsum(list(map(len, parts)))), parts, strict=False):
        moves.copy(own, np.ascontiguousarray(part))
    return whole


class FileWeights:
    def __init__(
        self,
        files: ModelFiles,
        device: jax.Device,
        advance: Callable[[int], None],
        own: Container[str] | None = None,
        backend: Backend = "reference",
    ) -> None:
        """`advance` is told of the bytes loaded. A tensor that is not this device's `own` is given as zeros that take
        no memory.
        """
        self._files, self._device, self._advance, self._backend = files, device, advance, backend
        self._own = files.tensors if own is None else own
        self._samples: dict[str, bytes] = {}
        self.tables: list[DiskTable] = []  # those handed out

    def __contains__(self, name: str) -> bool:
        return name in self._files.tensors

    def _load(self, names: list[str]) -> QuantMatrix:
        own, info = names[0] in self._own, self._files.tensors[names[0]]
        parts = [self._files.read(name, None if own else range(1)) for name in names]
        self._samples |= {name: part[0].tobytes() for name, part in zip(names, parts, strict=True)}
        if not own:
            rows = sum(self._files.tensors[name].packed_shape[0] for name in names)
            return QuantMatrix(_hollow((rows, info.packed_shape[1]), np.int32), info.format, info.shape[-1])
        words = jax.device_put(_joined(parts), self._device)
        self._advance(words.nbytes)
        return QuantMatrix(words, info.format, info.shape[-1])

    def digest(self) -> str:
        """Tells models apart, wherever their files lie: by the first row of each tensor loaded, and the first expert.

        Saved sessions hold it, so the recipe is part of their format. It is too weak to vouch for their state.
        """
        record = np.empty(self._files.expert_layouts[0].record_words, np.int32)
        self._files.read_expert(0, 0, record)
        sizes = np.array([layout.record_words for layout in self._files.expert_layouts], "<i8")
        samples = (self._samples[name] for name in sorted(self._samples))
        return hashlib.sha256(b"".join([*samples, record.tobytes(), sizes.tobytes()])).hexdigest()

    def array(self, name: str) -> Shaped[Array, "..."]:
        matrix = self._load([name])
        if name not in self._own:
            return _hollow(self._files.tensors[name].shape, np.float32)
        return _decode(matrix.words, matrix.format, matrix.columns).reshape(self._files.tensors[name].shape)

    def table(self, name: str) -> DiskTable:
        self._samples[name] = self._files.tables[name].read_scattered(np.zeros(1, np.int64)).tobytes()
        self.tables.append(DiskTable(self._files.tables[name], link_to(self._device), len(self.tables), self._backend))
        return self.tables[-1]

    def matrices(self, *names: str) -> tuple[tuple[QuantMatrix, ...], tuple[int, ...]]:
        tensors = self._files.tensors
        runs = itertools.groupby(names, lambda name: tensors[name].format)
        return tuple(self._load(list(run)) for _, run in runs), tuple(tensors[name].shape[0] for name in names)
