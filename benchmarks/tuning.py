"""LoRA steps, with the memory that `ds4jax tune` would plan. It prints one line of JSON.

python -m benchmarks.tuning MODEL --gpu-memory 24GiB [--tokens 4096] [--rank 16] [--profile]
python -m benchmarks.tuning MODEL --gpu-memory 24GiB --prefill      for comparison, with all that memory for prefill
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable

import numpy as np

import ds4jax
from benchmarks import slots, streaming
from benchmarks.profile import by_operation
from benchmarks.throttles import alias_ram
from benchmarks.tracing import launches
from ds4jax.options import LoadOptions, TuneOptions
from ds4jax.runtime.loading import load_model
from ds4jax.runtime.opening import planned
from ds4jax.runtime.programs import options_everywhere
from ds4jax.runtime.runner import ModelRunner
from ds4jax.text import Tokenizer
from ds4jax.tuning.chats import Example
from ds4jax.tuning.trainer import Course, Trainer, training_bytes


def _prefill(engine: ds4jax.Engine, _: TuneOptions) -> Callable[[list[int]], object]:
    runner = ModelRunner(engine.loaded)
    return lambda tokens: slots.prefill(runner, tokens[1:])


def _training(engine: ds4jax.Engine, tuning: TuneOptions) -> Callable[[list[int]], object]:
    trainer, pools = (
        Trainer(ds4jax.add_lora(engine.model, tuning.rank), Course(1, tuning), engine.context),
        engine.pools,
    )

    def step(tokens: list[int]) -> float:
        with engine.loaded.pipeline.stages[0].stepping():
            return trainer.step(pools, [Example(tokens, [False] + [True] * engine.context)])

    return step


@options_everywhere()
def run(args: argparse.Namespace, ready: Callable[[ds4jax.Engine], None] = lambda _: None) -> streaming.Figures:
    """`ready` is called between compiling and measuring. The rate is a median."""
    if args.alias_ram:
        alias_ram(args.alias_ram)
    options = LoadOptions(context=args.tokens, gpu_memory=args.gpu_memory, auto_profile=False)
    tuning, rng = TuneOptions(rank=args.rank, batch=1, steps=100, holdout=0), np.random.default_rng(0)
    with planned(
        args.model, options, None if args.prefill else functools.partial(training_bytes, options=tuning)
    ) as plan:
        engine = ds4jax.Engine(
            load_model(plan, options, None), Tokenizer(plan.files.vocabulary, plan.files.architecture)
        )
    work, losses = (_prefill if args.prefill else _training)(engine, tuning), []

    def once() -> None:
        losses.append(work(rng.integers(0, engine.tokenizer.size, args.tokens + 1).tolist()))

    first = streaming.timed(engine, args.tokens, once)["seconds"]
    ready(engine)
    seconds = statistics.median(streaming.timed(engine, args.tokens, once)["seconds"] for _ in range(args.repeats))
    if args.profile:
        by_operation(launches(once))
    figures = {"engine": str(engine), "first_seconds": first, "tokens/s": args.tokens / seconds, "losses": losses}
    return figures | streaming.memory(engine)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gpu-memory", default="auto")
    parser.add_argument("--alias-ram", type=int, metavar="LAYERS", help="RAM stores only these; the rest share them")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prefill", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print a step's GPU time by operation")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
