"""Decoding the answers in some rows together."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from ds4jax.runtime.bursts import MAX_BURST, Burst, burst_size, choose
from ds4jax.runtime.sampler import NOT_FINITE, Draws, SamplingParams
from ds4jax.runtime.split.pipeline import Runs
from ds4jax.scheduler.crew import IDLE, Crew, key_after
from ds4jax.scheduler.sequence import Answer
from ds4jax.scheduler.slots import Rows

POLL_SECONDS = 0.001  # while every row waits for its guide


class Writer:
    def __init__(self, runner: Runs, rows: Rows, vocab: int, ends: Collection[int]) -> None:
        self._runner, self._rows, self._vocab, self._size = runner, rows, vocab, 1
        self._ends = np.isin(np.arange(vocab), list(ends))

    def compile(self) -> None:
        """Starts to."""
        if self._runner.replays:
            self._runner.prepare_bursts(self._rows.state, self._burst(self._crew({})))
        else:
            self._runner.prepare(self._rows.state, chunks=(), widths=[1])

    def _crew(self, answers: Mapping[int, Answer]) -> Crew:
        """With every row halted."""
        shape = count, vocab = self._rows.count, self._vocab
        in_prompt, counts = np.zeros(shape, bool), np.zeros(shape, np.int32)
        token, keys, filters = np.zeros(count, np.int32), np.zeros((count, 2), np.uint32), [SamplingParams(0.0)] * count
        for row, answer in answers.items():
            if behind := answer.drawn - answer.key_draws:
                key = key_after(jax.device_put(answer.key, self._runner.device), behind)
                answer.key, answer.key_draws = np.asarray(key), answer.drawn
            in_prompt[row, answer.job.prompt] = True
            counts[row] = np.bincount(np.array(answer.hashes.tokens[len(answer.job.prompt) :], int), minlength=vocab)
            token[row], keys[row], filters[row] = answer.hashes.tokens[-1], answer.key, answer.job.filters
        kinds = [np.int32 if field.type is int else np.float32 for field in dataclasses.fields(SamplingParams)]
        columns = SamplingParams(*map(np.array, zip(*map(dataclasses.astuple, filters), strict=True), kinds))  # type: ignore
        # Where the choice is part of the model's program, that must serve every filter, or it would be compiled again.
        any_filter = self._runner.replays
        greedy, ranked = not any_filter and all(f.greedy for f in filters), any_filter or any(f.ranked for f in filters)
        draws = Draws(in_prompt, counts, keys, columns, greedy, ranked)  # type: ignore[arg-type]
        none = np.zeros(count, np.int32)
        crew = Crew(draws, token, none, none, np.ones(shape, bool), self._ends, np.zeros(shape, np.float32))  # type: ignore
        return jax.device_put(crew, self._runner.device)

    def _burst(self, crew: Crew) -> Burst:
        return Burst(crew.token[:, None], crew, np.full((MAX_BURST, self._rows.count), IDLE, np.int32))  # type: ignore

    def _steered(self, crew: Crew, answers: Mapping[int, Answer]) -> tuple[Crew, list[int]]:
        """Sets each row going. Also gives the steps that each answer may take."""
        remaining, until = np.zeros(self._rows.count, np.int32), np.full(self._rows.count, -1, np.int32)
        allowed = np.ones(crew.allowed.shape, bool)
        for row, answer in answers.items():
            mask, tokens, stop = answer.leeway()
            remaining[row], until[row] = tokens or 0, -1 if stop is None else stop
            if mask is not None:
                allowed[row, : len(mask)], allowed[row, len(mask) :] = mask[: self._vocab], False
        if not remaining.any():
            return crew, [0]
        controls = jax.device_put({"remaining": remaining, "until": until, "allowed": allowed}, self._runner.device)
        return crew._replace(**controls), remaining[list(answers)].tolist()

    def _launch(self, crew: Crew, steps: int) -> Burst:
        rows, burst = self._rows, self._burst(crew)
        if self._runner.replays:
            rows.state, burst = self._runner.burst(rows.state, burst, steps)
            return burst
        logits, rows.state = self._runner.decode(rows.state, burst.token, crew.lengths)
        token, verdicts, crew = choose(crew, logits)
        return Burst(token, crew, verdicts[None])

    def run(self, answers: Mapping[int, Answer], goes_on: Callable[[], bool]) -> list[Answer]:
        """Until an answer ends, or `goes_on` says no after a burst. Returns those whose logits were not finite.

        Where a call returns at once, a burst is queued while the one before it runs.
        """
        crew, broken = self._crew(answers), list[Answer]()
        size = self._size if all(answer.fresh for answer in answers.values()) else 1

        def is_wanted() -> bool:
            return not broken and not any(answer.ended for answer in answers.values()) and goes_on()

        while True:
            crew, allowances = self._steered(crew, answers)
            if not any(allowances):
                if not is_wanted():
                    return broken
                time.sleep(POLL_SECONDS)
                continue
            watched = min(allowances) <= 1  # a row needs the host after this step
            queued, start = collections.deque([self._launch(crew, 1 if watched else size)]), time.perf_counter()
            steady, wanted = self._runner.queues and not watched, True
            while queued:
                if steady and wanted:
                    queued.append(self._launch(queued[-1].chooser, size))  # type: ignore[arg-type]
                _, crew, verdicts = queued.popleft()  # type: ignore[assignment]
                verdicts, keys, remaining = jax.device_get((verdicts, crew.draws.key_data, crew.remaining))
                if steps := int((verdicts != IDLE).any(1).sum()):
                    size = self._size = burst_size(steps, time.perf_counter() - start, self._runner.queues)
                start, logits = time.perf_counter(), functools.cache(functools.partial(np.asarray, crew.logits))
                for row, answer in answers.items():
                    for token in verdicts[:, row].tolist():
                        if token == NOT_FINITE:
                            broken.append(answer)
                        elif token != IDLE:
                            answer.take(token, lambda row=row, logits=logits: logits()[row])  # type: ignore[misc]
                    if answer not in broken:
                        answer.key, answer.key_draws = keys[row], answer.drawn
                steady = steady and remaining[list(answers)].all()
                wanted = wanted and is_wanted()
            if not wanted:
                return broken
