"""What a checkpoint folder holds, and the manifest that describes it."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from zlib_ng import zlib_ng  # with zlib, checking an expert would take longer than reading it

from converters.errors import Ds4jaxError
from converters.files import read_json
from converters.keys import Keys
from converters.limits import LARGE_TEXT_BYTES
from converters.model import Vocabulary
from converters.stored import StoredTensor
from pallas_kernels.quant import ExpertLayout

FORMAT_VERSION = 1
MANIFEST = "ds4jax-manifest.json"  # written last: a folder that has it is complete
JOURNAL = "ds4jax-unfinished.json"
LOCK = ".ds4jax-lock"
RECORD_ALIGNMENT_BYTES = 4096
TABLE_SAMPLE_BYTES = 1 << 16
REMEDY = "delete the checkpoint and convert again"

Checksum = Annotated[int, Meta(ge=0, lt=2**32)]


class Piece(Struct):
    """Consecutive rows of a dense tensor: one array in one of the Orbax checkpoints."""

    tensor: str
    item: str
    array: str
    first_row: int
    rows: Annotated[int, Meta(ge=1)]
    crc32: Checksum

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + self.rows)

    @property
    def file(self) -> str:
        """The array's only Zarr chunk. It is uncompressed, so its bytes are the packed rows."""
        return f"{self.item}/{self.array}/0.0"


class Tensor(Struct):
    type: str
    shape: tuple[int, ...]


class Experts(Struct, omit_defaults=True):
    types: tuple[str, str, str]
    crc32: list[Checksum]
    scaled: bool = False


class Table(Struct):
    type: str
    crc32: Checksum


class Link(Struct, omit_defaults=True):
    """Where a GGUF is."""

    absolute: str
    relative: str
    table: "Link | None" = None  # if that lies apart


class Content(Struct, omit_defaults=True):
    architecture: str
    config: dict[str, Any]
    vocabulary: Vocabulary
    tensors: dict[str, Tensor]
    pieces: list[Piece]
    experts: list[Experts]  # by layer
    link: Link | None
    origin: dict[str, Any]
    table: Table | None = None
    more_tables: list[Table] = []


def expert_file(layer: int) -> str:
    return f"experts/layer-{layer:03}.bin"


def table_file(index: int) -> str:
    """An n-gram table's rows, as a GGUF has them."""
    return f"table-{index}.bin" if index else "table.bin"


def record_stride_bytes(layout: ExpertLayout) -> int:
    return -(-layout.record_bytes // RECORD_ALIGNMENT_BYTES) * RECORD_ALIGNMENT_BYTES


def checksum(data: np.ndarray) -> int:
    return zlib_ng.crc32(data.data)


def table_checksum(table: StoredTensor) -> int:
    """Of its start alone, which tells one table from another. Rows are read too few at a time to be checked."""
    return zlib_ng.crc32(table.file.read(table.offset_bytes, min(TABLE_SAMPLE_BYTES, table.size_bytes)))


def json_checksum(value: object) -> int:
    """Depends on the value alone, not on how a file spells it."""
    return zlib_ng.crc32(json.dumps(value, sort_keys=True).encode())


def is_sealed(document: dict[str, Any], key: str) -> bool:
    """Whether `key` holds an object, and `crc32` its checksum."""
    try:
        return isinstance(document.get(key), dict) and json_checksum(document[key]) == document.get("crc32")
    except RecursionError:
        return False


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest's content, once its version and checksum have passed."""
    path = folder / MANIFEST
    manifest = read_json(path, LARGE_TEXT_BYTES)
    if (version := Keys(path, manifest).integer("format_version")) > FORMAT_VERSION:
        raise Ds4jaxError(
            f"{folder}: the checkpoint has format version {version}, and this ds4jax reads version {FORMAT_VERSION}; "
            "upgrade ds4jax, or convert the model again"
        )
    if not is_sealed(manifest, "content"):
        raise Ds4jaxError(f"{path}: the checksum is wrong, so the file is damaged or was edited; {REMEDY}")
    return manifest["content"]
