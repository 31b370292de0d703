"""From an answer's tokens to reasoning, text and calls, as they come."""

import collections
import itertools
from collections.abc import Callable, Iterable

from ds4jax.chat.calls import Calls
from ds4jax.chat.constraints import NO_RULES, Rules
from ds4jax.chat.requests import ChatRequest, Event, Logprob, Reasoning, Text
from ds4jax.text import ChatFormat, StopStrings, Tokenizer
from ds4jax.text.calls.base import MARK, Growth, Parser, Piece, Toolbox, marked
from ds4jax.text.messages import Message
from ds4jax.text.stops import STAND_IN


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
        rules: Rules = NO_RULES,
    ) -> None:
        self._tokenizer, self._format, self._request, self._emit = tokenizer, chat.calls, request, emit
        self._marker = tokenizer.added.get(chat.calls.marker) if request.tools else None
        self._end_of_reasoning = tokenizer.added.get(chat.end_of_reasoning or "")
        self._pads_reasoning, self._end_of_call = chat.pads_reasoning, tokenizer.added.get(chat.end_of_call or "")
        self._stream, self.stops = tokenizer.stream(), StopStrings(request.stop, tokenizer)
        # These stop it even in reasoning or a call.
        self._stop_tokens = {*request.stop_tokens, *(tokenizer.added.get(stop) for stop in request.stop)}
        self._parser, self._after_reasoning = self._new_parser(), False
        self._drafts: list[Piece] = []  # calls in reasoning: they count only if the turn ends with them
        self._enforced = request.tool_choice == "required"  # whether the grammar, if there is one, has taken over
        self._logprobs: collections.deque[tuple[int, Logprob]] = collections.deque()  # by where their text starts
        self._read = self._shown = 0  # characters of the answer
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self.calls, self._rules = Calls(request, rules, emit), rules
        self._withheld = 0  # calls that `tool_choice` forbade
        self.thinking = thinking
        self.faithful = True  # nothing was left out, and each added token was markup

    @property
    def message(self) -> Message:
        return Message("assistant", "".join(self._text), "".join(self._reasoning), self.calls.delivered)

    @property
    def warnings(self) -> list[str]:
        counts = {"broken calls": self.calls.broken, "calls left out, since tool_choice is none": self._withheld}
        return [*self._rules.warnings, *(f"{name}: {count}" for name, count in counts.items() if count)]

    def push(self, token: int, logprob: Logprob | None = None) -> None:
        if token in self._stop_tokens:
            self.finish(turn_ended=False)
            self.stops.found, self.faithful = self.stops.found or self._tokenizer.decode([token], special=True), False
        elif self.thinking and token == self._end_of_reasoning:
            self._end_part(turn_ended=False)
            self.thinking, self._parser, self._after_reasoning = False, self._new_parser(), self._pads_reasoning
        else:
            if logprob and not self.thinking:
                self._logprobs.append((self._read, logprob))
            if token == self._marker:
                self._enforced |= not self.thinking
                self._take(self._stream.flush() + marked(self._format.marker))
            else:
                self.faithful &= token not in self._tokenizer.added_ids or (
                    token == self._end_of_call and bool(self._parser)
                )
                self._take(self._stream.push(token) + self.stops.stand_ins.get(token, ""))

    def finish(self, *, turn_ended: bool) -> None:
        if not self.stops.stopped:
            self._end_part(turn_ended=turn_ended)
            self._say("", last=True)
        self.faithful &= not (self.thinking or self.stops.stopped or self.calls.broken or self._withheld)

    def _new_parser(self) -> Parser | None:
        return self._format.parser(Toolbox(self._request.tools, self._unmark)) if self._request.tools else None

    def _end_part(self, *, turn_ended: bool) -> None:
        self._take(self._stream.flush())
        self._route(self._parser.finish(turn_ended=turn_ended) if self._parser else ())
        drafts, self._drafts = self._drafts, []
        if turn_ended and drafts:
            self.thinking = self._enforced = False
            self._route(drafts)
        else:
            self._reason("".join(piece.source for piece in drafts))

    def _take(self, text: str) -> None:
        if self._after_reasoning:
            text = text.lstrip()
            self._after_reasoning = not text
        if not self.thinking:
            if self._request.schema is not None and not self._read and text[:1] not in ("", "<", "\n", MARK):
                self._parser = None  # The answer is JSON, and its strings may hold anything.
            self._read += len(text)
        self._route(self._parser.push(text) if self._parser else [Piece(text)])

    def _route(self, pieces: Iterable[Piece | Growth]) -> None:
        for is_prose, run in itertools.groupby(pieces, lambda x: isinstance(x, Piece) and x.kind == "prose"):
            for piece in [Piece("".join(x.source for x in run))] if is_prose else run:  # type: ignore[union-attr]
                if self.stops.stopped or (isinstance(piece, Piece) and not piece.source):
                    continue
                if not self.thinking:
                    self._answer(piece)
                elif isinstance(piece, Piece) and piece.kind in ("call", "markup"):
                    self._drafts.append(piece)
                elif isinstance(piece, Piece):
                    self._reason("".join(own.source for own in (*self._drafts, piece)))
                    self._drafts = []

    def _answer(self, piece: Piece | Growth) -> None:
        is_forbidden = self._request.tool_choice == "none"
        if isinstance(piece, Piece) and piece.kind == "prose":
            return self._say(piece.source, last=False)
        self._say("", last=True)
        if isinstance(piece, Growth):
            return None if is_forbidden else self.calls.grow(piece, enforced=self._enforced)
        if piece.kind != "markup":
            self._withheld += is_forbidden
            if not is_forbidden and not self.calls.end(piece.call, enforced=self._enforced and not piece.mended):
                return self._say(piece.source, last=False)
        self._shown += len(piece.source)
        self._due_logprobs()

    def _reason(self, text: str) -> None:
        if text := self._unmark(text):
            self._reasoning.append(text)
            self._emit(Reasoning(text))

    def _say(self, text: str, *, last: bool) -> None:
        self.faithful &= MARK not in text
        self._shown += len(STAND_IN.findall(text))
        if text := self.stops.push(text.replace(MARK, self._format.marker[0])) + (self.stops.flush() if last else ""):
            self._text.append(text)
            self._shown += len(text)
            self._emit(Text(text, self._due_logprobs()))

    def _due_logprobs(self) -> tuple[Logprob, ...]:
        due = []
        while self._logprobs and self._logprobs[0][0] < self._shown:
            due.append(self._logprobs.popleft()[1])
        return tuple(due)

    def _unmark(self, text: str) -> str:
        self.faithful &= MARK not in text
        return STAND_IN.sub("", text.replace(MARK, self._format.marker[0]))
