"""A `Backend` with no model, which answers from a script.

backend = ScriptedBackend(tokenizer, chat, "Hello.", "hmm</think>Goodbye.")
events = collect(Service(backend, tokenizer, chat), ChatRequest(messages))
"""

import collections
import itertools
import queue
import threading
import time

import numpy as np

from ds4jax.chat.requests import Finish
from ds4jax.messages import Busy, Finished, Progress, Timings, Token
from ds4jax.scheduler.grammar import Grammars


class ScriptedBackend:
    """Each request takes the next of `answers`, and the last one serves all later ones.

    An answer is text (in which added tokens count), a list of tokens, an exception to fail with, or a function from
    the request to one of those. The turn ends after it. Where a grammar bars the next token, the longest allowed
    start of the script's text is drawn; failing that, the end of the turn or the lowest allowed token, and the script
    waits.
    """

    def __init__(self, tokenizer, chat, *answers, context=4096, token_seconds=0.0, capacity=64):
        self.tokenizer, self.context, self.token_seconds, self.capacity = tokenizer, context, token_seconds, capacity
        self.answers = collections.deque(answers or [""])
        self.requests, self.grammars = [], Grammars(tokenizer, chat.calls)
        self.sequences = []  # each ended request's prompt and answer: what a later prompt finds cached
        self.masks = 0  # tokens drawn under one
        self._lock = threading.Lock()
        self._running = 0

    def submit(self, *pairs):
        return [self.submit_one(*pair) for pair in pairs]

    def submit_one(self, request, report):
        assert 0 < len(request.prompt) < self.context and 0 < request.max_tokens <= self.context - len(request.prompt)
        with self._lock:
            if self._running >= self.capacity:
                raise Busy("the queue is full")
            self._running += 1
            self.requests.append(request)
            answer = self.answers.popleft() if len(self.answers) > 1 else self.answers[0]
        cancelled = threading.Event()
        threading.Thread(target=self._run, args=(request, answer, report, cancelled), daemon=True).start()
        return cancelled.set

    def close(self):
        pass

    def _run(self, request, answer, report, cancelled):
        prompt, drawn, began, error = list(request.prompt), [], time.perf_counter(), ""
        cached = max((shared_length(prompt[:-1], other) for other in self.sequences[-8:]), default=0)
        report(Progress(cached, cached))
        report(Progress(len(prompt), cached))
        prefilled = time.perf_counter()
        try:
            reason = self._decode(request, answer(request) if callable(answer) else answer, report, cancelled, drawn)
        except Exception as failure:
            reason, error = "failed", str(failure) or repr(failure)
        with self._lock:
            self.sequences.append(prompt + drawn)
            self._running -= 1
        report(Finished(reason, Timings(0.0, prefilled - began, time.perf_counter() - prefilled), error))

    def _decode(self, request, answer, report, cancelled, drawn):
        if isinstance(answer, Exception):
            raise answer
        script = collections.deque(self.tokenizer.encode(answer, special=True) if isinstance(answer, str) else answer)
        for token in self._tokens(script, request.constraint and self.grammars.start(request.constraint)):
            if cancelled.wait(self.token_seconds):
                return "cancelled"
            top = [((token + i) % self.tokenizer.size, -0.25 - i) for i in range(request.top_logprobs or 0)]
            report(Token(token) if request.top_logprobs is None else Token(token, -0.25, top))
            if token in self.tokenizer.stops:
                return "stop"
            drawn.append(token)
            if len(drawn) == request.max_tokens:
                return "length"

    def _tokens(self, script, grammar):
        while True:
            mask = grammar.mask() if grammar else None
            self.masks += mask is not None
            yield (token := self._draw(script, mask and unpacked(mask, self.tokenizer.size)))
            if grammar:
                grammar.push(token)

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


def unpacked(mask, size):
    return np.unpackbits(np.frombuffer(mask.ljust(size // 8 + 1, b"\0"), np.uint8), count=size, bitorder="little")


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
