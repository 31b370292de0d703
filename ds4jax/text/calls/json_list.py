"""Granite's markup: a marker, then a JSON list of names and arguments."""

from collections.abc import Callable, Sequence

from ds4jax.text.calls.base import Scanner, json_rule, marked
from ds4jax.text.messages import Tool, ToolCall, parse_call
from ds4jax.text.values import from_json, to_json

MARKER = "<|tool_call|>"
PLAIN = "<tool_call>"  # The model is told to write the marker, and mostly writes this text.
NO_ARGUMENTS = {"additionalProperties": False}


class JsonScanner:
    """Finds the objects of a list, or one that stands alone, by counting brackets outside strings."""

    def __init__(self) -> None:
        self._characters: list[str] = []
        self._depth = 0
        self._in_list = self._in_string = self._escaped = self.closed = False

    def push(self, character: str) -> str | None:
        if not self._depth and character != "{":
            self.closed = character == "]"
            self._in_list |= character == "["
            return None
        self._characters.append(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
        if self._depth:
            return None
        text, self._characters, self.closed = "".join(self._characters), [], not self._in_list
        return text


class JsonList:
    marker = MARKER
    # Prose may mention a marker, so it counts only before JSON.
    openers: Sequence[str] = tuple(
        start + space + bracket for start in (marked(MARKER), PLAIN) for space in ("", " ", "\n") for bracket in "[{"
    )
    lead = ""
    scanner: Callable[[], Scanner] = JsonScanner
    raw_value: tuple[bytes, bytes] | None = None

    def write(self, calls: Sequence[ToolCall]) -> str:
        return marked(MARKER) + to_json([{"name": call.name, "arguments": call.arguments} for call in calls])

    def parse(self, text: str, tools: Sequence[Tool], unmark: Callable[[str], str]) -> ToolCall:
        return parse_call(from_json(unmark(text), "the call"), "the call")

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        more = '(", " call)*' if several else ""
        rules = [
            f'calls: (marker | "{PLAIN}") "[" call {more} "]"',
            "call: " + " | ".join(f"call_{i}" for i in range(len(tools))),
        ]
        # Each schema is a rule of its own, so that its `$ref`s keep their root.
        for i, tool in enumerate(tools):
            head = f'{{"name": {to_json(tool["name"])}, "arguments": '
            schema = {**tool.get("parameters", NO_ARGUMENTS), "type": "object"}
            rules += [f'call_{i}: {to_json(head)} arguments_{i} "}}"', f"arguments_{i}: {json_rule(schema)}"]
        return "\n".join(rules)
