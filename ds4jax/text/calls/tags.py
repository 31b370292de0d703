"""Calls that are written as tags around bare values, as DeepSeek's and Qwen's are. Slips in the tags are mended."""

import abc
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from converters import Ds4jaxError
from ds4jax.text.arguments import Expected, items, referred
from ds4jax.text.calls.base import MARK, Growth, Piece, Toolbox
from ds4jax.text.calls.json_list import Braces
from ds4jax.text.messages import Tool, ToolCall
from ds4jax.text.schemas import check_size, property_rule

TEXT, SPACE, END_VALUE, END_CALL, END_BLOCK, BLOCK, CALL, VALUE = range(8)  # a value may be followed by these in order
ENDS = (END_VALUE, END_CALL, END_BLOCK)
BLOCK_WORD = re.compile(r"(?i)\|?(?:(?:tool|function)?[_ ]?calls?|tools?(?:_use)?|tool\w{0,8})\|?")
MAX_LEAD = 64  # tags and spaces that may be held as the start of a call


class Tag(NamedTuple):
    """Or one character that is no part of any."""

    kind: int
    source: str
    name: str = ""
    quoted: bool | None = None  # whether the value is a string, if it says
    certain: bool = False  # it cannot be part of a value


class Property(NamedTuple):
    """How a strict tool's argument may be written."""

    name: str
    optional: bool
    raw: bool  # as any text
    choices: list[str]  # as one of these texts
    json: str | None  # as JSON, by this rule


def properties(tool: Tool) -> Iterator[Property]:
    root = tool.get("parameters", {})
    own, characters = referred(root, root) or root, 0
    if not isinstance(own, dict) or own.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        raise Ds4jaxError(f"the parameters of {tool['name']} are not one object")
    named: dict[str, Any] = own["properties"] if isinstance(own.get("properties"), dict) else {}
    required = [name for name in items(own.get("required")) if isinstance(name, str)]
    for name, schema in (named | {name: True for name in required if name not in named}).items():
        expected = Expected(root, schema)
        raw, only_text = expected.takes_any_string, expected.kinds == {"string"}
        is_listed = only_text and len(expected.schemas) <= 2 and expected.choices
        rule = None if is_listed or (raw and only_text) else property_rule(root, schema)
        check_size(characters := characters + len(rule or ""))
        yield Property(name, name not in required, raw, expected.choices, rule)


class TagFormat(abc.ABC):
    json_arguments = False
    plain_marker: str | None = None
    unfinished: re.Pattern[str]  # what may still become a tag
    pads_values: bool  # with a newline at each end

    @abc.abstractmethod
    def tag(self, source: str) -> Tag | None: ...

    @abc.abstractmethod
    def call_tag(self, name: str) -> str: ...

    def parser(self, toolbox: Toolbox) -> "TagParser":
        return TagParser(self, toolbox)


class Lexer:
    def __init__(self, format: TagFormat, names: Sequence[str]) -> None:
        self._format, self.held = format, ""
        self._odd = [format.call_tag(name) for name in names if "<" in name or ">" in name]

    def push(self, character: str) -> Iterator[Tag]:
        if held := self.held:
            self.held += character
            if any(odd.startswith(self.held) and odd != self.held for odd in self._odd):
                return
            if character == ">" and (tag := self._format.tag(self.held)):
                self.held = ""
                yield tag
                return
            if self._format.unfinished.fullmatch(self.held):
                return
            tag = self._format.tag(f"{held}>") if character == "\n" else None  # it lacks only its bracket
            yield tag._replace(source=held) if tag else Tag(TEXT, held)
        self.held = character if character in ("<", MARK) else ""
        if not self.held:
            yield Tag(SPACE if character.isspace() else TEXT, character)


