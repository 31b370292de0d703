"""A job in the front, which keeps all that another worker would need to go on with it."""

import base64
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ds4jax.messages import Finished, Job, Progress, Report, Timings, Token
from ds4jax.runtime.bursts import MAX_BURST, QUEUED_BURST
from ds4jax.scheduler.sequence import error_text

# A fault lies less far than this past the last token that was reported.
CLEARANCE_TOKENS = max(3 * QUEUED_BURST, MAX_BURST + 1)


class Suspicion(NamedTuple):
    strikes: float
    position: int  # of the latest


@dataclasses.dataclass(eq=False)
class Task:
    number: int
    job: Job  # with a seed
    report: Callable[[Report], None]
    fingerprint: str
    suspicion: Suspicion | None

    limit: int | None = None  # on the answer's length, while it is with a worker
    runs: int = 0
    position: int = 0  # the furthest that any run has reached
    chunk: dict[str, int] | None = None  # the one being computed
    cancelled: bool = False
    error: str = ""  # in its guide or listener

    def __post_init__(self) -> None:
        self.answered, self._pushed = list(self.job.answered), len(self.job.answered)
        self._times = [time.perf_counter()]  # of its coming, its start, and its first token

    @property
    def is_past_suspicion(self) -> bool:
        return self.suspicion is None or self.position >= self.suspicion.position + CLEARANCE_TOKENS

    def begin_run(self) -> dict[str, Any]:
        """Returns the job for the worker. A suspect's is cut short where it is cleared, to let the next have a turn."""
        job, self.limit, self.runs = self.job, self.job.max_tokens, self.runs + 1
        if self.suspicion:
            doubtful = max(len(self.answered), self.suspicion.position - len(job.prompt))
            self.limit = min(job.max_tokens, doubtful + CLEARANCE_TOKENS)
        return {
            "prompt": job.prompt,
            "answered": self.answered.copy(),
            "max_tokens": self.limit,
            "boundaries": list(job.boundaries),
            "filters": dataclasses.asdict(job.filters),
            "seed": job.seed,
            "top_logprobs": job.top_logprobs,
            "guided": job.guide is not None,
        }

    def advance(self, report: Progress | Token) -> None:
        self.chunk = None
        if len(self._times) == 1 or (isinstance(report, Token) and len(self._times) == 2):
            self._times.append(time.perf_counter())
        if isinstance(report, Token):
            self.answered.append(report.token)
            self.position = len(self.job.prompt) + len(self.answered)
        elif self.answered:
            return  # a prefill that resumes an answer is no news to its client
        else:
            self.position = max(self.position, report.done)
        try:
            if not self.error:
                self.report(report)
        except Exception as error:
            self.error = error_text(error)

    def leeway(self) -> tuple[tuple[int, str] | None, int | None, int | None]:
        """For the wire."""
        assert self.job.guide
        try:
            for token in self.answered[self._pushed :]:
                self.job.guide.push(token)
            self._pushed = len(self.answered)
            allowed, tokens, until = self.job.guide.leeway()
        except Exception as error:
            self.error = error_text(error)
            return None, 0, None
        mask = None if allowed is None else (len(allowed), base64.b64encode(np.packbits(allowed).data).decode())
        return mask, tokens, until

    def end(self, ended: Finished) -> None:
        if self.runs != 1 or not any(ended.timings):  # no one worker saw it all
            ended = ended._replace(timings=Timings(*np.diff([*self._times, time.perf_counter()]).tolist()))
        with contextlib.suppress(Exception):  # nobody is left to tell
            self.report(ended._replace(reason="failed", error=self.error) if self.error else ended)

    def facts(self) -> dict[str, Any]:
        """With nothing of what it says."""
        return {
            "prompt_tokens": len(self.job.prompt),
            "answer_tokens": len(self.answered),
            "max_tokens": self.job.max_tokens,
            "position": self.position,
            "chunk": self.chunk,
            "with_worker": self.limit is not None,
            "guided": self.job.guide is not None,
            "earlier_strikes": self.suspicion.strikes if self.suspicion else 0,
        }
