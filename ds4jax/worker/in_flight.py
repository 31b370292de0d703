"""The jobs that have not ended: which go to the worker, and which are to blame when it dies.

Every job that was running at a fault gets a strike, and is a *suspect* until it has got past that point. Suspects run
one at a time, with all else held back. One that gets its second strike so is refused.
"""

import hashlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from converters import Ds4jaxError
from ds4jax.messages import Busy, Finished, Job, Progress, Report, Timings, Token
from ds4jax.worker.channel import Message
from ds4jax.worker.tracked import Suspicion, Task

MAX_STRIKES = 2
REMEMBERED_REQUESTS, REMEMBERED_SECONDS = 256, 3600
REFUSAL = "this request made the engine fail twice, and is refused"

type Send = Callable[..., None]


def _fingerprint(job: Job) -> str:
    """Of a job as it came, perhaps with no seed."""
    settings = repr((job.max_tokens, job.filters, job.seed, job.top_logprobs, job.guide is None))
    return hashlib.blake2b(settings.encode() + np.array(job.prompt, "<i4").tobytes()).hexdigest()


class Ledger:
    """Any thread may `admit` and `count`. The rest is for the supervisor's."""

    def __init__(self, *, queue: int, context: int, vocab: int, stops: Collection[int], seats: int) -> None:
        self.seats, self._queue, self._limits, self._stops = seats, queue, {"context": context, "vocab": vocab}, stops
        self._lock, self._numbers, self._closed = threading.Lock(), itertools.count(), ""
        self._tasks: dict[int, Task] = {}  # the oldest first
        self._remembered: dict[str, tuple[Suspicion, float]] = {}  # with the time, and the oldest first

    @property
    def tasks(self) -> list[Task]:
        with self._lock:
            return list(self._tasks.values())

    @property
    def sent(self) -> list[Task]:
        return [task for task in self.tasks if task.limit is not None]

    def admit(self, job: Job, report: Callable[[Report], None]) -> int:
        checked, fingerprint = job.checked(**self._limits), _fingerprint(job)
        with self._lock:
            suspicion, since = self._remembered.get(fingerprint, (None, 0.0))
            suspicion = suspicion if time.monotonic() < since + REMEMBERED_SECONDS else None
            if self._closed or (suspicion and suspicion.strikes == math.inf):
                raise Ds4jaxError(self._closed or REFUSAL)
            if sum(not task.cancelled for task in self._tasks.values()) >= (capacity := self.seats + self._queue):
                raise Busy(f"{capacity} requests are running or waiting already")
            number = next(self._numbers)
            self._tasks[number] = Task(number, checked, report, fingerprint, suspicion)
        return number

    def count(self) -> tuple[int, int]:
        """Those running, and those waiting."""
        tasks = [task for task in self.tasks if not task.cancelled]
        running = min(self.seats, sum(task.limit is not None for task in tasks))
        return running, len(tasks) - running

    def mark_cancelled(self, number: int) -> None:
        """From any thread: its place in the queue is free at once."""
        if task := self._tasks.get(number):
            task.cancelled = True

    def cancel(self, number: int, send: Send) -> None:
        if task := self._tasks.get(number):
            task.cancelled = True
            if task.limit is None:
                self._end(task, Finished("cancelled"))
            else:
                send("cancel", number)

    def dispatch(self, send: Send) -> None:
        tasks = self.tasks
        if suspects := [task for task in tasks if task.suspicion]:
            tasks = [] if self.sent else suspects[:1]
        for task in tasks:
            if task.limit is None and not task.cancelled:
                send("submit", task.number, task.begin_run())

    def hear(self, message: Message, send: Send) -> None:
        name, number, *values = message
        if not (task := self._tasks.get(number)):
            return
        match name:
            case "chunk":
                task.chunk = dict(zip(("position", "length", "size"), values, strict=True))
            case "progress":
                task.advance(Progress(*values))
            case "drawn":
                task.advance(Token(values[0], values[1], tuple(map(tuple, values[2]))))
            case "ask":
                send("leeway", number, *task.leeway())
            case "ended":
                self._end_run(task, Finished(values[0], Timings(*values[1]), values[2]))
        if task.error and not task.cancelled:
            self.cancel(number, send)

    def _end_run(self, task: Task, ended: Finished) -> None:
        task.limit = None
        if ended.reason in ("stop", "length") or task.is_past_suspicion:
            task.suspicion = None
        if ended.reason != "length" or len(task.answered) == task.job.max_tokens:
            self._end(task, ended)
        elif task.cancelled:
            self._end(task, Finished("cancelled"))

    def _end(self, task: Task, ended: Finished) -> None:
        with self._lock:
            del self._tasks[task.number]
            if ended.reason in ("stop", "length"):
                self._remembered.pop(task.fingerprint, None)
            # Strikes outlast a client that gives up on a stall and tries again.
            if task.suspicion and task.suspicion.strikes >= 1:
                self._remembered[task.fingerprint] = task.suspicion, time.monotonic()
            if len(self._remembered) > REMEMBERED_REQUESTS:
                del self._remembered[next(iter(self._remembered))]
        task.end(ended)

    def take_back(self, cause: str, strike: float) -> int:
        """After the worker's death. Returns the number of jobs refused."""
        sent, refused = self.sent, 0
        for place, task in enumerate(sent):
            task.limit = task.chunk = None
            if task.answered and task.answered[-1] in self._stops:  # only its end was lost
                self._end_run(task, Finished("stop"))
                continue
            if len(task.answered) == task.job.max_tokens:
                self._end_run(task, Finished("length"))
                continue
            if strike and place < self.seats:
                earlier = task.suspicion.strikes if task.suspicion and not task.is_past_suspicion else 0
                task.suspicion = Suspicion(earlier + strike, task.position)
            if task.suspicion and task.suspicion.strikes >= MAX_STRIKES:
                task.suspicion, refused = Suspicion(math.inf, 0), refused + 1
                self._end(task, Finished("failed", error=f"{REFUSAL}: {cause}"))
            elif task.cancelled:
                self._end(task, Finished("cancelled"))
        return refused

    def close(self, reason: str) -> None:
        """Takes no more jobs."""
        with self._lock:
            self._closed = self._closed or reason

    def fail_all(self) -> None:
        """After `close`."""
        for task in self.tasks:
            self._end(task, Finished("cancelled") if task.cancelled else Finished("failed", error=self._closed))

    def facts(self) -> list[dict[str, Any]]:
        return [task.facts() for task in self.tasks]