class TagParser:
    """Inside a value, a tag that is not `certain` is held until what follows shows whether it was text."""

    def __init__(self, format: TagFormat, toolbox: Toolbox) -> None:
        self._format, self._toolbox, self._lexer = format, toolbox, Lexer(format, list(toolbox.tools))
        self._pieces: list[Piece | Growth] = []
        self._held: list[Tag] = []
        self._kinds: list[int] = []  # of those, but for spaces
        self._after_call = self._mended = False
        self._source: list[str] = []  # of the call so far, but for what is held
        self._name: str | None = None
        self._arguments: dict[str, Any] = {}
        self._key: Tag | None = None  # while in its value
        self._value: list[str] = []
        self._told: int | None = None  # how much of that has been passed on, if it is sure to be a string
        self._json: Braces | None = None  # in place of tags

    def push(self, text: str) -> list[Piece | Growth]:
        for character in text:
            if not self._json:
                for tag in self._lexer.push(character):
                    self._take(tag)
            elif self._json.closes(character):
                self._end_call(whole=True)
        if self._key and self._name and self._told is not None and self._told < len(self._value):
            more, self._told = self._toolbox.unmark("".join(self._value[self._told :])), len(self._value)
            self._pieces.append(Growth(ToolCall(self._name, dict(self._arguments)), self._key.name, more))
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, *, turn_ended: bool) -> list[Piece | Growth]:
        rest = self._lexer.held
        if self._name or self._json:
            closed = {END_VALUE, END_CALL} <= {*self._kinds}
            may_end = self._kinds[:1] and self._kinds[0] in ENDS if self._key else self._arguments or self._json
            if (whole := bool(closed or (turn_ended and may_end and rest[:2] in ("", "</")))) and self._key:
                self._end_value(self._key)
            self._source += [*self._release(), rest]
            self._end_call(whole=whole)
        else:
            self._pass(Tag(TEXT, rest), is_markup=self._after_call and not self._kinds and rest[1:2] in ("", "/"))
        return self._pieces

    def _take(self, tag: Tag) -> None:
        if self._key:
            self._in_value(self._key, tag)
        elif self._name:
            self._in_call(self._name, tag)
        else:
            self._in_prose(tag)

    def _hold(self, tag: Tag) -> None:
        self._held.append(tag)
        self._kinds += [tag.kind] * (tag.kind != SPACE)

    def _release(self) -> list[str]:
        held, self._held, self._kinds = self._held, [], []
        return [tag.source for tag in held]

    def _pass(self, tag: Tag, *, is_markup: bool = False) -> None:
        """With all that is held, outside a call."""
        is_broken = not is_markup and any(own.certain and own.kind in (BLOCK, CALL) for own in (*self._held, tag))
        source, self._after_call = "".join([*self._release(), tag.source]), is_markup
        self._pieces.append(Piece(source, "markup" if is_markup else "broken" if is_broken else "prose"))

    def _in_prose(self, tag: Tag) -> None:
        is_marked = any(MARK in own.source for own in self._held)
        name = self._toolbox.name(tag.name) if tag.kind == CALL else ""
        if name and (tag.certain or is_marked or name in self._toolbox.tools):
            self._source, self._name = [*self._release(), tag.source], name
        elif tag.source == "{" and is_marked:
            self._source, self._json = self._release(), Braces()
            self._json.closes("{")
        elif self._after_call and not self._kinds and tag.kind in (SPACE, *ENDS):
            self._pass(tag, is_markup=True)
        elif len(self._held) < MAX_LEAD and (tag.kind == BLOCK or (tag.kind == SPACE and self._kinds)):
            self._hold(tag)
        elif tag.source == "\n" and not self._kinds:  # two may lead up to a call
            self._pieces += [Piece(self._held.pop(0).source)] if len(self._held) == 2 else []
            self._hold(tag)
        else:
            self._pass(tag)

    def _in_call(self, name: str, tag: Tag) -> None:
        if tag.source == "{" and not self._arguments:
            self._json = Braces()
            self._json.closes("{")
        elif tag.kind in (TEXT, BLOCK, CALL):
            self._end_call(whole=tag.kind != TEXT)
            self._in_prose(tag)
        else:
            self._source.append(tag.source)
            if tag.kind == VALUE:
                self._key, self._value = tag._replace(name=self._toolbox.unmark(tag.name)), []
                expected = self._toolbox.expected(name).at(self._key.name)
                is_string = expected.takes_any_string and (tag.quoted or expected.kinds == {"string"})
                self._told = 0 if is_string and tag.quoted is not False and tag.name not in self._arguments else None
            elif tag.kind in (END_CALL, END_BLOCK):
                self._end_call(whole=True)

    def _in_value(self, key: Tag, tag: Tag) -> None:
        if tag.source == "\n" and self._format.pads_values and self._source[-1] is key.source:
            self._source.append("\n")
            return
        if self._kinds and tag.kind in (*ENDS, BLOCK) and tag.kind <= self._kinds[-1]:
            last = max(i for i, own in enumerate(self._held) if own.kind != SPACE) + 1
            self._held, spaces = self._held[:last], self._held[last:]
            self._keep("")
            self._held = spaces
        kinds, may_count = self._kinds, not key.certain
        if may_count and tag.kind == CALL and BLOCK in kinds:  # the next call has begun
            start = next(i for i, own in enumerate(self._held) if own.kind == BLOCK)
            self._held, opening, whole = self._held[:start], self._held[start:], kinds[0] != BLOCK
            self._end_value(key)
            self._end_call(whole=whole)
            for own in (*opening, tag):
                self._in_prose(own)
        elif tag.certain or (may_count and self._ends_value(key, tag)):
            self._end_value(key, closed=tag.kind == END_VALUE)
            self._take(tag)
        elif tag.kind in (SPACE, *ENDS) or (may_count and tag.kind == BLOCK):
            self._hold(tag)
        else:
            self._keep(tag.source)

    def _ends_value(self, key: Tag, tag: Tag) -> bool:
        if tag.kind == VALUE and not self._kinds:  # with no end before it, it must name an argument that is due
            names = self._toolbox.expected(self._name or "").names
            return tag.name not in (key.name, *self._arguments) and (tag.name in names or not names)
        follows = {VALUE: self._kinds == [END_VALUE], END_BLOCK: True, CALL: END_CALL in self._kinds}
        return END_VALUE in self._kinds and follows.get(tag.kind, False)

    def _keep(self, text: str) -> None:
        """What was held is part of the value."""
        self._value.append(text := "".join([*self._release(), text]))
        self._source.append(text)

    def _end_value(self, key: Tag, *, closed: bool = False) -> None:
        first = next((i for i, tag in enumerate(self._held) if tag.kind != SPACE), len(self._held))
        space = "".join(tag.source for tag in self._held[:first])
        if not (closed := closed or self._kinds[:1] == [END_VALUE]) or self._format.pads_values:
            space = space[:-1] if space.endswith("\n") else space * closed
        self._mended |= not closed
        text, expected = self._toolbox.unmark("".join(self._value) + space), self._toolbox.expected(self._name or "")
        is_strict, expected = self._toolbox.tools.get(self._name or "", {}).get("strict"), expected.at(key.name)
        # A strict tool's grammar asks for JSON wherever a string is not free.
        quoted = False if key.quoted is None and is_strict and not expected.takes_any_string else key.quoted
        self._arguments[key.name], self._key = expected.read(text, quoted=quoted), None
        self._source += self._release()

    def _end_call(self, *, whole: bool) -> None:
        call = ToolCall(self._name or "", self._arguments) if whole else None
        if self._json:
            self._source += self._json.characters
            call = self._json.call(self._toolbox, self._name) if whole else None
        self._pieces.append(Piece("".join(self._source), "call" if call else "broken", call, self._mended))
        self._mended = False
        self._name, self._arguments, self._key, self._json, self._after_call = None, {}, None, None, bool(call)
