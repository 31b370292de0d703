"""Where one prefill chunk and one decode step spend their time on the GPU, by operation.

python -m benchmarks.profile MODEL [--tokens 2048] [--context 32768]
"""

import argparse
import collections
import re
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

import ds4jax
from benchmarks.tracing import Launch, launches


def report(title: str, run: Callable[[], jax.Array], repeats: int) -> None:
    walls = []
    for _ in range(4):
        start = time.perf_counter()
        run().block_until_ready()
        walls.append(time.perf_counter() - start)
    start = time.perf_counter()
    for _ in range(repeats):
        last = run()
    host = (time.perf_counter() - start) / repeats
    last.block_until_ready()
    each = (time.perf_counter() - start) / repeats
    found = launches(run)
    print(
        f"{title}: first call {walls[0]:.1f} s, then {min(walls) * 1e3:.2f} ms alone, {each * 1e3:.2f} back to back "
        f"({host * 1e3:.2f} to queue); on the GPU, {sum(x.seconds for x in found) * 1e3:.2f} in {len(found)} launches"
    )
    by_operation(found)


def by_operation(found: Sequence[Launch]) -> None:
    groups = collections.defaultdict(list)
    for launch in found:
        groups[re.sub(r"_mosaic_gpu_kernel.*|(?<=fusion)[_.0-9]+$", "", launch.name)[:48]].append(launch.seconds)
    for name, times in sorted(groups.items(), key=lambda item: -sum(item[1]))[:28]:
        print(f"  {name:48} {len(times):4} × {np.mean(times) * 1e6:7.1f} µs = {sum(times) * 1e3:6.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--context", type=int, default=32768)
    args = parser.parse_args()
    start = time.perf_counter()
    engine = ds4jax.load(args.model, context=args.context, device="cuda")
    print(f"loaded in {time.perf_counter() - start:.1f} s: {engine}", flush=True)
    tokens, session = np.random.default_rng(0).integers(0, engine.tokenizer.size, args.tokens), engine.session()
    report(f"prefill of {args.tokens}", lambda: engine.session().prefill(tokens), 2)
    session.prefill(tokens)
    report("decode", lambda: session.decode(tokens[0]), 32)


if __name__ == "__main__":
    main()
