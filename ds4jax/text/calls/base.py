"""What a call format provides.

Formats work on *marked* text, in which their one added token differs from plain text that spells the same: its first
character is a lone surrogate, which valid text never holds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ds4jax.text.messages import Tool, ToolCall
from ds4jax.text.values import to_json

MARK = "\ud800"
# With no bound, a model that wants to say something else writes white space for ever.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,64}"}


class Scanner(Protocol):
    """Cuts a block into calls."""

    closed: bool

    def push(self, character: str) -> str | None:
        """Takes the block from its opener on. Returns a call's text when that ends."""


class CallFormat(Protocol):
    marker: str  # the added token
    openers: Sequence[str]  # each begins a block
    lead: str  # what `write` puts before the first marker
    scanner: Callable[[], Scanner]
    raw_value: tuple[bytes, bytes] | None  # any text may follow the first, up to the second and a marker

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Returns the block that follows an answer's text."""

    def parse(self, text: str, tools: Sequence[Tool], unmark: Callable[[str], str]) -> ToolCall:
        """Raises `Ds4jaxError` if the call is broken. All that is not markup goes through `unmark`."""

    def grammar(self, tools: Sequence[Tool], *, several: bool) -> str:
        """Returns llguidance's Lark rules for a block, `calls`. The rule `marker` is supplied."""


def marked(marker: str) -> str:
    return MARK + marker[1:]


def json_rule(schema: Mapping[str, Any]) -> str:
    """Options of the client's own, which could turn checks off, are replaced."""
    return "%json " + to_json({**schema, "x-guidance": JSON_OPTIONS})
