"""Granite's markup: a marker, then a JSON list of names and arguments."""

import contextlib
from collections.abc import Iterator, Sequence

from converters import Ds4jaxError
from ds4jax.text.calls.base import Growth, Piece, Toolbox, marked
from ds4jax.text.messages import Tool, ToolCall, parse_call
from ds4jax.text.schemas import json_rule
from ds4jax.text.stops import Finder
from ds4jax.text.values import from_json, mapping, to_json

MARKER = "<|tool_call|>"
PLAIN = "<tool_call>"  # The model is told to write the marker, and mostly writes this text.
BARE = '[{"name": "'  # With no marker, a list is of calls only if it names tools.
# Prose may mention a marker, so it counts only before JSON.
STARTS = marked(MARKER), PLAIN, "<tool_calls>", "<|tool_calls|>", "<toolcall>"
OPENERS = (BARE, *(start + space + bracket for start in STARTS for space in ("", " ", "\n") for bracket in "[{"))
NO_ARGUMENTS = {"additionalProperties": False}


class Braces:
    """Finds the end of a JSON object."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self._depth, self._in_string, self._escaped = 0, False, False

    def closes(self, character: str) -> bool:
        self.characters.append(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
        return not self._depth

    def call(self, toolbox: Toolbox, name: str | None = None) -> ToolCall | None:
        """Given a `name`, the object is the arguments. It may lack its last braces."""
        with contextlib.suppress(Ds4jaxError):
            text = toolbox.unmark("".join(self.characters))
            text += "}" * self._depth * text.rstrip().endswith("}")
            fields = mapping(from_json(text, "the call"), "the call")
            fields = {"name": name, "arguments": fields} if name else {"arguments": fields.get("parameters"), **fields}
            call = parse_call(fields, "the call")
            return ToolCall(name := toolbox.name(call.name), toolbox.expected(name).meant(call.arguments))
        return None


class JsonParser:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._opener, self._before = toolbox, Finder(OPENERS), ""  # the markup before an object
        self._object: Braces | None = None
        self._in_list = self._in_block = self._bare = self._called = self._after_block = False

    def push(self, text: str) -> list[Piece | Growth]:
        pieces: list[Piece | Growth] = []
        while text:
            if not self._in_block:
                text = self._in_prose(text, pieces)
            for i, character in enumerate(text):
                pieces += self._in_markup(character)
                if not self._in_block:
                    text = text[i + 1 :]
                    break
            else:
                break
        return pieces

    def _in_prose(self, text: str, pieces: list[Piece | Growth]) -> str:
        """Returns the text from an opener's bracket on."""
        if self._after_block:
            pieces.append(Piece(text.removesuffix(text := text.lstrip()), "markup"))
            self._after_block = not text
        pieces.append(Piece((opener := self._opener).push(text)))
        if opener.found is None:
            return ""
        self._opener, self._bare, self._in_block = Finder(OPENERS), opener.found == BARE, True
        self._before, self._in_list, self._called = "" if self._bare else opener.found[:-1], False, False
        return opener.found.removeprefix(self._before) + opener.rest

    def _in_markup(self, character: str) -> Iterator[Piece]:
        self._object = self._object or (Braces() if character == "{" else None)
        if self._object:
            if self._object.closes(character):
                yield self._end_object(self._object, whole=True)
                self._in_block = self._in_list and (self._called or not self._bare)
                self._after_block = self._called and not self._in_block
        elif character in "[, \n\t\r":
            self._before, self._in_list = self._before + character, self._in_list or character == "["
        else:
            is_markup = self._called and character == "]"
            yield Piece(self._before + character, "markup" if is_markup else "prose")
            self._before, self._in_block, self._after_block = "", False, is_markup

    def _end_object(self, braces: Braces, *, whole: bool) -> Piece:
        source, call = self._before + "".join(braces.characters), braces.call(self._toolbox) if whole else None
        self._before, self._object = "", None
        if self._bare and not (call and call.name in self._toolbox.tools and '"arguments"' in source):
            return Piece(source)
        self._called |= bool(call)
        return Piece(source, "call" if call else "broken", call)

    def finish(self, *, turn_ended: bool) -> list[Piece | Growth]:
        if self._object:
            return [self._end_object(self._object, whole=turn_ended)]
        return [Piece(self._before, "markup" if self._called else "prose"), Piece(self._opener.flush())]


class JsonList:
    marker, lead, json_arguments = MARKER, "", True
    plain_marker: str | None = PLAIN
    raw_value: tuple[bytes, bytes] | None = None

    def write(self, calls: Sequence[ToolCall]) -> str:
        return marked(MARKER) + to_json([{"name": call.name, "arguments": call.arguments} for call in calls])

    def parser(self, toolbox: Toolbox) -> JsonParser:
        return JsonParser(toolbox)

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        """It holds every tool to the schema that it is given, strict or not."""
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
