"""A job while it is being done."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Iterator
from typing import Literal

import numpy as np
from jaxtyping import Float32

from converters import Ds4jaxError
from ds4jax.messages import Finished, Job, Leeway, Progress, Report, Timings, Token
from ds4jax.runtime.sampler import seed_key
from ds4jax.scheduler.block_hashes import BlockHashes


def error_text(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, Ds4jaxError) else f"{type(error).__name__}: {line}"


def _with_probabilities(token: int, logits: Float32[np.ndarray, " vocab"], count: int) -> Token:
    logs = logits - logits.max()
    logs -= np.log(np.exp(logs).sum())
    best = np.argpartition(-logs, min(count, logs.size - 1))[:count].tolist()
    return Token(token, float(logs[token]), sorted(((i, float(logs[i])) for i in best), key=lambda pair: -pair[1]))


@dataclasses.dataclass(eq=False)
class Answer:
    """Its last token is never in its state: feeding that gives the next. So a prompt's last token is a decode step."""

    job: Job
    report: Callable[[Report], None]
    hashes: BlockHashes  # the prompt, and the answer so far
    ends: Collection[int]  # tokens that end a turn

    seat: int = 0  # its row in the batch
    position: int | None = None  # the tokens in its state, if it has one
    cached: int = 0  # of those, the prompt's that were not computed for it
    saved: int = 0  # the position of its latest snapshot
    retried: bool = False  # after a fault, and until its next token
    cancelled: bool = False
    ended: Finished | None = None

    def __post_init__(self) -> None:
        self.key, self.key_draws = seed_key(self.job.seed), 0  # for the draw after so many
        self._times = [time.perf_counter()]  # of its coming, its start, and its first token

    @property
    def drawn(self) -> int:
        return len(self.hashes.tokens) - len(self.job.prompt)

    @property
    def fresh(self) -> int:
        """Tokens drawn here, and not before the job was resumed."""
        return self.drawn - len(self.job.answered)

    @property
    def goal(self) -> int:
        """The position from which it can decode."""
        return len(self.hashes.tokens) - 1

    def start(self) -> None:
        self._times.append(time.perf_counter())

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """What goes wrong in a job's guide or listener ends that job, and no other."""
        try:
            yield
        except Exception as error:
            self.end("failed", error_text(error))

    def tell_progress(self) -> None:
        if not self.ended and not self.fresh:
            with self._alone():
                self.report(Progress(self.position or 0, self.cached))

    def leeway(self) -> Leeway:
        """With its `tokens` set, and 0 if the answer has ended or must wait for its guide."""
        if self.cancelled:
            self.end("cancelled")
        if not self.ended:
            with self._alone():
                leeway = self.job.guide.leeway() if self.job.guide else Leeway()
                watched = leeway.allowed is not None or self.job.top_logprobs is not None
                most = 1 if watched else self.job.max_tokens - self.drawn
                return leeway._replace(tokens=most if leeway.tokens is None else min(most, leeway.tokens))
        return Leeway(tokens=0)

    def take(self, token: int, logits: Callable[[], Float32[np.ndarray, " vocab"]]) -> None:
        """Tokens that come after a cancellation are kept, since the state holds them, but are not reported."""
        self.hashes.tokens.append(token)
        self.position, self.retried = self.goal, False
        if self.fresh == 1:
            self._times.append(time.perf_counter())
        if self.ended:
            return
        with self._alone():
            count = self.job.top_logprobs
            self.report(Token(token) if count is None else _with_probabilities(token, logits(), count))
            if token in self.ends:
                self.end("stop")
            elif self.cancelled:
                self.end("cancelled")
            elif self.drawn >= self.job.max_tokens:
                self.end("length")
            elif self.job.guide:
                self.job.guide.push(token)

    def end(self, reason: Literal["stop", "length", "cancelled", "failed"], error: str = "") -> None:
        if not self.ended:
            self.ended = Finished(reason, Timings(*np.diff([*self._times, time.perf_counter()]).tolist()), error)
            with contextlib.suppress(Exception):  # nobody is left to tell
                self.report(self.ended)
