"""Checks that `kv_resident` changes no bit, on two synthetic attention layers of Qwen's real shape.

Experts stream with prefetching, so that launches overlap as they do on a small card. Most of the time goes to
compiling: so each trial has a process of its own, with the flag and without, and by default most kernels are off.

python -m benchmarks.kv_resident [--context 262144] [--resident 4096] [--chunk 2048] [--chunks 6] [--kernels all]
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import ds4jax
from benchmarks.slots import decode, prefill
from benchmarks.synthetic import QWEN_SHAPES, QwenShape, write_model
from ds4jax.memory.pages import PAGE_TOKENS
from ds4jax.options import DraftOptions
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Read, Start
from pallas_kernels import fallback

SHAPE = dataclasses.replace(
    QWEN_SHAPES["tiny"], layers=2, interval=1, floats=1, heads=QwenShape.heads, index_top_k=QwenShape.index_top_k
)
TAIL = 21  # tokens after the whole chunks: so few that each is staged by itself

type Results = Iterator[tuple[str, Any]]


def _steps(engine: ds4jax.Engine, prompt: list[int], steps: int) -> Results:
    session = engine.session()
    yield "long chunks", session.prefill(prompt[:-TAIL])
    yield "a short chunk", session.prefill(prompt[-TAIL:])
    yield "decode", [session.decode(token) for token in prompt[:steps]]
    with tempfile.TemporaryDirectory() as folder:
        session.save(path := Path(folder, "state"))
        yield "the saved file", np.fromfile(path, np.uint8)
        session = engine.restore(path)
    yield "decode after restoring", [session.decode(token) for token in prompt[:steps]]


def _loop(engine: ds4jax.Engine, prompt: list[int], steps: int, *, slots: int, spec: int) -> Results:
    """The second layer's state depends on every bit of the first one's attention, as sampled tokens do not."""
    runner, length, count = ModelRunner(engine.loaded, slots, DraftOptions(spec, 0)), len(prompt) - TAIL, 4 * steps
    runner.warm_up({size for _, size in runner.chunks.cut(length)}, decode=True)
    for slot in range(slots):
        prefill(runner, prompt[slot : slot + length], slot=slot)
        runner.execute(Start(slot, prompt[slot : slot + length + 1], [], count, seed=slot, forced_acceptance=0.7))
    label = f"{slots} slots, with drafts that are kept and rolled back" if spec else "the decode loop"
    yield f"tokens from {label}", decode(runner, count)
    parts = range(length // PAGE_TOKENS, (length + count) // PAGE_TOKENS + 1)
    data = b"".join(runner.execute(Read(slot, part, length + count)) for slot in range(slots) for part in parts)
    yield "the state after those", np.frombuffer(data, np.uint8)


TRIALS: dict[str, Callable[[ds4jax.Engine, list[int], int], Results]] = {
    "steps": _steps,
    "loop": functools.partial(_loop, slots=1, spec=0),
    "drafts": functools.partial(_loop, slots=2, spec=8),
}


def _trial(name: str, model: Path, args: argparse.Namespace, resident: int | None) -> dict[str, np.ndarray]:
    options = {"context": args.context, "prefill_chunk": args.chunk, "kv": args.kv, "kernels": args.kernels}
    engine = ds4jax.load(model, kv_resident=resident, expert_cache=24, host_cache=32, **options)
    print(f"{name}: {engine}", flush=True)
    prompt = np.random.default_rng(0).integers(0, 256, args.chunk * args.chunks + TAIL).tolist()
    results = {step: np.asarray(result) for step, result in TRIALS[name](engine, prompt, args.steps)}
    if fallback.failed:
        raise RuntimeError(f"kernels gave way to their references: {fallback.failed}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"context": 2**18, "resident": 4096, "chunk": 2048, "chunks": 6, "steps": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--kv", default="int8")
    parser.add_argument("--kernels", default="sparse,indexer,paging")
    args, start, faults = parser.parse_args(), time.perf_counter(), 0
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    workers = ProcessPoolExecutor(min(2 * len(TRIALS), os.cpu_count() or 1), multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, workers:
        model = write_model(Path(folder, "qwen.gguf"), SHAPE, 1, None, 2)[0]
        runs = {name: [workers.submit(_trial, name, model, args, n) for n in (None, args.resident)] for name in TRIALS}
        for name, (plain, resident) in runs.items():
            if error := plain.exception() or resident.exception():
                faults += 1
                print(name, "FAILED", "without" if plain.exception() else "with", "the flag:", error.__cause__ or error)
                continue
            for step, want in plain.result().items():
                got = resident.result()[step]
                faults += not (same := np.array_equal(got, want))
                detail = f" in {np.mean(got != want):.2%}, by {np.abs(got - 1.0 * want).max():g}"
                verdict = "the same" if same else f"DIFFERS{detail}"
                print(f"{time.perf_counter() - start:5.1f} s  {step}: {verdict}", flush=True)
    print(f"{faults} failed" if faults else "passed")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
