"""What every kind of model file looks like once it is open."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int32

from converters.errors import Ds4jaxError
from converters.files import File, stamp
from converters.stored import StoredTensor
from converters.vocabulary import Vocabulary
from pallas_kernels.quant import ExpertLayout, Format

READERS = 6  # through the file cache. More only wait for each other, and for the interpreter


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    format: Format
    shape: tuple[int, ...]  # NumPy's order; a vector is stored as one row

    @property
    def packed_shape(self) -> tuple[int, int]:
        return (self.shape[0] if len(self.shape) == 2 else 1), self.format.row_words(self.shape[-1])


class ModelFiles(Protocol):
    """An open, validated model. Names and keys are GGUF's, whatever the source."""

    path: Path
    files: Sequence[File]  # those that identify the weights: every shard, or a checkpoint's manifest
    architecture: str
    config: Mapping[str, Any]  # without the architecture's prefix; every key is present
    vocabulary: Vocabulary
    tensors: Mapping[str, TensorInfo]  # all but the routed experts and `tables`
    tables: Mapping[str, StoredTensor]  # matrices that are never loaded
    expert_layouts: tuple[ExpertLayout, ...]  # by layer

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        """Returns one of `tensors` as packed rows: all of them, or a consecutive run."""

    def read_expert(self, layer: int, expert: int, out: Int32[np.ndarray, " record"], *, direct: bool = False) -> None:
        """Fills the start of `out` with an expert's record. Several threads may call this at once.

        `direct` says that the caller keeps what it needs again, so the system's file cache need not.
        """

    def read_experts(self, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
        """Likewise for consecutive experts, on several threads."""

    def close(self) -> None:
        """Releases the files."""


def read_each(model: ModelFiles, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
    """`read_experts`, for a model that has no quicker way than one to a thread."""
    with ThreadPoolExecutor(READERS, "ds4jax-read") as readers:
        list(readers.map(functools.partial(model.read_expert, layer), range(first, first + len(out)), out))


def settings_text(model: ModelFiles) -> str:
    return json.dumps([model.architecture, dict(model.config)], sort_keys=True)


def model_stamp(model: ModelFiles, *, strict: bool = True) -> str:
    """Stands for every setting and every weight. A checkpoint's manifest has checksums of all but the tables."""
    files = [*model.files, *(table.file for table in model.tables.values())]
    return hashlib.sha256((settings_text(model) + stamp(files, strict=strict)).encode()).hexdigest()


@contextlib.contextmanager
def naming_expert(layer: int, expert: int, experts: int) -> Iterator[None]:
    """Surrounds the reading of an expert, so that an error says which one it was."""
    if not 0 <= expert < experts:
        raise IndexError(f"there is no expert {expert}")
    try:
        yield
    except Ds4jaxError as error:
        raise Ds4jaxError(f"{error} (layer {layer}, expert {expert})") from error
