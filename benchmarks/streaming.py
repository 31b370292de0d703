"""Streaming at one GPU memory cap, beside the link's or the disk's own rate. It prints one line of JSON.

python -m benchmarks.streaming MODEL --gpu-memory 16GiB            every expert in RAM
python -m benchmarks.streaming MODEL --gpu-memory 16GiB --host-cache 44GiB --disk-rate 3     once RAM has filled
python -m benchmarks.streaming MODEL --gpu-memory 16GiB --pinned 36GiB     the rest of RAM is pageable
python -m benchmarks.streaming MODEL --gpu-memory 16GiB --link-rate 12 --pool-workers 8 --hits 0.75
python -m benchmarks.streaming MODEL --gpu-memory 16GiB --disk     6 GiB of RAM, and a cold file
python -m benchmarks.streaming MODEL                               a full pool, and then resident

MODEL is a synthetic GGUF. `benchmarks.streaming_report` compares the lines.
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
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

import ds4jax
from benchmarks import slots
from benchmarks.forced_routes import allow_forcing, force
from benchmarks.throttles import alias_ram, limit_pinning, slow_disk, slow_link
from ds4jax.experts.pool import Pool
from ds4jax.memory.forecast import link_rate
from ds4jax.memory.machine import CONTEXT_BYTES, LATER_BYTES, find_device
from ds4jax.memory.pages import PAGE_TOKENS
from ds4jax.options import DraftOptions, LoadOptions, SamplingParams
from ds4jax.runtime.opening import gpu_limits
from ds4jax.runtime.pipeline import Pipeline
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.stage import Stage
from ds4jax.runtime.work import Read, Start, Write

PROMPT, TURNS, WARM_STEPS, STEPS = 8192, (16, 256), 32, 128
HIT_RATES = (0.5, 0.8, 0.95)
DISK_TOKENS = 3
# So that unforced routes do not repeat. A drafter draws with the same noise, so when that is hot it is always right.
HOT, PLAIN = SamplingParams(temperature=100, min_p=0), SamplingParams(min_p=0)

Figures = dict[str, Any]


def timed(engine: ds4jax.Engine, tokens: int, run: Callable[[], object]) -> Figures:
    before, read, start = engine.traffic, psutil.Process().io_counters().read_bytes, time.perf_counter()
    jax.block_until_ready(run())
    seconds, read = time.perf_counter() - start, psutil.Process().io_counters().read_bytes - read
    traffic = dataclasses.asdict(after - before) if before and (after := engine.traffic) else {}
    return {"tokens": tokens, "seconds": seconds, "read_bytes": read} | traffic


def warm_runner(engine: ds4jax.Engine, prompts: Sequence[int], drafts: DraftOptions | None = None) -> ModelRunner:
    """With the programs for prompts of these lengths, and for decode."""
    runner = ModelRunner(engine.loaded, 1, drafts)
    runner.warm_up({size for count in prompts for _, size in runner.chunks.cut(count)}, decode=True, logits=True)
    return runner


def decode(
    runner: ModelRunner,
    engine: ds4jax.Engine,
    tokens: list[int],
    seed: int,
    steps: int,
    acceptance: float | None = None,
) -> Figures:
    """After these tokens, to which the state is then taken back."""
    tail = 0, len(tokens) // PAGE_TOKENS, len(tokens)
    saved, sampling = runner.execute(Read(*tail)), PLAIN if engine.loaded.head else HOT
    runner.execute(
        Start(0, [*tokens, seed % engine.tokenizer.size], [], steps, sampling, seed, forced_acceptance=acceptance)
    )
    taken = list[float]()
    figures = timed(engine, steps, lambda: slots.decode(runner, steps, taken))
    runner.execute(Write(*tail, saved))
    return figures | {"steps": len(taken), "step_seconds": (taken[-1] - taken[0]) / max(1, len(taken) - 1)}


def hit_rate(figure: Figures) -> float:
    return figure["from_pool"] / (figure["from_pool"] + figure["from_ram"] + figure["from_disk"])


def runner_for(engine: ds4jax.Engine, args: argparse.Namespace) -> ModelRunner:
    return warm_runner(engine, [args.prompt, *args.turns], args.mtp and DraftOptions(spec_min_p=0))


def measure(engine: ds4jax.Engine, args: argparse.Namespace, hit_rates: Sequence[float]) -> Figures:
    """Decode follows the prompt and the turns."""
    rng = np.random.default_rng(0)

    def prefill(count: int) -> Figures:
        start, more = len(tokens), rng.integers(0, engine.tokenizer.size, count).tolist()
        tokens.extend(more)
        return timed(engine, count, lambda: slots.prefill(runner, more, start=start))

    def decoded(steps: int) -> Figures:
        return decode(runner, engine, tokens, int(rng.integers(2**31)), steps, args.forced_acceptance)

    for _ in range(2):  # the first round records the command buffers
        runner, tokens = runner_for(engine, args), list[int]()
        figures = {f"prefill {count}": prefill(count) for count in (args.prompt, *args.turns)}
    figures["decode"] = [decoded(steps) for steps in (WARM_STEPS, STEPS)][-1]
    # RAM soon learns the few cold experts, so if it cannot hold all, they change after every few steps.
    count = STEPS // WARM_STEPS if any(pool.host_slots < pool.keys for pool in engine.loaded.plan.pools) else 1
    for rate in hit_rates:
        cold_share, disk_share = 1 - rate, None if args.from_disk is None else min(1, args.from_disk / (1 - rate))
        for _ in range(2):  # some cold experts are hits too, and a step counts a hot one only once
            force(engine, 1 - cold_share, disk_share=disk_share, groups=args.hot_groups)
            misses = 1 - hit_rate([decoded(WARM_STEPS) for _ in range(2)][-1])
            cold_share = min(1, cold_share * (1 - rate) / max(misses, 1e-3))
        parts = []
        for seed in range(1, 1 + count):
            force(engine, 1 - cold_share, disk_share=disk_share, groups=args.hot_groups, seed=seed)
            parts.append(decoded(STEPS // count))
        total = {name: sum(part[name] for part in parts) for name in parts[0]}
        figures[f"decode {rate:.0%}"] = total | {"step_seconds": total["step_seconds"] / count}
        figures |= {f"prefill {count}, as {rate:.0%}": prefill(count) for count in args.turns[:1]}
    return figures


def disk_rate(path: Path, record_bytes: int, rng: np.random.Generator) -> float:
    """Of direct reads at random places, 16 at a time."""
    places = np.array_split(rng.permutation(path.stat().st_size // record_bytes)[:320], 16)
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
    session, rng = ds4jax.Session(runner := warm_runner(engine, [DISK_TOKENS])), np.random.default_rng(0)
    prompt = rng.integers(0, engine.tokenizer.size, DISK_TOKENS)
    runs = {
        "cold prefill": lambda: timed(engine, DISK_TOKENS, lambda: session.prefill(prompt)),
        "cold decode": lambda: decode(runner, engine, session.tokens, 0, DISK_TOKENS),
    }
    os.sync()
    figures, rate = {}, functools.partial(disk_rate, path, engine.pools[0].slot_bytes, rng)
    rates = [rate()]
    for name, run in runs.items():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        figures[name] = run()
        rates.append(rate())
        figures[name]["disk_rates"] = rates[-2:]
    return figures


def fingerprint(engine: ds4jax.Engine) -> str:
    """Of the logits after a long prompt, a short turn and some greedy tokens. No budget may change a bit of them."""
    session = ds4jax.Session(runner := ModelRunner(engine.loaded))
    tokens = np.random.default_rng(1).integers(0, engine.tokenizer.size, PROMPT + TURNS[0])
    logits = np.stack([session.prefill(part) for part in np.split(tokens, [PROMPT])])
    runner.execute(Start(0, [*session.tokens, int(logits[-1].argmax())], [], WARM_STEPS, SamplingParams(temperature=0)))
    return hashlib.sha256(logits.tobytes() + np.array(slots.decode(runner, WARM_STEPS)).tobytes()).hexdigest()[:16]


def as_resident(engine: ds4jax.Engine) -> ds4jax.Engine:
    """Shares the arrays of an engine whose pool is full, once its experts are in order."""
    pools = []
    for pool in engine.pools:
        assert pool.pager
        pool.pager.copy(pool.words.unsafe_buffer_pointer(), {key: key for key in range(len(pool.words))}, passing=True)
        pools.append(Pool(pool.words, pool.layouts, pool.layers, pool.experts, pool.backend))
    loaded, plan = engine.loaded, dataclasses.replace(engine.loaded.plan, streaming=False)
    carry, manner = loaded.pipeline.stages[0].carry, {"prefetch": False, "check": False}
    stage = Stage(
        engine.model, tuple(pools), loaded.device, carry=carry, long_chunk=plan.long_chunk, tables=(), **manner
    )
    pipeline = Pipeline(loaded.pipeline.plans, {0: stage}, loaded.peers, loaded.vocab)
    return ds4jax.Engine(dataclasses.replace(loaded, plan=plan, pipeline=pipeline), engine.tokenizer)


def memory(engine: ds4jax.Engine) -> Figures:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    mebibytes = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return {
        "planned_arrays_bytes": engine.loaded.plan.device_bytes,
        "peak_arrays_bytes": engine.loaded.device.memory_stats()["peak_bytes_in_use"],
        "planned_card_bytes": engine.loaded.plan.device_bytes + CONTEXT_BYTES + LATER_BYTES,
        "card_bytes": int(mebibytes.get(str(os.getpid()), 0)) << 20,
        "planned_ram_bytes": engine.loaded.plan.host_bytes + engine.loaded.plan.process_bytes,
        "peak_ram_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def run(args: argparse.Namespace, ready: Callable[[ds4jax.Engine], None] = lambda _: None) -> Figures:
    """`ready` is called between compiling and measuring."""
    if args.alias_ram:
        alias_ram(args.alias_ram)
    if args.pinned:
        limit_pinning(args.pinned)
    if args.link_rate:
        slow_link(
            args.link_rate * 1e9, link_rate(find_device("cuda", gpu_limits(LoadOptions(gpu_memory=args.gpu_memory))))
        )
    engine = ds4jax.load(
        args.model,
        context=args.prompt + 1024,
        prefill_chunk=args.prefill,
        pool_workers=args.pool_workers,
        mtp=args.mtp,
        mtp_vocab=args.mtp_vocab,
        device="cuda",
        streaming=True,
        gpu_memory=args.gpu_memory,
        host_cache="6GiB" if args.disk else args.host_cache,
        auto_profile=False,
        prefetch=not args.no_prefetch,
    )
    hit_rates = args.hits if args.gpu_memory != "auto" and not (args.fingerprint or args.disk) else ()
    if hit_rates:
        allow_forcing(engine)
    if args.fingerprint or args.disk:
        warm_runner(engine, [DISK_TOKENS] if args.disk else [PROMPT, TURNS[0]])
    else:
        runner_for(engine, args)
    while any(pool.pager and pool.pager.host.empty for pool in engine.pools):
        time.sleep(0.1)
    if args.disk_rate:
        slow_disk(engine.loaded.files, args.disk_rate * 1e9)
    ready(engine)
    figures: Figures = {"engine": str(engine), "gpu_memory": args.gpu_memory, "chunk": engine.loaded.plan.chunk}
    figures["record_bytes"] = engine.loaded.plan.expert_bytes / sum(pool.keys for pool in engine.loaded.plan.pools)
    figures["disk_rate"] = args.disk_rate and args.disk_rate * 1e9
    if args.fingerprint:
        figures["fingerprint"] = fingerprint(engine)
        return figures | ({"resident": fingerprint(as_resident(engine))} if args.gpu_memory == "auto" else {})
    if args.disk:
        figures |= measure_disk(engine, args.model)
    else:
        figures |= measure(engine, args, hit_rates)
    figures |= memory(engine) | {"link_rate": link_rate(engine.loaded.device)}
    if args.gpu_memory == "auto":
        figures["resident"] = measure(as_resident(engine), args, ())
    return figures


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gpu-memory", default="auto")
    parser.add_argument("--host-cache", default="auto")
    parser.add_argument("--alias-ram", type=int, metavar="LAYERS", help="RAM stores only these; the rest share them")
    parser.add_argument("--pinned", metavar="SIZE", help="the driver pins no more than this")
    parser.add_argument("--disk-rate", type=float, metavar="GB/S", help="reads of experts take turns, at this rate")
    parser.add_argument("--link-rate", type=float, metavar="GB/S", help="likewise, for copies to the GPU")
    parser.add_argument("--pool-workers", type=int, default=0)
    parser.add_argument("--hits", type=float, nargs="*", default=HIT_RATES, metavar="SHARE", help="forced, in the pool")
    parser.add_argument("--from-disk", type=float, metavar="SHARE", help="forced with those; RAM serves the rest")
    parser.add_argument("--hot-groups", type=int, default=1, help="3 makes Qwen's drafts share experts as published")
    parser.add_argument("--mtp", type=Path, help="decode with this draft head")
    parser.add_argument("--mtp-vocab", type=int)
    parser.add_argument("--forced-acceptance", type=float, metavar="P")
    parser.add_argument("--prompt", type=int, default=PROMPT, metavar="TOKENS")
    parser.add_argument("--turns", type=int, nargs="*", default=TURNS, metavar="TOKENS", help="which follow it")
    parser.add_argument("--prefill", default="auto")
    parser.add_argument("--disk", action="store_true")
    parser.add_argument("--fingerprint", action="store_true", help="hash some logits, in place of timing")
    parser.add_argument("--no-prefetch", action="store_true")
    return parser


if __name__ == "__main__":
    print(json.dumps(run(parser().parse_args())))
