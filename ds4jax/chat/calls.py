"""Passing a reply's calls on: whole, or as they come."""

import secrets
from collections.abc import Callable

from ds4jax.chat.constraints import Rules
from ds4jax.chat.requests import Arguments, Call, ChatRequest, Event
from ds4jax.text.calls.base import Growth
from ds4jax.text.messages import MAX_TOOLS, ToolCall
from ds4jax.text.values import to_json

LONG_STRING = 256  # characters. A call with none so long is sent whole, so it can still be shown as text if it breaks.


class Calls:
    def __init__(self, request: ChatRequest, rules: Rules, emit: Callable[[Event], None]) -> None:
        self._request, self._rules, self._emit = request, rules, emit
        self.delivered: list[ToolCall] = []
        self.broken = self.left_open = 0
        self._key: str | None = None  # of the string that is growing
        self._unsent: str | None = None  # that string, until it is long
        self._sent: list[str] = []  # of this call's arguments

    def _is_wanted(self, name: str) -> bool:
        """The grammar sees to this too, but not inside reasoning, nor after a slip."""
        has_room = len(self.delivered) < (MAX_TOOLS if self._request.parallel_calls else 1)
        return has_room and self._request.tool_name in (None, name)

    def _send(self, name: str, arguments: str, *, whole: bool) -> bool:
        """All of the arguments so far. Returns whether they begin with what has been sent."""
        if not arguments.startswith(sent := "".join(self._sent)):
            return False
        rest, self._sent = arguments[len(sent) :], [] if whole else [arguments]
        self._emit(Arguments(rest, whole=whole) if sent else Call(f"call_{secrets.token_hex(12)}", name, rest, whole))
        return True

    def grow(self, growth: Growth, *, enforced: bool) -> None:
        (name, arguments, _), key, text = growth
        is_safe = name in self._request.streamed_tools and (enforced or name not in self._rules.strict)
        if not is_safe or not self._is_wanted(name):
            return
        if key != self._key:
            self._key, self._unsent = key, ""
        if self._unsent is not None:
            self._unsent = text = self._unsent + text
            if len(text) < LONG_STRING or not self._send(name, to_json({**arguments, key: ""})[:-2], whole=False):
                return
            self._unsent = None
        self._sent.append(escaped := to_json(text)[1:-1])
        self._emit(Arguments(escaped, text))

    def end(self, call: ToolCall | None, *, enforced: bool) -> bool:
        """None is a broken one. Returns whether the client has had it, or some of it."""
        self._key = None
        is_good = call and self._is_wanted(call.name) and (enforced or self._rules.allow(call.name, call.arguments))
        if call and is_good and self._send(call.name, to_json(call.arguments), whole=True):
            self.delivered.append(call)
            return True
        was_sent, self._sent = bool(self._sent), []
        self.broken, self.left_open = self.broken + 1, self.left_open + was_sent
        return was_sent
