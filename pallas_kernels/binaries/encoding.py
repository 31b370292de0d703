"""A task as a line of JSON, for a builder. Nothing is pickled: a line can only make this package's own records."""

import dataclasses
import importlib
import json
from typing import Any

import jax
import numpy as np

_PACKAGE = "pallas_kernels."
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}


def _plain(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return ["array", value.shape, value.dtype.name, value.weak_type]
    if isinstance(value, np.dtype | type):
        return ["dtype", np.dtype(value).name]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(_plain, value)]
    if kind is dict:
        return {name: _plain(x) for name, x in value.items()}
    if not kind.__module__.startswith(_PACKAGE):
        raise TypeError(f"a kernel cannot be given a {kind.__name__}")
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else value._fields
    return ["record", kind.__module__, kind.__name__, *(_plain(getattr(value, name)) for name in names)]


def _value(plain: Any) -> Any:
    match plain:
        case ["array", shape, dtype, weak_type]:
            return jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type)
        case ["dtype", name]:
            return np.dtype(name)
        case ["record", module, name, *fields] if module.startswith(_PACKAGE):
            return getattr(importlib.import_module(module), name)(*map(_value, fields))
        case [kind, *items]:
            return _SEQUENCES[kind](map(_value, items))
        case dict():
            return {name: _value(x) for name, x in plain.items()}
    return plain


def encode(value: Any) -> bytes:
    return json.dumps(_plain(value), sort_keys=True).encode() + b"\n"


def decode(line: bytes) -> Any:
    return _value(json.loads(line))
