"""The decode loop alone: plain, with drafts, or with an adapter. It prints one line of JSON.

python -m benchmarks.decoding MODEL [--mtp FILE --forced-acceptance 0.7] [--lora-rank 16] [--profile]

It starts 2,048 tokens into a blank context, and samples at random, so that routes do not repeat. A rate is the median
of three, and leaves out the first step, as a client's does.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import ds4jax
from benchmarks import slots, streaming
from benchmarks.profile import by_operation
from benchmarks.tracing import launches
from ds4jax.options import DraftOptions

START, TOKENS, REPEATS = 2048, 384, 3


def run(args: argparse.Namespace, ready: Callable[[ds4jax.Engine], None] = lambda _: None) -> streaming.Figures:
    """`ready` is called between compiling and measuring."""
    files = {"mtp": args.mtp, "mtp_vocab": args.mtp_vocab, "mmproj": args.mmproj}
    engine = ds4jax.load(args.model, context=2 * START, prefill_chunk=START, **files)
    if args.lora_rank:
        engine.model = ds4jax.add_lora(engine.model, args.lora_rank)
    runner = streaming.warm_runner(engine, [START] * args.prefill, args.mtp and DraftOptions(spec=args.spec))
    runner.caches[:] = jax.tree.map(jnp.zeros_like, runner.caches)  # unwritten rows may hold anything

    def decode(seed: int, acceptance: float | None, tokens: int = TOKENS) -> streaming.Figures:
        return streaming.decode(runner, engine, [0] * START, seed, tokens, acceptance)

    def measure(acceptance: float | None) -> streaming.Figures:
        runs = [decode(seed, acceptance) for seed in range(REPEATS)]
        seconds = statistics.median(run["step_seconds"] for run in runs)
        tokens = REPEATS * TOKENS / sum(run["steps"] for run in runs)
        return {"forced": acceptance, "tokens/s": tokens / seconds, "ms a step": 1e3 * seconds, "tokens a step": tokens}

    ready(engine)
    chances = [None, *args.forced_acceptance]
    figures: streaming.Figures = {"engine": str(engine), "rates": list(map(measure, chances))}
    if args.prefill:
        prompts = np.random.default_rng(0).integers(0, engine.tokenizer.size, (2 * REPEATS - 1, START)).tolist()
        runs = [streaming.timed(engine, START, functools.partial(slots.prefill, runner, own)) for own in prompts]
        figures["prefill"] = START / statistics.median(run["seconds"] for run in runs)
    if args.profile:  # of a loop, it shows one turn
        by_operation(launches(lambda: decode(0, chances[-1], 8)))
    return figures


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--mtp", help="a draft head, or DSpark")
    parser.add_argument("--mtp-vocab", type=int)
    parser.add_argument("--spec", type=int)
    parser.add_argument("--forced-acceptance", type=float, nargs="+", default=[], metavar="P")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--mmproj", help="an image encoder, which text should not notice")
    parser.add_argument("--prefill", action="store_true", help="also time a prompt of 2,048 tokens")
    parser.add_argument("--profile", action="store_true", help="also print GPU time by operation")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
