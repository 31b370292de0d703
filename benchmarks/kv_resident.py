"""Checks that `kv_resident` changes no bit, on two synthetic attention layers of Qwen's real shape.

Experts stream with prefetching, so that launches overlap as they do on a small card. Most of the time goes to
compiling: so each trial has a process of its own, with the flag and without, and by default most kernels are off.

python -m benchmarks.kv_resident [--context 262144] [--resident 4096] [--chunk 2048] [--chunks 6] [--kernels all]
"""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import ds4jax
from benchmarks.synthetic import QWEN_SHAPES, QwenShape, write_model
from ds4jax.api.decoding import Decoding
from ds4jax.runtime.sampler import Sampler, SamplingParams
from pallas_kernels import fallback

SHAPE = dataclasses.replace(
    QWEN_SHAPES["tiny"], layers=2, interval=1, floats=1, heads=QwenShape.heads, index_top_k=QwenShape.index_top_k
)
TAIL = 21  # tokens after the whole chunks: so few that each is staged by itself

type Results = Iterator[tuple[str, Any]]


def _steps(engine: ds4jax.Engine, prompt: list[int], steps: int) -> Results:
    (session := engine.session())._compile([len(prompt) - TAIL, TAIL], decode=True)
    yield "long chunks", session.prefill(prompt[:-TAIL])
    yield "a short chunk", session.prefill(prompt[-TAIL:])
    yield "decode", [session.decode(token) for token in prompt[:steps]]
    with tempfile.TemporaryDirectory() as folder:
        session.save(path := Path(folder, "state"))
        yield "the saved file", np.fromfile(path, np.uint8)
        session = engine.restore(path)
    yield "decode after restoring", [session.decode(token) for token in prompt[:steps]]


def _bursts(engine: ds4jax.Engine, prompt: list[int], steps: int) -> Results:
    """The second layer's ring depends on every bit of the first one's attention, as sampled tokens do not."""
    session, sampler = engine.session(), Sampler(SamplingParams(), 0, prompt, SHAPE.vocab, engine._device)
    decoding = Decoding(session, sampler.chooser)
    decoding.compile([len(prompt) - TAIL], decode=True)
    yield "tokens from bursts", np.concatenate(list(decoding.verdicts(session.prefill(prompt[:-TAIL]), 4 * steps)))
    assert decoding.state
    yield "the ring after bursts", decoding.state.layers[-1].recurrent[0]


def _rollback(engine: ds4jax.Engine, prompt: list[int], steps: int) -> Results:
    list((session := engine.session())._padding([len(prompt) - TAIL], widths=[8]))
    session.prefill(prompt[:-TAIL])
    state, found = session._release(), []
    for step in range(steps):
        tokens, lengths = np.array([prompt[step : step + 8]], np.int32), np.array([8], np.int32)
        logits, _, state = engine._runner.verify(state, tokens, lengths)
        state = state._replace(positions=state.positions - step % 8)
        found.append(logits)
    yield "steps of 8 tokens, rolled back", found


TRIALS = {"steps": _steps, "bursts": _bursts, "rollback": _rollback}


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
