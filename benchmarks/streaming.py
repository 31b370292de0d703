"""Streaming at one GPU memory cap, beside the link's or the disk's own rate. It prints one line of JSON.

python -m benchmarks.streaming MODEL --gpu-memory 16GiB            every expert in RAM
python -m benchmarks.streaming MODEL --gpu-memory 16GiB --disk     6 GiB of RAM, and a cold file
python -m benchmarks.streaming MODEL                               a full pool, and then resident

MODEL is a synthetic DeepSeek GGUF. `benchmarks.streaming_report` compares the lines.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import mmap
import os
import resource
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

import ds4jax
from ds4jax.api.decoding import Decoding
from ds4jax.cli.sweep import Scripted
from ds4jax.memory.forecast import link_rate
from ds4jax.memory.machine import CONTEXT_BYTES, LATER_BYTES
from ds4jax.runtime.stage import Runner

PROMPT, TURNS, WARM_STEPS, STEPS = 8192, (16, 256), 32, 128
HIT_RATES = (0.5, 0.8, 0.95)
DISK_TOKENS = 3

Figures = dict[str, Any]


def timed(engine: ds4jax.Engine, tokens: int, run: Callable[[], object]) -> Figures:
    before, read, start = engine.traffic, psutil.Process().io_counters().read_bytes, time.perf_counter()
    jax.block_until_ready(run())
    seconds, read = time.perf_counter() - start, psutil.Process().io_counters().read_bytes - read
    traffic = dataclasses.asdict(after - before) if before and (after := engine.traffic) else {}
    return {"tokens": tokens, "seconds": seconds, "read_bytes": read} | traffic


def force_hits(engine: ds4jax.Engine, rate: float) -> None:
    """Makes that share of every token's choices fall on a few fixed experts, which the pool then keeps."""
    for layer, block in enumerate(engine.model.blocks):
        moe = block.moe
        count = round(rate * moe.active * (layer + 1)) - round(rate * moe.active * layer)
        if moe.hashed:
            moe.table[...] = moe.table[...].at[:, :count].set(np.arange(count))
        else:
            moe.bias[...] = moe.bias[...].at[:count].set(100.0)
    assert isinstance(engine._runner, Runner)
    engine._runner.use_weights(engine.model)


def decoding(session: ds4jax.Session, engine: ds4jax.Engine, rng: np.random.Generator) -> Decoding:
    """Of random tokens, so that unforced routes do not repeat."""
    return Decoding(session, Scripted.of(engine, rng.integers(0, engine.tokenizer.size, STEPS).tolist(), STEPS))


def decode(session: ds4jax.Session, engine: ds4jax.Engine, rng: np.random.Generator, steps: int) -> Figures:
    """The session is then taken back to where it was."""
    loop, snapshot, logits = decoding(session, engine, rng), session._snapshot(), session._compile([1], decode=False)
    figures = timed(engine, steps, lambda: list(loop.verdicts(logits, steps)))
    session._restore(snapshot, loop.state)
    return figures


def measure(engine: ds4jax.Engine, hit_rates: tuple[float, ...]) -> Figures:
    """Decode follows the prompt and the turns."""
    rng = np.random.default_rng(0)

    def prefill(count: int) -> Figures:
        return timed(engine, count, lambda: session.prefill(rng.integers(0, engine.tokenizer.size, count)))

    for _ in range(2):  # the first round records the command buffers
        session = engine.session()
        decoding(session, engine, rng).compile([PROMPT, *TURNS], decode=True)
        figures = {f"prefill {count}": prefill(count) for count in (PROMPT, *TURNS)}
    for rate in (0, *hit_rates):
        if rate:
            found, fetched = figures["decode"]["from_pool"], figures["decode"]["from_ram"]
            force_hits(engine, max(0, 1 - (1 - rate) * (found + fetched) / fetched))  # the others hit as they did
        decode(session, engine, rng, WARM_STEPS)
        figures[f"decode {rate:.0%}" if rate else "decode"] = decode(session, engine, rng, STEPS)
    return figures


