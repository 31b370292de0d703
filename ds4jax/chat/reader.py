"""From an answer's tokens to reasoning, text and calls, as they come."""

import collections
import secrets
from collections.abc import Callable

from converters import Ds4jaxError
from ds4jax.chat.requests import Call, ChatRequest, Event, Logprob, Reasoning, Text
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.calls.base import MARK, Scanner, marked
from ds4jax.text.messages import MAX_TOOLS, Message, ToolCall
from ds4jax.text.stops import Finder
from ds4jax.text.values import to_json


class Reader:
    """The result does not depend on how the text is cut into tokens, and no text is scanned again as more comes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        request: ChatRequest,
        emit: Callable[[Event], None],
        *,
        thinking: bool,
    ) -> None:
        self._tokenizer, self._format, self._request, self._emit = tokenizer, chat.calls, request, emit
        may_call = bool(request.tools) and request.tool_choice != "none"
        self._openers = chat.calls.openers if may_call else ()
        self._marker = tokenizer.added.get(chat.calls.marker) if may_call else None
        self._end_of_reasoning = tokenizer.added.get(chat.end_of_reasoning or "")
        self._pads_reasoning, self._end_of_call = chat.pads_reasoning, tokenizer.added.get(chat.end_of_call or "")
        self._stream, self._opener, self.stops = tokenizer.stream(), Finder(self._openers), Finder(request.stop)
        self._block: Scanner | None = None
        self._draft: list[str] = []  # reasoning from an opener on: it is a call only if the turn ends with it
        self._after_block = False
        self._logprobs: collections.deque[tuple[int, Logprob]] = collections.deque()  # by where their text starts
        self._read = self._shown = 0  # characters of the answer
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self.calls: list[ToolCall] = []
        self.thinking = thinking
        self.faithful = True  # nothing was left out, and each added token was markup

    @property
    def message(self) -> Message:
        return Message("assistant", "".join(self._text), "".join(self._reasoning), self.calls)

    def push(self, token: int, logprob: Logprob | None = None) -> None:
        if self.thinking and token == self._end_of_reasoning:
            self._take(self._stream.flush())
            self._reason(self._opener.flush() + "".join(self._draft))
            self.thinking, self._draft, self._after_block = False, [], self._pads_reasoning
            return
        if logprob and not self.thinking and not self._block:
            self._logprobs.append((self._read, logprob))
        if token == self._marker:
            self._take(self._stream.flush() + marked(self._format.marker))
        else:
            ends_call = token == self._end_of_call and self._block is not None
            self.faithful &= ends_call or token not in self._tokenizer.added_ids
            self._take(self._stream.push(token))

    def finish(self, *, turn_ended: bool) -> None:
        self._take(self._stream.flush())
        if self._draft:
            self._settle_draft(turn_ended)
        if self.thinking:
            self._reason(self._opener.flush())
        else:
            self._say(self._opener.flush(), last=True)
        self.faithful &= not (self.thinking or self._block or self.stops.stopped)

    def _take(self, text: str) -> None:
        while text and not self.stops.stopped:
            if self._draft:
                self._draft.append(text)
                return
            text = self._in_block(self._block, text) if self._block else self._in_prose(text)

    def _in_prose(self, text: str) -> str:
        """Like `_in_block`, it returns the text that is left when its stretch ends."""
        if self._after_block:
            text = text.lstrip()
            self._after_block = not text
        if not self.thinking:
            if self._request.schema is not None and not self._read and not text.startswith(self._first_characters):
                self._opener = Finder(())  # The answer is JSON, and its strings may hold anything.
            self._read += len(text)
        before, opener = self._opener.push(text), self._opener
        if self.thinking:
            self._reason(before)
        else:
            self._say(before, last=opener.stopped)
        if opener.found is None:
            return ""
        self._opener = Finder(self._openers)
        if self.thinking:
            self._draft.append(opener.found)
            return opener.rest
        self._block, self._shown = self._format.scanner(), self._read
        self._logprobs.clear()
        return opener.found + opener.rest

    @property
    def _first_characters(self) -> tuple[str, ...]:
        return tuple(opener[0] for opener in self._openers)

    def _in_block(self, block: Scanner, text: str) -> str:
        for i, character in enumerate(text):
            if (call := block.push(character)) is not None:
                self._deliver(call)
            if block.closed:
                self._block, self._after_block = None, True
                return text[i + 1 :]
        return ""

    def _settle_draft(self, turn_ended: bool) -> None:
        draft, self._draft = "".join(self._draft), []
        _, start = min((-at - len(opener), at) for opener in self._openers if (at := draft.rfind(opener)) >= 0)
        block, rest = self._format.scanner(), iter(draft[start:])
        for character in rest:
            block.push(character)
            if block.closed:
                break
        is_call = turn_ended and not "".join(rest).strip()
        self._reason(draft[:start] if is_call else draft)
        if is_call:
            self.thinking, self._block = False, self._format.scanner()
            self._take(draft[start:])

    def _deliver(self, text: str) -> None:
        try:
            call = self._format.parse(text, self._request.tools, self._unmark)
        except Ds4jaxError:
            call = None
        # The grammar sees to these too, but not inside reasoning, nor after an opener in plain text.
        has_room = len(self.calls) < (MAX_TOOLS if self._request.parallel_calls else 1)
        if call and has_room and self._request.tool_name in (None, call.name):
            self.calls.append(call)
            self._emit(Call(f"call_{secrets.token_hex(12)}", call.name, to_json(call.arguments)))
        else:
            self.faithful = False

    def _reason(self, text: str) -> None:
        if text:
            self._reasoning.append(text := self._unmark(text))
            self._emit(Reasoning(text))

    def _say(self, text: str, *, last: bool) -> None:
        if text := self.stops.push(self._unmark(text)) + (self.stops.flush() if last else ""):
            self._text.append(text)
            self._shown += len(text)
            logprobs = []
            while self._logprobs and self._logprobs[0][0] < self._shown:
                logprobs.append(self._logprobs.popleft()[1])
            self._emit(Text(text, tuple(logprobs)))

    def _unmark(self, text: str) -> str:
        self.faithful &= MARK not in text
        return text.replace(MARK, self._format.marker[0])
