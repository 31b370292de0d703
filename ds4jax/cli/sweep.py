"""Timing prefill and decode at a series of context lengths, by ds4-bench's method."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32

from converters import Ds4jaxError
from ds4jax.api.engine import Engine
from ds4jax.api.session import Session
from ds4jax.console import Wait
from ds4jax.experts.traffic import Traffic
from ds4jax.memory.pages import PAGE_TOKENS
from ds4jax.messages import Request
from ds4jax.options import DraftOptions, SamplingParams
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.sampler import BARRED
from ds4jax.runtime.work import Read, Write
from ds4jax.scheduler.grammar import mask_of
from ds4jax.scheduler.scheduler import Scheduler


def context_lengths(start: int, end: int, increment: int, factor: float) -> list[int]:
    """The last is always `end`."""
    lengths = [start]
    while (last := lengths[-1]) < end:
        lengths.append(min(end, max(last + 1, math.ceil(last * factor)) if factor > 1 else last + increment))
    return lengths


@dataclasses.dataclass(frozen=True)
class Measurement:
    context: int
    prefill_tokens: int
    prefill_seconds: float
    logits: Float32[np.ndarray, " vocab"]  # after the prefill
    decoded: list[int]
    step_seconds: list[float]  # for each of those
    snapshot_bytes: int
    traffic: tuple[Traffic, Traffic] | None = None  # of the prefill and of the decode, when streaming
    drafted: int = 0
    accepted: int = 0


class Script:
    """A grammar that allows only these tokens, and then any."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        return [mask_of([token]) for token in self._tokens[: 1 + len(drafts)]]

    def push(self, token: int) -> None:
        del self._tokens[:1]


@dataclasses.dataclass
class Sweep:
    """Compiles when it is made, and measures as it is iterated."""

    engine: Engine
    tokens: list[int]
    lengths: Sequence[int]
    drafts: DraftOptions | None = None
    decode: int = 0  # tokens at each length
    teacher_forced: bool = False
    forced_acceptance: float | None = None

    def __post_init__(self) -> None:
        start = time.perf_counter()
        self._runner = runner = ModelRunner(self.engine.loaded, 1, self.drafts)
        sizes = {size for count in np.diff([0, *self.lengths]).tolist() for _, size in runner.chunks.cut(count)}
        if self.decode and len(self.lengths) > 1:  # compiled later, these would cost the loop its command buffer
            with waiting("warming up") as wait:
                for work in wait.each([Write(0, 0, 0), Read(0, 0, 0)]):
                    runner.execute(work)
        runner.warm_up(sizes, decode=self.decode > 0, logits=True)
        self.compile_seconds = time.perf_counter() - start

    def _answer(self, length: int, logits: Float32[np.ndarray, " vocab"]) -> dict[str, Any]:
        """Feeds tokens from the slot's position on: the text's own, or the best that do not end the turn."""
        bias, script = dict.fromkeys(self.engine.tokenizer.stops, BARRED), self.tokens[length : length + self.decode]
        first = script[0] if self.teacher_forced else next(int(i) for i in np.argsort(-logits) if i not in bias)
        request = Request(
            [*self.tokens[:length], first],
            self.decode,
            sampling=SamplingParams(temperature=0),
            logit_bias={} if self.teacher_forced else bias,
            forced_acceptance=self.forced_acceptance,
        )
        scheduler, grammar = Scheduler(self._runner, ()), Script(script[1:]) if self.teacher_forced else None
        scheduler.waiting.append(sequence := scheduler.sequence(request, lambda _: None, grammar))  # type: ignore[arg-type]
        scheduler.slots.note(0, sequence.hashes, length)
        steps, last = list[float](), time.perf_counter()
        with Wait("decoding") as wait:
            while not sequence.finished:
                scheduler.step()
                if count := sequence.drawn - len(steps):  # the tokens of a step share its time
                    steps += [(-last + (last := time.perf_counter())) / count] * count
                wait(len(steps), self.decode)
        if sequence.finished.error:
            raise Ds4jaxError(f"at a context of {length:,}: {sequence.finished.error}")
        scheduler.step(pause=True)
        counts = {"drafted": sequence.drafted, "accepted": sequence.accepted}
        return counts | {"decoded": sequence.hashes.tokens[length:-1], "step_seconds": steps}

    def __iter__(self) -> Iterator[Measurement]:
        session, engine = Session(self._runner), self.engine
        for length in self.lengths:
            before, added, start = engine.traffic, self.tokens[session.position : length], time.perf_counter()
            logits = session.prefill(added).block_until_ready()
            seconds, frontier, between = time.perf_counter() - start, np.asarray(logits), engine.traffic
            if not np.isfinite(frontier).all():
                raise Ds4jaxError(f"the logits at a context of {length:,} are not finite")
            tail = 0, length // PAGE_TOKENS, length
            saved = self._runner.execute(Read(*tail)) if self.decode and length != self.lengths[-1] else None
            answer = self._answer(length, frontier) if self.decode else {"decoded": [], "step_seconds": []}
            if saved is not None:
                self._runner.execute(Write(*tail, saved))
            traffic = (between - before, after - between) if before and between and (after := engine.traffic) else None
            yield Measurement(
                length, len(added), seconds, frontier, snapshot_bytes=len(saved or b""), traffic=traffic, **answer
            )
