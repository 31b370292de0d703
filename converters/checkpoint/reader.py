"""Opening a checkpoint folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int32

from converters.architectures.expected import Role, Stored
from converters.checkpoint import manifest
from converters.checkpoint.content import Content
from converters.checkpoint.journal import resuming_command
from converters.checkpoint.manifest import MANIFEST, REMEDY
from converters.errors import Ds4jaxError
from converters.files import File
from converters.gguf_header import read_header
from converters.gguf_model import open_gguf, table_in
from converters.model import ModelFiles, TensorInfo, naming_expert
from converters.source import check_expert_ids
from converters.stored import StoredTensor


def open_checkpoint(folder: Path, table_path: Path | None = None) -> ModelFiles:
    """The n-gram table comes from the GGUF at `table_path`, if that is given."""
    if not (folder / MANIFEST).exists():
        raise Ds4jaxError(f"{folder}: the conversion is unfinished; resume it with: {resuming_command(folder)}")
    with ExitStack() as stack:
        return Checkpoint(folder, Content(folder / MANIFEST, manifest.read_manifest(folder)), table_path, stack)


class Checkpoint:
    """`ModelFiles` over a checkpoint. Every read but a table's is compared with the checksum taken at conversion."""

    def __init__(self, folder: Path, content: Content, table_path: Path | None, stack: ExitStack) -> None:
        self.path, self.architecture, self.vocabulary = folder, content.architecture, content.vocabulary
        self.config: Mapping[str, Any] = content.config
        self.tensors: Mapping[str, TensorInfo] = content.tensors
        self.expert_layouts, self._expert_checksums = content.expert_layouts, content.expert_checksums
        self.files: Sequence[File] = [stack.enter_context(File(folder / MANIFEST))]
        self._pieces, self._roles = content.pieces, content.roles
        for name, pieces in self._pieces.items():
            for piece in pieces:
                with File(folder / piece.file) as file:
                    file.require(4 * piece.rows * self.tensors[name].packed_shape[1], f"tensor {name!r}")

        self._linked: ModelFiles | None = None
        if content.link:
            self._open_link(content, table_path if content.tables else None, stack)
        else:
            self._open_store(stack)
        self.tables: Stored = {
            name: self._open_table(name, info, crc, table_path, stack) for name, (info, crc) in content.tables.items()
        }
        self._stack = stack.pop_all()

    def _open_store(self, stack: ExitStack) -> None:
        self._store = []
        for layer, layout in enumerate(self.expert_layouts):
            file = stack.enter_context(File(self.path / manifest.expert_file(layer)))
            file.require(self.config["expert_count"] * manifest.record_stride_bytes(layout), f"layer {layer}")
            self._store.append(file)

    def _open_table(
        self, name: str, info: TensorInfo, crc: object, path: Path | None, stack: ExitStack
    ) -> StoredTensor:
        if self._linked:
            table = self._linked.tables[name]
        else:
            file = stack.enter_context(File(path or self.path / manifest.TABLE_FILE))
            table = (
                table_in(read_header(file), path) if path else StoredTensor(name, file, 0, info.format.name, info.shape)
            )
        table.check_extent()
        if (table.format, table.shape) != (info.format, info.shape) or manifest.table_checksum(table) != crc:
            raise Ds4jaxError(
                f"{table.file.path}: it is damaged, or not the n-gram table that {self.path} was made with"
            )
        return table

    def _find(self, link: tuple[str, str], what: str) -> Path:
        places = [Path(link[0]), Path(os.path.normpath(self.path.resolve() / link[1]))]
        if not (path := next(filter(Path.exists, places), None)):
            raise Ds4jaxError(f"{places[0]}: no such file; it holds the {what} of {self.path}, so put it back")
        return path

    def _open_link(self, content: Content, table_path: Path | None, stack: ExitStack) -> None:
        assert content.link
        path = self._find(content.link, "experts")
        if content.table_link and not table_path:
            table_path = self._find(content.table_link, "n-gram table")
        self._linked = linked = open_gguf(path, table_path)
        stack.callback(linked.close)
        # The table may have moved to another file since, and has a check of its own.
        sizes = [file.size_bytes for file in linked.files if file.path != table_path]
        same = linked.expert_layouts == self.expert_layouts and linked.config == self.config
        if not same or any(size not in content.linked_sizes_bytes for size in sizes):
            raise Ds4jaxError(f"{path}: the file has changed since {self.path} was linked to it; {REMEDY}")
        # Another release can have the same size and settings. Its very first expert gives it away.
        self.read_expert(0, 0, np.empty(self.expert_layouts[0].record_words, np.int32))

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        height, words = self.tensors[name].packed_shape
        rows = range(height) if rows is None else rows
        pieces = [
            piece for piece in self._pieces[name] if piece.span.start < rows.stop and rows.start < piece.span.stop
        ]
        first = pieces[0].first_row
        out = np.empty((pieces[-1].span.stop - first, words), np.int32)
        for piece in pieces:
            part = out[piece.span.start - first : piece.span.stop - first]
            with File(self.path / piece.file) as file:
                file.read_into(part, 0)
            if manifest.checksum(part) != self._pieces[name][piece]:
                raise Ds4jaxError(f"{file.path}: the checksum is wrong, so the file is damaged; {REMEDY}")
        if self._roles[name] is Role.EXPERT_IDS:
            check_expert_ids(out, self.config["expert_count"], name, self.path)
        return out[rows.start - first : rows.stop - first]

    def read_expert(self, layer: int, expert: int, out: Int32[np.ndarray, " record"], *, direct: bool = False) -> None:
        layout = self.expert_layouts[layer]
        record = out[: layout.record_words]
        if self._linked:
            self._linked.read_expert(layer, expert, record, direct=direct)
        with naming_expert(layer, expert, self.config["expert_count"]):
            if not self._linked:
                self._store[layer].read_into(record, expert * manifest.record_stride_bytes(layout), direct=direct)
            if manifest.checksum(record) != self._expert_checksums[layer][expert]:
                path = (self._linked or self._store[layer]).path
                raise Ds4jaxError(f"{path}: the checksum is wrong, so the file is damaged or has changed; {REMEDY}")

    def close(self) -> None:
        self._stack.close()
