"""Checking a manifest's content. Its checksum shows only that it is what somebody wrote."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from converters import architectures
from converters.architectures.expected import Role
from converters.checkpoint.manifest import REMEDY, Piece, are_checksums
from converters.errors import Ds4jaxError
from converters.keys import Keys, is_integer
from converters.model import TensorInfo
from converters.vocabulary import stored_vocabulary
from pallas_kernels.quant import FORMATS, ExpertLayout, Format


def _paths(link: Keys) -> tuple[str, str]:
    return link.text("absolute"), link.text("relative")


class Content:
    """Holds a checkpoint to the same name map as a GGUF."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self._path, keys = path, Keys(path, content)
        self.architecture = keys.text("architecture")
        name_map = architectures.find(self.architecture, path)
        self.config = name_map.read_config(keys.within("config"), {})
        self.vocabulary = stored_vocabulary(keys.within("vocabulary"), self.config["vocab_size"])

        entries = keys.within("tensors")
        expected = [e for e in name_map.expected_tensors(self.config, entries.metadata) if e.role is not Role.EXPERTS]
        self.roles = {tensor.name: tensor.role for tensor in expected}
        self.tensors: dict[str, TensorInfo] = {}
        self.tables: dict[str, tuple[TensorInfo, object]] = {}  # with a checksum
        for name, shape, role in expected:
            if role is Role.TABLE:
                entry = keys.within("table")
                info = TensorInfo(self._format(entry.get("type"), name, shape[-1], role), shape)
                self.tables[name] = info, entry.get("crc32")
                continue
            (entry := entries.within(name)).fixed("shape", list(shape))
            self.tensors[name] = TensorInfo(self._format(entry.get("type"), name, shape[-1], role), shape)
        self.pieces = self._pieces(keys.items("pieces", dict))

        layers = keys.items("experts", dict)
        if len(layers) != self.config["block_count"]:
            raise self._damaged(f"it lists the experts of {len(layers)} layers")
        self.expert_layouts = tuple(map(self._layout, layers))
        self.expert_checksums: list[list[int]] = [layer["crc32"] for layer in layers]

        self.link: tuple[str, str] | None = None  # the absolute path and the relative
        self.table_link: tuple[str, str] | None = None
        if keys.get("link") is not None:
            self.link = _paths(link := keys.within("link"))
            self.table_link = None if link.get("table") is None else _paths(link.within("table"))
            self.linked_sizes_bytes = [file.get("size_bytes") for file in keys.within("origin").items("files", dict)]

    def _damaged(self, cause: str) -> Ds4jaxError:
        return Ds4jaxError(f"{self._path}: the manifest is damaged: {cause}; {REMEDY}")

    def _format(self, kind: object, name: str, columns: int, role: Role) -> Format:
        if not isinstance(kind, str):
            raise self._damaged(f"{name} has no type")
        if kind not in FORMATS:
            raise Ds4jaxError(f"{self._path}: {name} has the type {kind!r}, which this ds4jax cannot read; upgrade it")
        if columns % FORMATS[kind].block_values or (kind == "I32") != (role is Role.EXPERT_IDS):
            raise self._damaged(f"{name} cannot be {kind}")
        return FORMATS[kind]

    def _pieces(self, entries: list[dict[str, Any]]) -> Mapping[str, Mapping[Piece, int]]:
        """Each tensor's pieces, which cover its rows in order, and their checksums."""
        pieces: dict[str, dict[Piece, int]] = {name: {} for name in self.tensors}
        covered = dict.fromkeys(self.tensors, 0)
        for entry in entries:
            keys = Keys(self._path, entry, within="pieces.")
            name, first, crc = keys.text("tensor"), keys.integer("first_row", least=0), keys.get("crc32")
            piece = Piece(name, keys.text("item"), keys.text("array"), first, keys.integer("rows"))
            if not re.fullmatch("dense/[0-9]+", piece.item) or piece.array not in (name, f"{name}.from_row_{first}"):
                raise self._damaged(f"{piece.file!r} is not the place of a piece of {name!r}")
            if covered.get(name) != first or (first and piece.array == name) or not is_integer(crc, most=2**32 - 1):
                raise self._damaged(f"a piece of {name!r} is out of place, or has no checksum")
            pieces[name][piece], covered[name] = crc, piece.span.stop
        for name, info in self.tensors.items():
            if covered[name] != info.packed_shape[0]:
                raise self._damaged(f"the pieces of {name!r} have {covered[name]:,} rows")
        return pieces

    def _layout(self, layer: dict[str, Any]) -> ExpertLayout:
        embed, hidden = self.config["embedding_length"], self.config["expert_feed_forward_length"]
        types = Keys(self._path, layer, within="experts.").items("types", str)
        if len(types) != 3 or not are_checksums(layer.get("crc32"), self.config["expert_count"]):
            raise self._damaged("a layer's experts must have three types, and a checksum each")
        parts = zip(types, (embed, embed, hidden), strict=True)
        formats = (self._format(kind, "an expert", columns, Role.EXPERTS) for kind, columns in parts)
        return ExpertLayout.of(*formats, embed=embed, hidden=hidden)
