"""Measures what the server stands on: several clients' rate beside one's, and the cost of a long conversation's turn.

python -m benchmarks.serving MODEL [--clients 8] [--conversation 25000]

Prompts are random tokens, so that each client has routes of its own.
"""

import argparse
import contextlib
import queue
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ds4jax
from ds4jax.messages import MAX_TOP_LOGPROBS, Finished, Job, Progress, Report, Token
from ds4jax.options import SamplingParams
from ds4jax.scheduler.scheduler import Scheduler

CACHE_BYTES = 8 << 30
NEW_TOKENS, WARM_STEPS = 256, 32

Log = list[tuple[float, Any]]  # a job's reports, each with its time


def _run(scheduler: Scheduler, jobs: Sequence[Job]) -> list[Log]:
    logs: list[Log] = [[] for _ in jobs]
    ends: queue.SimpleQueue[Finished] = queue.SimpleQueue()
    for job, log in zip(jobs, logs, strict=True):

        def report(event: Report, log: Log = log) -> None:
            log.append((time.perf_counter(), event))
            if isinstance(event, Finished):
                ends.put(event)

        scheduler.submit(job, report)
    for _ in jobs:
        if (end := ends.get()).reason == "failed":
            raise ds4jax.Ds4jaxError(end.error)
    return logs


def _of(log: Log, kind: type) -> list[Any]:
    return [event for _, event in log if isinstance(event, kind)]


def _scheduler(engine: ds4jax.Engine, folder: Path | None = None) -> contextlib.closing[Scheduler]:
    return contextlib.closing(Scheduler(engine, queue=0, ram_bytes=CACHE_BYTES, folder=folder, disk_bytes=CACHE_BYTES))


def _text(engine: ds4jax.Engine, seed: int, length: int) -> list[int]:
    return np.random.default_rng(seed).integers(0, engine.tokenizer.size, length).tolist()


def decode_rate(engine: ds4jax.Engine, scheduler: Scheduler, clients: int, context: int, steps: int) -> float:
    """Tokens a second in all, while every client is being answered."""
    logs = _run(scheduler, [Job(_text(engine, i, context), steps, seed=i) for i in range(clients)])
    times = [[at for at, event in log if isinstance(event, Token)] for log in logs]
    # A burst's tokens come together, so the count starts well after the last first one.
    start, end = max(own[len(own) // 8] for own in times), min(own[-1] for own in times)
    if end <= start:
        raise ds4jax.Ds4jaxError("an answer ended before the others were under way: try another --context or --steps")
    moments = np.sort(np.concatenate(times))
    start, end = (moments[moments <= edge + 1e-3][-1] for edge in (start, end))
    return float(((moments > start) & (moments <= end)).sum() / (end - start))


def turns(engine: ds4jax.Engine, length: int) -> None:
    def turn(name: str, scheduler: Scheduler, prompt: list[int], boundary: int) -> list[Token]:
        job = Job(prompt, 16, [boundary], SamplingParams(temperature=0), top_logprobs=MAX_TOP_LOGPROBS)
        (log,) = _run(scheduler, [job])
        drawn, cached = _of(log, Token), _of(log, Progress)[-1].cached
        session = engine.session()
        cold = np.asarray(jax.nn.log_softmax(session.prefill(prompt)))
        error = max(abs(logprob - cold[token]) for token, logprob in drawn[0].top)
        print(
            f"{name}: {len(prompt):,} tokens, {len(prompt) - cached:,} computed, first token after "
            f"{log[-1][1].timings.prefill_seconds:.2f} s; log-probabilities within {error:.1e} of a cold run's"
        )
        return drawn

    def extended(prompt: list[int], answer: list[Token]) -> list[int]:
        return [*prompt, *(drawn.token for drawn in answer), *_text(engine, len(prompt), NEW_TOKENS)]

    with tempfile.TemporaryDirectory() as folder:
        with _scheduler(engine, Path(folder)) as scheduler:
            talk = _text(engine, 0, length)
            talk = extended(talk, turn("first turn", scheduler, talk, length - NEW_TOKENS))
            talk = extended(talk, turn("second turn", scheduler, talk, len(talk) - NEW_TOKENS))
        with _scheduler(engine, Path(folder)) as scheduler:
            turn("third turn, from the disk alone", scheduler, talk, start := len(talk) - NEW_TOKENS)
            turn("its message edited", scheduler, talk[:start] + _text(engine, 1, NEW_TOKENS), start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=8, help="1 leaves the rates out")
    parser.add_argument("--context", type=int, default=2048, help="each client's prompt")
    parser.add_argument("--steps", type=int, default=512, help="each client's answer")
    parser.add_argument("--conversation", type=int, default=25_000, help="0 leaves the turns out")
    args = parser.parse_args()
    context = max(args.context + max(args.steps, WARM_STEPS), args.conversation + 4 * NEW_TOKENS)
    engine = ds4jax.load(args.model, context=context, parallel=args.clients)
    print(engine)
    if args.clients > 1:
        with _scheduler(engine) as scheduler:
            # With their prompts in the cache, the answers start together.
            _run(scheduler, [Job(_text(engine, i, args.context), WARM_STEPS, seed=i) for i in range(args.clients)])
            one, many = (decode_rate(engine, scheduler, n, args.context, args.steps) for n in (1, args.clients))
        print(f"decode: one client {one:.1f} tokens/s; {args.clients} clients {many:.1f}, which is {many / one:.2f}×")
    if args.conversation:
        turns(engine, args.conversation)


if __name__ == "__main__":
    main()
