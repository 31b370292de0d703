"""The decode loop alone: plain, with forced drafts, and with an adapter. It prints one line of JSON.

python -m benchmarks.decoding MODEL [--mtp FILE --forced-acceptance 0.7] [--lora-rank 16] [--profile]

It starts 2,048 tokens into a blank context, and samples at random, so that routes do not repeat. Rates leave out
the first step, as a client's do.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Callable

import ds4jax
from benchmarks import streaming
from benchmarks.profile import by_operation
from benchmarks.tracing import launches
from ds4jax.options import DraftOptions
from ds4jax.runtime.runner import ModelRunner

START, TOKENS, REPEATS, PROFILED_TOKENS = 2048, 256, 3, 8  # the profiler sees only a loop's first two turns, at most


def run(
    args: argparse.Namespace, timing: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
) -> streaming.Figures:
    """Each measurement is made within `timing`, and is the median of a few."""
    engine = ds4jax.load(args.model, context=2 * START, prefill_chunk=512, mtp=args.mtp, mtp_vocab=args.mtp_vocab)
    figures = streaming.Figures(engine=str(engine))

    def measure(name: str, runner: ModelRunner, acceptance: float | None = None) -> None:
        def decode(seed: int, tokens: int = TOKENS) -> streaming.Figures:
            return streaming.decode(runner, engine, [0] * START, seed, tokens, acceptance)

        with timing():
            runs = list(map(decode, range(REPEATS)))
            seconds = statistics.median(run["step_seconds"] for run in runs)
            tokens = REPEATS * TOKENS / sum(run["steps"] for run in runs)
            figures[name] = {"tokens/s": tokens / seconds, "ms a step": 1e3 * seconds, "tokens a step": tokens}
            if args.profile:
                print(f"{name}: {figures[name]}")
                by_operation(launches(lambda: decode(0, PROFILED_TOKENS)))

    measure("plain", streaming.warm_runner(engine, []))
    if args.mtp:
        drafting = streaming.warm_runner(engine, [], DraftOptions(spec=args.spec))
        measure("drafts", drafting)
        for acceptance in args.forced_acceptance:
            measure(f"drafts, forced to {acceptance}", drafting, acceptance)
    if args.lora_rank:
        engine.model = ds4jax.add_lora(engine.model, args.lora_rank)
        measure("adapter", streaming.warm_runner(engine, []))
    return figures


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--mtp", help="a draft head, or DSpark")
    parser.add_argument("--mtp-vocab", type=int)
    parser.add_argument("--spec", type=int)
    parser.add_argument("--forced-acceptance", type=float, nargs="+", default=[], metavar="P")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--profile", action="store_true", help="also print GPU time by operation")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
