"""LoRA steps beside prefill, with the memory that `ds4jax tune` would plan. It prints one line of JSON.

python -m benchmarks.tuning MODEL --gpu-memory 24GiB [--tokens 4096] [--rank 16] [--profile]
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
from ds4jax.runtime.runner import ModelRunner
from ds4jax.text import Tokenizer
from ds4jax.tuning.chats import Example
from ds4jax.tuning.trainer import Course, Trainer, training_bytes


def run(args: argparse.Namespace, ready: Callable[[ds4jax.Engine], None] = lambda _: None) -> streaming.Figures:
    """`ready` is called between compiling and measuring. Each rate is a median, in tokens a second."""
    if args.alias_ram:
        alias_ram(args.alias_ram)
    options = LoadOptions(context=args.tokens, gpu_memory=args.gpu_memory, auto_profile=False)
    tuning, rng = TuneOptions(rank=args.rank, batch=1, steps=100, holdout=0), np.random.default_rng(0)
    with planned(args.model, options, functools.partial(training_bytes, options=tuning)) as opened:
        tokenizer = Tokenizer(opened.files.vocabulary, opened.files.architecture)
        engine = ds4jax.Engine(load_model(opened, options, None), tokenizer)
    runner, stage = ModelRunner(engine.loaded), engine.loaded.pipeline.stages[0]
    trainer = Trainer(ds4jax.add_lora(engine.model, args.rank), Course(1, tuning), args.tokens)

    def prefill() -> None:
        slots.prefill(runner, rng.integers(0, tokenizer.size, args.tokens).tolist())

    def step() -> None:
        example, pools = Example(rng.integers(0, tokenizer.size, args.tokens + 1).tolist(), learnt), engine.pools
        with stage.stepping():
            losses.append(trainer.step(pools, [example]))

    learnt, losses, figures = [False] + [True] * args.tokens, list[float](), streaming.Figures(engine=str(engine))
    for work in prefill, step:
        figures[f"first {work.__name__}, seconds"] = streaming.timed(engine, args.tokens, work)["seconds"]
    ready(engine)
    for work in prefill, step:
        seconds = statistics.median(streaming.timed(engine, args.tokens, work)["seconds"] for _ in range(args.repeats))
        figures[work.__name__] = args.tokens / seconds
    if args.profile:
        by_operation(launches(step))
    return figures | {"losses": losses} | streaming.memory(engine)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gpu-memory", default="auto")
    parser.add_argument("--alias-ram", type=int, metavar="LAYERS", help="RAM stores only these; the rest share them")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print a step's GPU time by operation")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
