"""What a call format provides.

Formats work on *marked* text, in which their one added token differs from plain text that spells the same: its first
character is a lone surrogate, which valid text never holds.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ds4jax.text.arguments import Expected
from ds4jax.text.messages import Tool, ToolCall

MARK = "\ud800"


class Piece(NamedTuple):
    """The sources of an answer's pieces join to the answer."""

    source: str
    kind: Literal["prose", "markup", "call", "broken"] = "prose"
    call: ToolCall | None = None
    mended: bool = False  # a value had no end of its own, so a grammar took what followed for part of it


class Growth(NamedTuple):
    """More of a string, in a call that is not yet whole."""

    call: ToolCall  # with the arguments before it
    key: str
    text: str


class Parser(Protocol):
    """The result does not depend on how the text is cut, and no text is scanned again as more comes."""

    def push(self, text: str) -> list[Piece | Growth]: ...

    def finish(self, *, turn_ended: bool) -> list[Piece | Growth]:
        """A call that lacks only its closing tags is whole if the turn has ended, and not if it was cut off."""


class Toolbox:
    """What a parser knows of the request."""

    def __init__(self, tools: Sequence[Tool], unmark: Callable[[str], str]) -> None:
        """All that is not markup goes through `unmark`."""
        self.tools, self.unmark = {tool["name"]: tool for tool in tools}, unmark

    def name(self, written: str) -> str:
        """The declared tool that it plainly means, or else itself."""
        written = self.unmark(written)
        alike = [name for name in self.tools if name.casefold() == written.strip(" '\"").casefold()]
        return alike[0] if written not in self.tools and len(alike) == 1 else written

    def expected(self, name: str) -> Expected:
        root: Any = self.tools.get(name, {}).get("parameters")
        return Expected(root, root)


class CallFormat(Protocol):
    marker: str  # the added token
    lead: str  # what `write` puts before the first marker
    json_arguments: bool  # a call holds them as one JSON object, so its grammar takes the tool's whole schema
    plain_marker: str | None  # text that the model writes in its place
    raw_value: tuple[bytes, bytes] | None  # any text may follow the first, up to the second and a marker

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Returns the block that follows an answer's text."""

    def parser(self, toolbox: Toolbox) -> Parser: ...

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        """Returns llguidance's Lark rules for a block, `calls`. The rule `marker` is supplied.

        The arguments of `strict` tools follow their schemas. Raises `Ds4jaxError` if the markup cannot say that.
        """


def marked(marker: str) -> str:
    return MARK + marker[1:]
