"""A model read straight from its GGUF or safetensors files."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int32

from converters.architectures import expected_tensors
from converters.architectures.expected import EXPERT_PARTS, SCALE, Expected, Role, Stored, file_name
from converters.errors import Ds4jaxError
from converters.files import File
from converters.model import TensorInfo, Vocabulary, naming_expert, read_each
from converters.stored import Matrix, StoredTensor, read_matrices
from pallas_kernels.quant import ExpertLayout


def by_name(tensors: Iterable[StoredTensor]) -> Stored:
    stored = {}
    for tensor in tensors:
        name = tensor.name.removesuffix(".weight")
        if name in stored:
            raise Ds4jaxError(f"{tensor.file.path}: tensor {tensor.name!r} appears twice in the model")
        stored[name] = tensor
    _check_apart(stored)
    return stored


def _check_apart(stored: Stored) -> None:
    """Layers may share the very same routed experts, as those of the benchmarks' files do."""
    extents = ((str(tensor.file.path), tensor.offset_bytes, tensor.end_bytes, name) for name, tensor in stored.items())
    ordered = sorted(extent for extent in extents if extent[1] < extent[2])
    for (path, start, end, name), (next_path, next_start, next_end, next_name) in itertools.pairwise(ordered):
        shared = (start, end) == (next_start, next_end) and all(n.endswith(EXPERT_PARTS) for n in (name, next_name))
        if path == next_path and next_start < end and not shared:
            raise Ds4jaxError(f"{path}: tensors {stored[name].name!r} and {stored[next_name].name!r} overlap")


def check_expert_ids(ids: Int32[np.ndarray, "rows words"], experts: int, name: str, path: Path) -> None:
    if not 0 <= ids.min() <= ids.max() < experts:
        raise Ds4jaxError(f"{path}: tensor {name!r} names an expert outside 0 to {experts - 1}")


def _check(expected: Expected, stored: Stored, path: Path) -> None:
    if expected.name not in stored:
        advice = "; give the GGUF that holds this n-gram table as ple_gguf" * (expected.role is Role.TABLE)
        raise Ds4jaxError(f"{path}: tensor {file_name(expected.name)!r} is missing{advice}")
    tensor = stored[expected.name]
    holds_ids = expected.role is Role.EXPERT_IDS
    if (tensor.format.name == "I32") != holds_ids:
        wanted = "I32" if holds_ids else "a float or quantised type"
        raise Ds4jaxError(f"{tensor.file.path}: tensor {tensor.name!r} is {tensor.type}, and must be {wanted}")
    shape = expected.shape
    if expected.name.endswith(EXPERT_PARTS[2]):  # ds4 pads these rows to whole blocks
        shape = *shape[:-1], tensor.format.padded(shape[-1])
    tensor.check_shape(shape)
    if scale := stored.get(expected.name + SCALE):
        if len(shape) == 1 or expected.role in (Role.TABLE, Role.EXPERT_IDS):
            raise Ds4jaxError(
                f"{scale.file.path}: tensor {scale.name!r} is not supported: only loaded matrices can be scaled"
            )
        if scale.type != "F32":
            raise Ds4jaxError(f"{scale.file.path}: tensor {scale.name!r} is {scale.type}, and must be F32")


class SourceModel:
    """`ModelFiles` over stored tensors. Once they have passed its checks, it takes over the files in `stack`."""

    def __init__(
        self,
        path: Path,
        architecture: str,
        config: Mapping[str, Any],
        stored: Stored,
        read_vocabulary: Callable[[int], Vocabulary],
        stack: contextlib.ExitStack,
    ) -> None:
        self.path, self.architecture, self.config, self._stored = path, architecture, config, stored
        self._roles: dict[str, Role] = {}
        for expected in expected_tensors(architecture, config, stored.keys()):
            _check(expected, stored, path)
            self._roles[expected.name] = expected.role
        self.tensors: Mapping[str, TensorInfo] = {
            name: TensorInfo(stored[name].format, stored[name].shape)
            for name, role in self._roles.items()
            if role not in (Role.EXPERTS, Role.TABLE)
        }
        self.tables: Stored = {name: stored[name] for name, role in self._roles.items() if role is Role.TABLE}
        parts = [[f"blk.{layer}.{part}" for part in EXPERT_PARTS] for layer in range(config["block_count"])]
        self._experts = [[stored[name] for name in names] for names in parts]
        self._scales = [[stored.get(name + SCALE) for name in names] for names in parts]
        self.expert_layouts = tuple(
            ExpertLayout.of(
                gate.format, up.format, down.format, embed=gate.shape[2], hidden=gate.shape[1], scaled=any(own)
            )
            for (gate, up, down), own in zip(self._experts, self._scales, strict=True)
        )
        self.vocabulary = read_vocabulary(config["vocab_size"])
        self.files: Sequence[File] = sorted({tensor.file for tensor in stored.values()}, key=lambda file: file.path)
        self._stack = stack.pop_all()

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        tensor, (height, words) = self._stored[name], self.tensors[name].packed_shape
        rows = range(height) if rows is None else rows
        out = np.empty((len(rows), words), np.int32)
        tensor.read_rows(rows.start, out)
        if self._roles[name] is Role.EXPERT_IDS:
            check_expert_ids(out, self.config["expert_count"], tensor.name, tensor.file.path)
        return out

    def _matrices(self, layer: int, expert: int, out: Int32[np.ndarray, " record"]) -> list[Matrix]:
        return [
            Matrix(tensor, expert, part.rows_in(out))
            for tensor, part in zip(self._experts[layer], self.expert_layouts[layer].parts, strict=True)
        ]

    def read_expert(self, layer: int, expert: int, out: Int32[np.ndarray, " record"], *, direct: bool = False) -> None:
        with naming_expert(layer, expert, self.config["expert_count"]):
            read_matrices(self._matrices(layer, expert, out), direct)
            (scales := out[self.expert_layouts[layer].scales].view(np.float32)).fill(1)
            for index, scale in enumerate(self._scales[layer]):
                if scale:
                    scale.file.read_into(scales[index : index + 1], scale.offset_bytes + 4 * expert)

    def read_experts(self, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
        """In one call to C: Python's threads take longer to hand an expert over than that takes to read it."""
        if not self.expert_layouts[layer].scaled and 0 <= first <= self.config["expert_count"] - len(out):
            with contextlib.suppress(Ds4jaxError):  # which comes again below, with the expert's name
                records = enumerate(out, first)
                return read_matrices([x for own in records for x in self._matrices(layer, *own)], direct=False)
        read_each(self, layer, first, out)

    def close(self) -> None:
        self._stack.close()
