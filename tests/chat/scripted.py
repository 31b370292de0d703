"""A `Backend` with no model, which answers from a script.

backend = ScriptedBackend(tokenizer, "Hello.", "hmm</think>Goodbye.")
events = collect(Service(backend, tokenizer, chat), ChatRequest(messages))
"""

import collections
import itertools
import queue
import threading
import time

import numpy as np

from ds4jax.chat.requests import Finish
from ds4jax.messages import ON_DEVICE, Busy, Finished, Progress, Status, Timings, Token


class ScriptedBackend:
    """Each job takes the next of `answers`, and the last one serves all later jobs.

    An answer is text (in which added tokens count), a list of tokens, an exception to fail with, or a function from
    the job to one of those. The turn ends after it. Where a guide bars the next token, the longest allowed start of
    the script's text is drawn; failing that, the end of the turn or the lowest allowed token, and the script waits.
    """

    def __init__(self, tokenizer, *answers, context=4096, token_seconds=0.0, capacity=64):
        self.tokenizer, self.context, self.token_seconds, self.capacity = tokenizer, context, token_seconds, capacity
        self.answers = collections.deque(answers or [""])
        self.jobs = []
        self.sequences = []  # each ended job's prompt and answer: what a later prompt finds cached
        self.masks = 0  # tokens drawn under one
        self._lock = threading.Lock()
        self._running = self._prefilled = self._cached = self._decoded = 0

    def submit(self, job, report):
        assert 0 < len(job.prompt) < self.context and 0 < job.max_tokens <= self.context - len(job.prompt)
        with self._lock:
            if self._running >= self.capacity:
                raise Busy("the queue is full")
            self._running += 1
            self.jobs.append(job)
            answer = self.answers.popleft() if len(self.answers) > 1 else self.answers[0]
        cancelled = threading.Event()
        threading.Thread(target=self._run, args=(job, answer, report, cancelled), daemon=True).start()
        return cancelled.set

    def status(self):
        memory = {"ram": {"weights": 0}, "disk": {}}
        return Status(True, self._running, 0, self._prefilled, self._cached, self._decoded, 0.0, 0.0, memory, {})

    def expert_map(self):
        return np.full((2, 4), ON_DEVICE, np.uint8)

    def _run(self, job, answer, report, cancelled):
        prompt, drawn, began, error = list(job.prompt), [], time.perf_counter(), ""
        cached = max((shared_length(prompt[:-1], other) for other in self.sequences[-8:]), default=0)
        report(Progress(cached, cached))
        report(Progress(len(prompt), cached))
        prefilled = time.perf_counter()
        try:
            reason = self._decode(job, answer(job) if callable(answer) else answer, report, cancelled, drawn)
        except Exception as failure:
            reason, error = "failed", str(failure) or repr(failure)
        with self._lock:
            self.sequences.append(prompt + drawn)
            self._running -= 1
            self._prefilled += len(prompt) - cached
            self._cached += cached
            self._decoded += len(drawn)
        report(Finished(reason, Timings(0.0, prefilled - began, time.perf_counter() - prefilled), error))

    def _decode(self, job, answer, report, cancelled, drawn):
        if isinstance(answer, Exception):
            raise answer
        script = collections.deque(self.tokenizer.encode(answer, special=True) if isinstance(answer, str) else answer)
        for token in self._tokens(script, job.guide):
            if cancelled.wait(self.token_seconds):
                return "cancelled"
            top = [((token + i) % self.tokenizer.size, -0.25 - i) for i in range(job.top_logprobs or 0)]
            report(Token(token) if job.top_logprobs is None else Token(token, -0.25, top))
            if token in self.tokenizer.stops:
                return "stop"
            drawn.append(token)
            if len(drawn) == job.max_tokens:
                return "length"

    def _tokens(self, script, guide):
        """Asks the guide no more often than a scheduler must."""
        while True:
            allowed, count, until = guide.leeway() if guide else (None, None, None)
            assert count is None or count > 0
            self.masks += allowed is not None
            count = count if allowed is None else 1
            while count != 0:
                yield (token := self._draw(script, allowed))
                if guide:
                    guide.push(token)
                count = 0 if token == until else count and count - 1

    def _draw(self, script, allowed):
        end = min(self.tokenizer.stops)
        if allowed is None or allowed[script[0] if script else end]:
            return script.popleft() if script else end
        text = self.tokenizer.decode(itertools.islice(script, 64), special=True)
        for length in range(min(len(text), 64), 0, -1):
            start = self.tokenizer.encode(text[:length], special=True)
            if len(start) == 1 and allowed[start[0]]:
                rest = self.tokenizer.decode(script, special=True)[length:]
                script.clear()
                script.extend(self.tokenizer.encode(rest, special=True))
                return start[0]
        return end if allowed[end] else int(allowed.argmax())


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def collect(replies, request):
    """Returns a reply's events."""
    events, arrived = [], queue.SimpleQueue()
    replies.start(request, arrived.put)
    while not events or not isinstance(events[-1], Finish):
        events.append(arrived.get(timeout=60))
    return events
