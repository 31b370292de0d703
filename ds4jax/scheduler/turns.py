"""Sharing the device among the answers in progress."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ds4jax.api.engine import Engine
from ds4jax.runtime.chunks import Chunks, padded
from ds4jax.runtime.faults import is_fatal
from ds4jax.scheduler.metrics import Counts
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.sequence import Answer, error_text
from ds4jax.scheduler.slots import Places
from ds4jax.scheduler.writer import Writer

MIN_SNAPSHOT_TOKENS = 32  # fewer are as quick to compute again
SNAPSHOT_INTERVAL = 8192  # in a long prompt; or four chunks, if that is less
SHARED_CHUNK_DIVISOR = 4  # a chunk is so much shorter while others wait for it
CHUNKS_PER_CARD = 4  # in a lone answer's turn, for each card but one: the cards overlap only within a turn


def _announced(answer: Answer, position: int, cuts: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for length, size in cuts:
        if answer.job.on_chunk:
            answer.job.on_chunk(position, length, size)
        yield length, size
        position += length


class Turns:
    """Chunks of prefill alternate with decode, and each gets half the time."""

    def __init__(self, engine: Engine, cache: PrefixCache, counts: Counts, *, raises_fatal: bool) -> None:
        self._runner, self._chunks, self._counts = engine._runner, engine._chunks, counts
        self._places = places = Places(engine._state_maker, engine._plan.parallel, engine._pages, cache)
        writer = functools.partial(Writer, self._runner, vocab=engine._vocab, ends=engine.tokenizer.stops)
        self._alone, self._together = writer(places.bench), writer(places.batch)
        self._owed_seconds, self._overtook = 0.0, False
        self._depth = max(1, CHUNKS_PER_CARD * (len(engine._plan.cards) - 1))
        self._size = 0  # of the chunk that is running
        self.healthy, self._raises_fatal = True, raises_fatal

    def compile(self) -> None:
        """Starts on all that a job can need, the most urgent first."""
        self._alone.compile()
        self._runner.prepare(self._places.bench.state, chunks=self._chunks.sizes, widths=())
        if self._places.batch.count > 1:
            self._together.compile()

    def take(self, active: list[Answer], waiting: Sequence[Answer], goes_on: Callable[[], bool]) -> None:
        """One chunk, or a few on several cards; or decode for as long as `goes_on` and the others allow."""
        reading = [answer for answer in active if answer.position != answer.goal]
        writing = [answer for answer in active if answer not in reading]
        involved, start = writing, time.perf_counter()
        try:
            if reading and (not writing or self._owed_seconds <= 0):
                involved = [self._next_reader(reading)]
                self._read(involved[0], [*active, *waiting], shared=len(active) > 1)
                self._owed_seconds = (time.perf_counter() - start) * bool(writing)
            else:
                deadline = start + (self._owed_seconds if reading else np.inf)
                self._owed_seconds = 0.0
                self._write(writing, lambda: goes_on() and time.perf_counter() < deadline, alone=len(active) == 1)
            self.healthy = True
        except Exception as error:
            self._recover(error, involved, active)

    def _next_reader(self, reading: list[Answer]) -> Answer:
        """The oldest, so that a prefix that several share is computed once; but every other turn, a short one."""
        left = {answer: answer.goal - self._places.reach(answer) for answer in reading}
        shortest = min(reading, key=left.__getitem__)
        self._overtook = not self._overtook and left[shortest] <= self._chunks.largest < left[reading[0]]
        return shortest if self._overtook else reading[0]

    def _read(self, answer: Answer, others: Sequence[Answer], *, shared: bool) -> None:
        places, runner, start, before = self._places, self._runner, time.perf_counter(), answer.position
        cached = answer.cached
        places.bring(answer)
        self._counts.cached_tokens += max(0, answer.cached - cached)
        if (position := answer.position or 0) != before:
            answer.tell_progress()
        if position == answer.goal:
            return
        worthy = (b for b in answer.job.boundaries if max(position + 1, answer.saved + MIN_SNAPSHOT_TOKENS) <= b)
        stop, chunks = min(answer.goal, next(worthy, answer.goal)), self._chunks
        if shared and not runner.streaming:  # where experts stream, a short chunk takes as long
            short = (size for size in chunks.sizes if size <= chunks.largest // SHARED_CHUNK_DIVISOR)
            chunks = Chunks(max(short, default=chunks.largest), streaming=False)
        cuts = list(itertools.islice(chunks.cut(stop - position), 1 if shared else self._depth))
        length, self._size = sum(length for length, _ in cuts), cuts[0][1]
        tokens, rest = (
            answer.hashes.tokens[position : position + length],
            answer.hashes.tokens[position + length : stop],
        )
        runner.prefetch(tokens, rest[: next(chunks.cut(len(rest)), (0, 0))[0]])
        inputs = padded(tokens, _announced(answer, position, cuts))
        for hidden, state in runner.prefill_each(places.bench.state, inputs):
            places.bench.state = state
            hidden.block_until_ready().delete()
        self._size = 0
        answer.position = position = position + length
        places.note(answer)
        overdue = position - answer.saved >= min(SNAPSHOT_INTERVAL, 4 * self._chunks.largest)
        if position == stop or (overdue and stop - position >= MIN_SNAPSHOT_TOKENS):
            self._snapshot(answer, others)
        self._counts.prefilled_tokens += length
        self._counts.prefill_seconds += time.perf_counter() - start
        answer.tell_progress()

    def _snapshot(self, answer: Answer, others: Sequence[Answer]) -> None:
        if (answer.position or 0) >= max(MIN_SNAPSHOT_TOKENS, answer.saved + 1):
            self._places.snapshot(answer, others)

    def _write(self, writing: list[Answer], goes_on: Callable[[], bool], *, alone: bool) -> None:
        places, counts = self._places, self._counts
        drawn, counted_at = sum(answer.drawn for answer in writing), time.perf_counter()

        def count() -> None:
            nonlocal drawn, counted_at
            now, total = time.perf_counter(), sum(answer.drawn for answer in writing)
            counts.decoded_tokens += total - drawn
            counts.decode_seconds += now - counted_at
            drawn, counted_at = total, now

        if alone:
            places.bring(writing[0])
        elif any(places.of(answer)[0] is places.bench for answer in writing):
            places.clear_bench()
        rows = {places.of(answer)[1]: answer for answer in writing}
        try:
            broken = (self._alone if alone else self._together).run(rows, lambda: count() or goes_on())  # type: ignore
        finally:
            count()
        for answer in writing:
            places.note(answer)
        for answer in broken:
            places.distrust(answer)
            if answer.retried or answer.fresh or not answer.cached:
                answer.end("failed", f"the logits for token {answer.drawn + 1} of the answer are not finite")
            answer.retried, answer.cached = True, 0

    def _recover(self, error: Exception, involved: list[Answer], active: list[Answer]) -> None:
        """The states are lost. Each answer computes its own again, and one that meets two faults in a row fails."""
        if is_fatal(error):
            self.healthy = False
            if self._raises_fatal:
                raise error
        self._places.reset()
        for answer in active:
            answer.position, answer.saved = None, 0
        if not self._chunks.shrink(error, self._size):
            for answer in involved:
                if answer.retried:
                    answer.end("failed", error_text(error))
                elif answer.cached and not answer.fresh:
                    self._places.distrust(answer)
                answer.retried = True
        self._size = 0
        for answer in active:
            answer.cached *= bool(answer.fresh)

    def finish(self, answer: Answer, active: list[Answer], waiting: Sequence[Answer]) -> None:
        """Keeps what the next turn, or a client that tries again, can go on from."""
        assert answer.ended
        try:
            if answer.ended.reason in ("stop", "length") or (answer.ended.reason == "cancelled" and not answer.fresh):
                self._snapshot(answer, [*active, *waiting])
        except Exception as error:
            self._recover(error, [], active)
        self._places.leave(answer)
