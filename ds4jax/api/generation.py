"""An answer, from its tokens to its text."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

from converters import Ds4jaxError
from ds4jax.api.decoding import Decoding
from ds4jax.api.session import Session
from ds4jax.runtime.drafters.passes import Speculation
from ds4jax.runtime.sampler import NOT_FINITE, Sampler
from ds4jax.text import StopStrings, Tokenizer


class Generation(Iterator[str]):
    """An answer, as pieces of text. Its attributes fill in as it is read."""

    def __init__(
        self,
        session: Session,
        prompt: list[int],
        sampler: Sampler,
        tokenizer: Tokenizer,
        stops: StopStrings,
        speculation: Speculation | None = None,
        *,
        max_tokens: int,
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []  # with the one that ended the turn
        self.finish_reason: Literal["stop", "length"] | None = None
        self.compile_seconds = self.prefill_seconds = self.decode_seconds = 0.0
        self.drafted = self.accepted = 0  # drafts that were checked, and those of them that were right
        if speculation:
            tokens = self._speculated(speculation, session, sampler, max_tokens)
        else:
            tokens = self._tokens(session, sampler, max_tokens)
        self._pieces = filter(None, self._text(self._timed(tokens if max_tokens else ()), tokenizer, stops))

    def __next__(self) -> str:
        return next(self._pieces)

    def _tokens(self, session: Session, sampler: Sampler, count: int) -> Iterator[int]:
        start, decoding = time.perf_counter(), Decoding(session, sampler.chooser)
        decoding.compile([len(self.prompt_tokens)], decode=count > 1)
        self.compile_seconds = (compiled := time.perf_counter()) - start
        logits = session.prefill(self.prompt_tokens).block_until_ready()
        self.prefill_seconds = time.perf_counter() - compiled
        for verdicts in decoding.verdicts(logits, count - 1):
            yield from verdicts

    def _speculated(self, speculation: Speculation, session: Session, sampler: Sampler, count: int) -> Iterator[int]:
        start = time.perf_counter()
        speculation.compile(session, sampler, self.prompt_tokens, decode=count > 1)
        self.compile_seconds = (compiled := time.perf_counter()) - start
        speculation.prefill(session, sampler, self.prompt_tokens)
        self.prefill_seconds = time.perf_counter() - compiled
        for token in speculation.tokens(count, session._runner.queues):
            self.drafted, self.accepted = speculation.drafted, speculation.accepted
            yield token

    def _timed(self, tokens: Iterable[int]) -> Iterator[int]:
        first_at = None
        for token in tokens:
            if token == NOT_FINITE:
                raise Ds4jaxError(f"the logits for token {len(self.tokens) + 1} of the answer are not finite")
            first_at = first_at or time.perf_counter()
            self.decode_seconds = time.perf_counter() - first_at
            yield token

    def _text(self, tokens: Iterator[int], tokenizer: Tokenizer, stops: StopStrings) -> Iterator[str]:
        stream, ended = tokenizer.stream(), False
        for token in tokens:
            self.tokens.append(token)
            ended = token in tokenizer.stops
            yield stops.push(stream.push(token))
            if ended or stops.stopped:
                break
        rest = "" if stops.stopped else stops.push(stream.flush()) + stops.flush()
        self.finish_reason = "stop" if ended or stops.stopped else "length"
        yield rest