def disk_rate(path: Path, record_bytes: int, rng: np.random.Generator) -> float:
    """Of direct reads at random places, 16 at a time."""
    places = rng.permutation(path.stat().st_size // record_bytes)[:320].reshape(16, -1)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(numbers: np.ndarray) -> int:
        buffer = mmap.mmap(-1, record_bytes)
        return sum(os.preadv(descriptor, [buffer], number * record_bytes) for number in numbers.tolist())

    start = time.perf_counter()
    with ThreadPoolExecutor(len(places)) as readers:
        size = sum(readers.map(read, places))
    os.close(descriptor)
    return size / (time.perf_counter() - start)


def measure_disk(engine: ds4jax.Engine, path: Path) -> Figures:
    """A shared disk's rate wanders, so it is measured before and after each figure."""
    session, rng = engine.session(), np.random.default_rng(0)
    decoding(session, engine, rng).compile([DISK_TOKENS], decode=True)
    runs = {
        "cold prefill": lambda: session.prefill(rng.integers(0, 1000, DISK_TOKENS)),
        "cold decode": lambda: decode(session, engine, rng, DISK_TOKENS),
    }
    os.sync()
    figures, rate = {}, functools.partial(disk_rate, path, engine.pools[0].layout.record_bytes, rng)
    rates = [rate()]
    for name, run in runs.items():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        figures[name] = timed(engine, DISK_TOKENS, run)
        rates.append(rate())
        figures[name]["disk_rates"] = rates[-2:]
    return figures


def fingerprint(engine: ds4jax.Engine) -> str:
    """Of the logits after a long prompt, a short turn and some greedy tokens. No budget may change a bit of them."""
    session, tokens = engine.session(), np.random.default_rng(1).integers(0, engine.tokenizer.size, PROMPT + TURNS[0])
    logits = [session.prefill(part) for part in np.split(tokens, [PROMPT])]
    loop = Decoding(session, Scripted.of(engine, [], STEPS))
    chosen = np.concatenate(list(loop.verdicts(logits[-1], WARM_STEPS)))
    assert chosen.min() >= 0, "the logits are not finite"
    return hashlib.sha256(np.stack(logits).tobytes() + chosen.tobytes()).hexdigest()[:16]


def as_resident(engine: ds4jax.Engine) -> ds4jax.Engine:
    """Shares the arrays of an engine whose pool is full, once its experts are in order."""
    pools = []
    for pool in engine.pools:
        assert pool.pager
        pool.pager.copy(pool.words.unsafe_buffer_pointer(), {key: key for key in range(len(pool.words))}, passing=True)
        pools.append(dataclasses.replace(pool, pager=None, cache=None))
    plan = dataclasses.replace(engine._plan, streaming=False)
    model, shape = engine.model, engine._footprint(1, engine.context).token_shape
    runner = Runner(model, tuple(pools), engine._device, token_shape=shape, long_chunk=plan.long_chunk, prefetch=False)
    return ds4jax.Engine(engine._files, engine.tokenizer, runner, plan, engine._compute, digest=engine._digest)


def memory(engine: ds4jax.Engine) -> Figures:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    mebibytes = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return {
        "planned_arrays_bytes": engine._plan.device_bytes,
        "peak_arrays_bytes": engine._device.memory_stats()["peak_bytes_in_use"],
        "planned_card_bytes": engine._plan.device_bytes + CONTEXT_BYTES + LATER_BYTES,
        "card_bytes": int(mebibytes.get(str(os.getpid()), 0)) << 20,
        "planned_ram_bytes": engine._plan.host_bytes + engine._plan.process_bytes,
        "peak_ram_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def run(args: argparse.Namespace, ready: Callable[[ds4jax.Engine], None] = lambda _: None) -> Figures:
    """`ready` is called between compiling and measuring."""
    engine = ds4jax.load(
        args.model,
        context=PROMPT + 1024,
        device="cuda",
        streaming=True,
        gpu_memory=args.gpu_memory,
        host_cache="6GiB" if args.disk else "auto",
        prefetch=not args.no_prefetch,
    )
    prompts = [PROMPT, TURNS[0]] if args.fingerprint else [DISK_TOKENS] if args.disk else [PROMPT, *TURNS]
    decoding(engine.session(), engine, np.random.default_rng(0)).compile(prompts, decode=True)
    ready(engine)
    figures: Figures = {"engine": str(engine), "gpu_memory": args.gpu_memory, "chunk": engine._plan.chunk}
    figures["record_bytes"] = engine.pools[0].layout.record_bytes
    if args.fingerprint:
        figures["fingerprint"] = fingerprint(engine)
        return figures | ({"resident": fingerprint(as_resident(engine))} if args.gpu_memory == "auto" else {})
    if args.disk:
        figures |= measure_disk(engine, args.model)
    else:
        figures |= measure(engine, HIT_RATES if args.gpu_memory != "auto" else ())
    figures |= memory(engine) | {"link_rate": link_rate(engine._device)}
    if args.gpu_memory == "auto":
        figures["resident"] = measure(as_resident(engine), ())
    return figures


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gpu-memory", default="auto")
    parser.add_argument("--disk", action="store_true")
    parser.add_argument("--fingerprint", action="store_true", help="hash some logits, in place of timing")
    parser.add_argument("--no-prefetch", action="store_true")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
