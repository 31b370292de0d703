"""Reading a call's arguments by its tool's schema. The schema is a client's, and may be of any form."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.values import checked_json, from_json, to_json

KINDS = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"},
    list: {"array"}, dict: {"object"}, type(None): {"null"},
}  # fmt: skip
MAX_SCHEMAS = 256  # that are read for one value: references may form a loop
MAX_LITERAL = 16_384  # characters of a value in Python's spelling
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
NARROWING = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not"}


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def referred(root: Any, schema: Any) -> Any:
    """What its `$ref` names, or None."""
    if not isinstance(reference := member(schema, "$ref"), str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = member(root, step.replace("~1", "/").replace("~0", "~"))
    return root


class Expected:
    """What some schemas, and those that they combine or refer to, say of one value."""

    def __init__(self, root: Any, *schemas: Any) -> None:
        self._root, self.schemas, waiting = root, list[Mapping[str, Any]](), list(schemas)
        while waiting and len(self.schemas) < MAX_SCHEMAS:
            if isinstance(schema := waiting.pop(), Mapping):
                self.schemas.append(schema)
                waiting += [x for word in ("anyOf", "oneOf", "allOf") for x in items(schema.get(word))[:MAX_SCHEMAS]]
                waiting.append(referred(root, schema))
        values = [x for s in self.schemas for x in ([s["const"]] if "const" in s else items(s.get("enum")))]
        self.choices = [value for value in values if isinstance(value, str)]
        self.kinds = {kind for schema in self.schemas for kind in _types(schema)}
        self.kinds.update(*(KINDS.get(type(value), ()) for value in values))

    @property
    def names(self) -> list[str]:
        """Of an object's properties."""
        return [name for s in self.schemas if isinstance(own := s.get("properties"), Mapping) for name in own]

    @property
    def takes_any_string(self) -> bool:
        return "string" in (self.kinds or {"string"}) and not any(NARROWING & schema.keys() for schema in self.schemas)

    def at(self, key: str) -> "Expected":
        own = [member(s.get("properties"), key) or s.get("additionalProperties") for s in self.schemas]
        return Expected(self._root, *own)

    @property
    def item(self) -> "Expected":
        """Of an array. A tuple's are not told apart."""
        return Expected(self._root, *(schema.get("items") for schema in self.schemas if "prefixItems" not in schema))

    def _allows(self, value: Any) -> bool:
        return not self.kinds or bool(self.kinds & KINDS[type(value)])

    def read(self, text: str, *, quoted: bool | None) -> Any:
        """From markup, which may say whether it is a string."""
        if not quoted:
            with contextlib.suppress(Ds4jaxError):
                value = from_json(text, "a parameter")
                is_plain = self._allows(value) and not isinstance(value, str)  # elsewhere, quotes are part of a string
                if is_plain or (quoted is False and (isinstance(value, str) or "string" not in self.kinds)):
                    return self.meant(value)
        return self.meant(text)

    def meant(self, value: Any) -> Any:
        """What the schema asks for, if the value plainly means that; or else the value."""
        if isinstance(value, str) and not self._allows(value):
            value = next((other for other in _readings(value.strip()) if self._allows(other)), value)
        if not self._allows(value) and value is not None:
            if "string" in self.kinds and ("array" not in self.kinds or isinstance(value, list)):
                return to_json(value) if not isinstance(value, list | dict) or self.takes_any_string else value
            is_item = not (isinstance(value, str) and value.lstrip()[:1] in ("", "["))
            if is_item and "array" in self.kinds - self.item.kinds:
                value = [value]
        match value:
            case float() if value.is_integer() and "integer" in self.kinds and "number" not in self.kinds:
                return int(value)
            case str() if self.choices and value not in self.choices:
                alike = {x for x in self.choices if value.strip().strip('"').casefold() == x.casefold()}
                is_free = any("string" in _types(s) and not {"enum", "const"} & s.keys() for s in self.schemas)
                return alike.pop() if len(alike) == 1 and not is_free else value
            case list() if self.schemas:
                return list(map(self.item.meant, value))
            case dict() if self.schemas:
                return {key: self.at(key).meant(item) for key, item in value.items()}
        return value


def _types(schema: Mapping[str, Any]) -> list[str]:
    return [kind for kind in items(schema.get("type")) or [schema.get("type")] if isinstance(kind, str)]


def _readings(text: str) -> list[Any]:
    """As JSON, perhaps in quotes once more; as a padded number; or in Python's spelling."""
    with contextlib.suppress(Ds4jaxError):
        value = from_json(text.lower() if len(text) <= len("false") and text.isalpha() else text, "a value")
        return _readings(value.strip()) if isinstance(value, str) else [value]
    if INTEGER.fullmatch(text):
        return [int(text)]
    if text.startswith(("[", "{", "None")) and len(text) <= MAX_LITERAL and "\\" not in text:
        with contextlib.suppress(Ds4jaxError, ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [checked_json(ast.literal_eval(text), "a value")]
    return []
