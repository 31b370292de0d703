"""An answer, from its tokens to its text."""

import collections
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from converters import Ds4jaxError
from ds4jax.api.exclusive import Exclusive, Uncopyable
from ds4jax.api.run import Run
from ds4jax.messages import Finished, Report, Request, Token, shared_boundaries
from ds4jax.options import DraftOptions
from ds4jax.runtime.loading import LoadedModel
from ds4jax.text import StopStrings, Tokenizer


class _Piece(NamedTuple):
    token: int
    text: str
    time: float
    drafted: int
    accepted: int


class Answer:
    """Turns tokens into text as they come, so that a stop string ends even an answer that is not being read."""

    run: Run
    index: int  # among the run's requests

    def __init__(self, request: Request, drafts: DraftOptions, tokenizer: Tokenizer, stops: StopStrings) -> None:
        self.request, self.drafts, self.ends = request, drafts, tokenizer.stops
        self.pieces, self.stops, self._stream = collections.deque[_Piece](), stops, tokenizer.stream()
        self.finished = None if request.max_tokens else Finished("length")

    def hear(self, report: Report) -> None:
        if isinstance(report, Finished):
            self.finished = self.finished or report
        elif isinstance(report, Token) and not self.finished:
            own, token = self.run.sequences[self.index], report.token
            text = self.stops.push(self._stream.push(token) + self.stops.stand_ins.get(token, ""))
            self.pieces.append(_Piece(token, text, time.perf_counter(), own.drafted, own.accepted))
            if self.stops.stopped:
                self.finished = Finished("stop")
                own.cancel()

    def rest(self) -> str:
        """What was held back, once it has finished."""
        return "" if self.stops.stopped else self.stops.push(self._stream.flush()) + self.stops.flush()


class Generation(Uncopyable, Iterator[str]):
    """An answer, as pieces of text. Its attributes fill in as it is read."""

    _instead = "keep its pieces, or its `tokens`"

    def __init__(self, answer: Answer) -> None:
        self.prompt_tokens = list(answer.request.prompt)
        self.tokens: list[int] = []  # with the one that ended the turn
        self.finish_reason: Literal["stop", "length"] | None = None
        self.compile_seconds = self.prefill_seconds = self.decode_seconds = 0.0
        self.drafted = self.accepted = 0  # drafts that were checked, and those of them that were right
        self._answer, self._exclusive = answer, Exclusive("the answer is being read by another thread")
        self._end = weakref.finalize(self, answer.run.drop, answer.index)
        self._end.atexit = False

    def __next__(self) -> str:
        with self._exclusive.take():
            try:
                while self._end.alive:
                    if text := self._read(self._answer):
                        return text
            except BaseException:
                self._end()
                raise
        raise StopIteration

    def _read(self, answer: Answer) -> str:
        if not self.tokens:
            answer.run.read(answer.index, lambda: answer.pieces or answer.finished)
        while not (answer.pieces or answer.finished):
            answer.run.step(answer.index)
        if answer.pieces:
            token, text, arrival, self.drafted, self.accepted = answer.pieces.popleft()
            self.tokens.append(token)
            self.compile_seconds, seconds = answer.run.compile_seconds, arrival - answer.run.started_at
            self.prefill_seconds = self.prefill_seconds or seconds
            self.decode_seconds = seconds - self.prefill_seconds
            return text
        assert answer.finished
        if answer.finished.error:
            raise Ds4jaxError(answer.finished.error)
        self._end()
        text = answer.rest()
        self.finish_reason = "stop" if answer.finished.reason == "stop" or answer.stops.stopped else "length"
        return text


def generations(model: LoadedModel, answers: Sequence[Answer]) -> list[Generation]:
    """They are decoded together, whichever is read."""
    shared = shared_boundaries([answer.request.prompt for answer in answers])
    requests = [(replace(x.request, boundaries=own), x.hear) for x, own in zip(answers, shared, strict=True)]
    run = Run(model, requests, model.plan.parallel if len(answers) > 1 else 1, answers[0].drafts, answers[0].ends)
    for index, answer in enumerate(answers):
        answer.run, answer.index = run, index
        if answer.finished:
            run.drop(index)
    return [Generation(answer) for answer in answers]
