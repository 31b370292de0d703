"""Opening a checkpoint folder."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Int32

from converters import architectures
from converters.architectures.expected import Expected, Role, Stored
from converters.checkpoint import manifest
from converters.checkpoint.journal import resuming_command
from converters.checkpoint.manifest import MANIFEST, REMEDY, Content, Experts, Link, Piece, Table
from converters.errors import Ds4jaxError
from converters.files import File
from converters.gguf_header import read_header
from converters.gguf_model import open_gguf, table_in
from converters.keys import Keys
from converters.limits import MAX_MERGES
from converters.model import ModelFiles, TensorInfo, naming_expert, read_each
from converters.source import check_expert_ids
from converters.stored import StoredTensor
from pallas_kernels.quant import FORMATS, TABLE_FORMATS, ExpertLayout, Format


def open_checkpoint(folder: Path, table_path: Path | None = None) -> ModelFiles:
    """The n-gram table comes from the GGUF at `table_path`, if that is given."""
    if not (folder / MANIFEST).exists():
        raise Ds4jaxError(f"{folder}: the conversion is unfinished; resume it with: {resuming_command(folder)}")
    with ExitStack() as stack:
        return Checkpoint(folder, table_path, stack)


class Checkpoint:
    """`ModelFiles` over a checkpoint. Every read but a table's is compared with the checksum taken at conversion.

    The manifest's own checksum shows only that it is what somebody wrote, so it is held to the name map as a GGUF is.
    """

    def __init__(self, folder: Path, table_path: Path | None, stack: ExitStack) -> None:
        self.path, path = folder, folder / MANIFEST
        self.files: Sequence[File] = [stack.enter_context(File(path))]
        try:
            content = msgspec.convert(manifest.read_manifest(folder), Content)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self._damaged(str(error)) from None
        self.architecture, self.vocabulary, self._experts = content.architecture, content.vocabulary, content.experts
        name_map = architectures.find(self.architecture, path)
        self.config: Mapping[str, Any] = name_map.read_config(Keys(path, content.config, within="config."), {})
        self._check_vocabulary(self.config["vocab_size"])
        expected = list(architectures.expected_tensors(self.architecture, self.config, content.tensors))
        self._roles = {name: role for name, _, role in expected if role not in (Role.EXPERTS, Role.TABLE)}
        self.tensors: Mapping[str, TensorInfo] = {
            e.name: self._info(e, content.tensors.get(e.name)) for e in expected if e.name in self._roles
        }
        self._pieces = self._by_tensor(content.pieces)
        if len(content.experts) != self.config["block_count"]:
            raise self._damaged(f"it lists the experts of {len(content.experts)} layers")
        self.expert_layouts = tuple(map(self._layout, content.experts))

        self._linked: ModelFiles | None = None
        tables = [e for e in expected if e.role is Role.TABLE]
        if content.link:
            self._open_link(content.link, content.origin, table_path if tables else None, stack)
        else:
            self._open_store(stack)
        entries = [content.table, *content.more_tables] if content.table else []
        if len(entries) < len(tables):
            raise self._damaged(f"it lists {'too few n-gram tables' if entries else 'no n-gram table'}")
        self.tables: Stored = {
            e.name: self._open_table(e, entries[i], i, table_path, stack) for i, e in enumerate(tables)
        }
        self._stack = stack.pop_all()

    def _damaged(self, cause: str) -> Ds4jaxError:
        return Ds4jaxError(f"{self.path / MANIFEST}: the manifest is damaged: {cause}; {REMEDY}")

    def _check_vocabulary(self, size: int) -> None:
        v = self.vocabulary
        if len(v.tokens) != size or len(v.merges) > MAX_MERGES:
            raise self._damaged(f"it must have one token for each of {size:,} rows, and at most {MAX_MERGES:,} merges")
        for key, ids in dict(control=v.control, user_defined=v.user_defined, bos=[v.bos or 0], stops=v.stops).items():
            if not (key == "stops") <= len(ids) <= size or not all(0 <= token < size for token in ids):
                raise self._damaged(f"vocabulary.{key} is empty, too long, or has an id outside 0 to {size - 1}")

    def _format(self, kind: str, name: str, columns: int, role: Role) -> Format:
        if kind not in (formats := TABLE_FORMATS if role is Role.TABLE else FORMATS):
            raise Ds4jaxError(f"{self.path}: {name} has the type {kind!r}, which this ds4jax cannot read; upgrade it")
        if columns % formats[kind].block_values or (kind == "I32") != (role is Role.EXPERT_IDS):
            raise self._damaged(f"{name} cannot be {kind}")
        return formats[kind]

    def _info(self, expected: Expected, entry: manifest.Tensor | None) -> TensorInfo:
        name, shape, role = expected
        if not entry or entry.shape != shape:
            raise self._damaged(f"tensors.{name}.shape is {list(entry.shape) if entry else 'missing'}, not {[*shape]}")
        return TensorInfo(self._format(entry.type, name, shape[-1], role), shape)

    def _by_tensor(self, every: list[Piece]) -> dict[str, list[Piece]]:
        """Each tensor's pieces, which must cover its rows in order."""
        pieces, covered = {name: list[Piece]() for name in self.tensors}, dict.fromkeys(self.tensors, 0)
        for piece in every:
            name, first = piece.tensor, piece.first_row
            if not re.fullmatch("dense/[0-9]+", piece.item) or piece.array not in (name, f"{name}.from_row_{first}"):
                raise self._damaged(f"{piece.file!r} is not the place of a piece of {name!r}")
            if covered.get(name) != first or (first and piece.array == name):
                raise self._damaged(f"a piece of {name!r} is out of place")
            with File(self.path / piece.file) as file:
                file.require(4 * piece.rows * self.tensors[name].packed_shape[1], f"tensor {name!r}")
            pieces[name].append(piece)
            covered[name] = piece.span.stop
        for name, info in self.tensors.items():
            if covered[name] != info.packed_shape[0]:
                raise self._damaged(f"the pieces of {name!r} have {covered[name]:,} rows")
        return pieces

    def _layout(self, layer: Experts) -> ExpertLayout:
        embed, hidden = self.config["embedding_length"], self.config["expert_feed_forward_length"]
        if len(layer.crc32) != self.config["expert_count"]:
            raise self._damaged("a layer's experts must have a checksum each")
        parts = zip(layer.types, (embed, embed, 0), strict=True)  # down's rows are padded to fit any type
        formats = (self._format(kind, "an expert", columns, Role.EXPERTS) for kind, columns in parts)
        return ExpertLayout.of(*formats, embed=embed, hidden=hidden, scaled=layer.scaled)

    def _open_store(self, stack: ExitStack) -> None:
        self._store = []
        for layer, layout in enumerate(self.expert_layouts):
            file = stack.enter_context(File(self.path / manifest.expert_file(layer), checksums=True))
            file.require(self.config["expert_count"] * manifest.record_stride_bytes(layout), f"layer {layer}")
            self._store.append(file)

    def _open_table(
        self, expected: Expected, entry: Table, index: int, path: Path | None, stack: ExitStack
    ) -> StoredTensor:
        name, shape, role = expected
        format = self._format(entry.type, name, shape[-1], role)
        if self._linked:
            table = self._linked.tables[name]
        else:
            file = stack.enter_context(File(path or self.path / manifest.table_file(index)))
            table = table_in(read_header(file), path) if path else StoredTensor(name, file, 0, entry.type, shape)
        table.check_extent()
        if (table.format, table.shape) != (format, shape) or manifest.table_checksum(table) != entry.crc32:
            raise Ds4jaxError(
                f"{table.file.path}: it is damaged, or not the n-gram table that {self.path} was made with"
            )
        return table

    def _find(self, link: Link, what: str) -> Path:
        places = [Path(link.absolute), Path(os.path.normpath(self.path.resolve() / link.relative))]
        if not (path := next(filter(Path.exists, places), None)):
            raise Ds4jaxError(f"{places[0]}: no such file; it holds the {what} of {self.path}, so put it back")
        return path

    def _open_link(self, link: Link, origin: dict[str, Any], table_path: Path | None, stack: ExitStack) -> None:
        files = Keys(self.path / MANIFEST, origin, within="origin.").items("files", dict)
        path, known = self._find(link, "experts"), [file.get("size_bytes") for file in files]
        if link.table and not table_path:
            table_path = self._find(link.table, "n-gram table")
        self._linked = linked = open_gguf(path, table_path)
        stack.callback(linked.close)
        # The table may have moved to another file since, and has a check of its own.
        sizes = [file.size_bytes for file in linked.files if file.path != table_path]
        same = linked.expert_layouts == self.expert_layouts and linked.config == self.config
        if not same or any(size not in known for size in sizes):
            raise Ds4jaxError(f"{path}: the file changed since {self.path} was linked to it; {REMEDY}")
        # Another release can have the same size and settings. Its very first expert gives it away.
        self.read_expert(0, 0, np.empty(self.expert_layouts[0].record_words, np.int32))

    def read(self, name: str, rows: range | None = None) -> Int32[np.ndarray, "rows words"]:
        height, words = self.tensors[name].packed_shape
        rows = range(height) if rows is None else rows
        pieces = [p for p in self._pieces[name] if p.span.start < rows.stop and rows.start < p.span.stop]
        first = pieces[0].first_row
        out = np.empty((pieces[-1].span.stop - first, words), np.int32)
        for piece in pieces:
            part = out[piece.span.start - first : piece.span.stop - first]
            with File(self.path / piece.file, checksums=True) as file:
                file.read_into(part, 0)
            if manifest.checksum(part) != piece.crc32:
                raise Ds4jaxError(f"{file.path}: the checksum is wrong, so the file changed or is damaged; {REMEDY}")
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
            if manifest.checksum(record) != self._experts[layer].crc32[expert]:
                path = (self._linked or self._store[layer]).path
                raise Ds4jaxError(f"{path}: the checksum is wrong, so the file changed or is damaged; {REMEDY}")

    def read_experts(self, layer: int, first: int, out: Int32[np.ndarray, "experts record"]) -> None:
        read_each(self, layer, first, out)

    def close(self) -> None:
        self._stack.close()
