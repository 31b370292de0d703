"""JSON values from clients and from models."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.tokenizer import check_text

MAX_DEPTH = 64


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str, name: str) -> Any:
    try:
        return checked_json(json.loads(text, strict=False), name)  # Models write bare newlines in strings.
    except (ValueError, RecursionError) as error:
        raise Ds4jaxError(f"{name} is not valid JSON: {error}") from None


def checked_json(value: Any, name: str, depth: int = 0) -> Any:
    """Returns `value` in plain dicts and lists, if UTF-8 JSON can hold it."""
    if isinstance(value, str):
        check_text(value, f"a string in {name}")
    elif isinstance(value, Mapping | list | tuple):
        if depth == MAX_DEPTH:
            raise Ds4jaxError(f"{name} is nested more than {MAX_DEPTH} deep")
        if not isinstance(value, Mapping):
            return [checked_json(item, name, depth + 1) for item in value]
        for key in value:
            check_text(key, f"a key in {name}")
        return {key: checked_json(item, name, depth + 1) for key, item in value.items()}
    elif not (value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))):
        raise Ds4jaxError(f"{name} holds {value!r:.40}, which JSON cannot")
    return value


def mapping(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Ds4jaxError(f"{name} must be a mapping, not {type(value).__name__}")
    return value


def listed(value: Any, name: str, most: int) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise Ds4jaxError(f"{name} must be a list, not {type(value).__name__}")
    if len(value) > most:
        raise Ds4jaxError(f"{name} has {len(value):,} items, and the limit is {most:,}")
    return value
