"""The terms in which a name map is written."""

import enum
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from converters.stored import StoredTensor

EXPERT_PARTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
IS_DRAFT = "is_draft_head"  # a key that `draft_config` adds, and no file has

Stored = Mapping[str, StoredTensor]  # by GGUF name, without `.weight`


class Role(enum.Enum):
    MATRIX = enum.auto()  # large, and may be quantised on conversion
    EXACT = enum.auto()  # small, or decides a top-k choice: conversion leaves its type alone
    EXPERT_IDS = enum.auto()  # I32 indices of experts
    EXPERTS = enum.auto()  # one of the three matrices of all a layer's routed experts
    TABLE = enum.auto()  # too large to load: single rows are read as they are needed


class Expected(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role = Role.EXACT


def matrix(name: str, rows: int, columns: int) -> Expected:
    return Expected(name, (rows, columns), Role.MATRIX)


def routed_experts(layer: int, experts: int, *, embed: int, hidden: int) -> Iterator[Expected]:
    for part, shape in zip(EXPERT_PARTS, [(hidden, embed), (hidden, embed), (embed, hidden)], strict=True):
        yield Expected(f"blk.{layer}.{part}", (experts, *shape), Role.EXPERTS)


def axis_size(stored: Stored, suffix: str, axis: int) -> int | None:
    """The size of an axis in the first tensor whose name ends in `suffix`, if there is one."""
    shapes = (tensor.shape for name, tensor in stored.items() if name.endswith(suffix))
    return next((shape[axis] for shape in shapes if axis < len(shape)), None)
