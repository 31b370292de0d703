"""What a checkpoint folder holds, and the manifest that describes it."""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from converters.errors import Ds4jaxError
from converters.files import File, read_json
from converters.keys import Keys, is_integer
from converters.limits import LARGE_TEXT_BYTES
from converters.model import ModelFiles
from converters.stored import StoredTensor
from pallas_kernels.quant import ExpertLayout

FORMAT_VERSION = 1
MANIFEST = "ds4jax-manifest.json"  # written last: a folder that has it is complete
JOURNAL = "ds4jax-unfinished.json"
LOCK = ".ds4jax-lock"
TABLE_FILE = "table.bin"  # the n-gram table's rows, as a GGUF has them
RECORD_ALIGNMENT_BYTES = 4096
TABLE_SAMPLE_BYTES = 1 << 16
REMEDY = "delete the checkpoint and convert again"

Link = dict[str, Any]  # a GGUF's absolute and relative path; and as `table`, those of a table that lies apart


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive rows of a dense tensor: one array in one of the Orbax checkpoints."""

    tensor: str
    item: str
    array: str
    first_row: int
    rows: int

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + self.rows)

    @property
    def file(self) -> str:
        """The array's only Zarr chunk. It is uncompressed, so its bytes are the packed rows."""
        return f"{self.item}/{self.array}/0.0"


def expert_file(layer: int) -> str:
    return f"experts/layer-{layer:03}.bin"


def record_stride_bytes(layout: ExpertLayout) -> int:
    return -(-layout.record_bytes // RECORD_ALIGNMENT_BYTES) * RECORD_ALIGNMENT_BYTES


def checksum(data: np.ndarray) -> int:
    return zlib.crc32(data.data)


def table_checksum(table: StoredTensor) -> int:
    """Of its start alone, which tells one table from another. Rows are read too few at a time to be checked."""
    return zlib.crc32(
        table.file.read(table.offset_bytes, min(TABLE_SAMPLE_BYTES, table.end_bytes - table.offset_bytes))
    )


def are_checksums(value: object, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(is_integer(crc, most=2**32 - 1) for crc in value)


def json_checksum(value: object) -> int:
    """Depends on the value alone, not on how a file spells it."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def is_sealed(document: dict[str, Any], key: str) -> bool:
    """Whether `key` holds an object, and `crc32` its checksum."""
    try:
        return isinstance(document.get(key), dict) and json_checksum(document[key]) == document.get("crc32")
    except RecursionError:
        return False


def describe_files(files: Sequence[File]) -> list[dict[str, Any]]:
    return [{"name": file.path.name, "size_bytes": file.size_bytes, "modified_ns": file.modified_ns} for file in files]


def build_manifest(
    model: ModelFiles,
    *,
    origin: dict[str, Any],
    piece_checksums: dict[Piece, int],
    expert_checksums: list[list[int]],
    link: Link | None,
) -> dict[str, Any]:
    content = {
        "architecture": model.architecture,
        "config": dict(model.config),
        "vocabulary": vars(model.vocabulary),
        "tensors": {name: {"type": info.format.name, "shape": info.shape} for name, info in model.tensors.items()},
        "pieces": [vars(piece) | {"crc32": crc} for piece, crc in piece_checksums.items()],
        "experts": [
            {"types": [part.format.name for part in layout.parts], "crc32": crcs}
            for layout, crcs in zip(model.expert_layouts, expert_checksums, strict=True)
        ],
        "link": link,
        "origin": origin,
    }
    for table in model.tables.values():
        content["table"] = {"type": table.type, "crc32": table_checksum(table)}
    return {"format_version": FORMAT_VERSION, "crc32": json_checksum(content), "content": content}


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
