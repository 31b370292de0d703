"""Qwen's markup: a block for each call, whose tags hold bare values. Only the tool's schema tells `30` from "30"."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.calls.base import Scanner, marked
from ds4jax.text.messages import Tool, ToolCall
from ds4jax.text.values import from_json, to_json

MARKER, CLOSE = "<tool_call>", "</tool_call>"
OPEN, OPEN_VALUE, CLOSE_VALUE = marked(MARKER), "<parameter=", "</parameter>"
FUNCTION = re.compile(rf"\s*{OPEN}\s*<function=([^\n]+?)>(?=\s*<(?:parameter=|/function>))\s*")
PARAMETER = re.compile(rf"{OPEN_VALUE}([^\n>]*)>")
END_OF_VALUE = re.compile(rf"{CLOSE_VALUE}\s*(?={OPEN_VALUE}|</function>\s*{CLOSE}\Z)")
ENDING = re.compile(rf"</function>\s*{CLOSE}")
NEXT_CALL = re.compile(rf"{OPEN}\s*<function=")
KINDS = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"},
    list: {"array"}, dict: {"object"}, type(None): {"null"},
}  # fmt: skip
MAX_SCHEMAS = 256  # that are read for one argument's type: references may form a loop


class XmlScanner:
    """Inside a value, the closing tag of a call is text."""

    def __init__(self) -> None:
        self._characters: list[str] = []
        self._in_value = self.closed = False

    def push(self, character: str) -> str | None:
        self._characters.append(character)
        if character not in "=>":
            return None
        tail = "".join(self._characters[-len(CLOSE) :])
        self._in_value = tail.endswith(OPEN_VALUE) or (self._in_value and not tail.endswith(CLOSE_VALUE))
        self.closed = tail == CLOSE and not self._in_value
        return "".join(self._characters) if self.closed else None


class XmlFunctions:
    marker = MARKER
    # Prose may mention the marker, so it counts only before a function.
    openers: Sequence[str] = tuple(
        f"{before}{OPEN}{after}<function=" for before in ("\n\n", "\n", "") for after in ("\n", "")
    )
    lead = ""
    scanner: Callable[[], Scanner] = XmlScanner
    raw_value: tuple[bytes, bytes] | None = None

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{OPEN}{inside(call)}{CLOSE}" for call in calls)

    def parse(self, text: str, tools: Sequence[Tool], unmark: Callable[[str], str]) -> ToolCall:
        if not (function := FUNCTION.match(text)) or NEXT_CALL.search(text, function.end()):
            raise Ds4jaxError("the call has no name, or runs into the next")
        name, place, arguments = unmark(function[1]), function.end(), {}
        schema: Mapping[str, Any] = next((tool.get("parameters", {}) for tool in tools if tool["name"] == name), {})
        while (head := PARAMETER.match(text, place)) and (end := END_OF_VALUE.search(text, head.end())):
            key, value = unmark(head[1]), unmark(text[head.end() : end.start()])
            arguments[key] = _typed(value.removeprefix("\n").removesuffix("\n"), _kinds(schema, key))
            place = end.end()
        if not ENDING.fullmatch(text, place):
            raise Ds4jaxError("the call's tags do not match")
        return ToolCall(name, arguments)

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        more = r'("\n" call)*' if several else ""
        return rf"""
calls: "\n\n"? call {more}
call: marker "\n<function=" NAME ">\n" parameter* "</function>\n{CLOSE}"
parameter: "{OPEN_VALUE}" KEY ">" raw "\n"
raw[lazy]: "\n" /(?s:.*)/ "{CLOSE_VALUE}"
NAME: {" | ".join(to_json(tool["name"]) for tool in tools)}
KEY: /[^>\n]{{1,256}}/
"""


def inside(call: ToolCall) -> str:
    """What stands between a call's two added tokens."""
    texts = {key: value if isinstance(value, str) else to_json(value) for key, value in call.arguments.items()}
    parameters = "".join(f"{OPEN_VALUE}{key}>\n{text}\n{CLOSE_VALUE}\n" for key, text in texts.items())
    return f"\n<function={call.name}>\n{parameters}</function>\n"


def _typed(text: str, kinds: set[str]) -> Any:
    """JSON of an allowed kind other than a string; or else the text itself."""
    if "boolean" in kinds and "string" not in kinds and text.strip() in ("True", "False"):
        text = text.lower()
    with contextlib.suppress(Ds4jaxError):
        value = from_json(text, "a parameter")
        if not isinstance(value, str) and (not kinds or kinds & KINDS[type(value)]):
            return value
    return text


def _kinds(root: Mapping[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema names for an argument. The schema is a client's, and may be of any form."""
    kinds: set[str] = set()
    own = [_member(schema.get("properties"), key) for schema in _alternatives(root, [root])]
    for schema in _alternatives(root, own):
        named = [kind for kind in _items(schema.get("type")) or [schema.get("type")] if isinstance(kind, str)]
        values = _items(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
        kinds.update(named, *(KINDS.get(type(value), ()) for value in values))
    return kinds


def _alternatives(root: Mapping[str, Any], schemas: list[Any]) -> list[Mapping[str, Any]]:
    """These schemas, and those that they combine or refer to."""
    found: list[Mapping[str, Any]] = []
    while schemas and len(found) < MAX_SCHEMAS:
        if isinstance(schema := schemas.pop(), Mapping):
            found.append(schema)
            schemas += [item for word in ("anyOf", "oneOf", "allOf") for item in _items(schema.get(word))[:MAX_SCHEMAS]]
            if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
                target: Any = root
                for step in reference.split("/")[1:]:
                    target = _member(target, step.replace("~1", "/").replace("~0", "~"))
                schemas.append(target)
    return found


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
