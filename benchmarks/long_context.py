"""Prefill and decode at the far end of a long context, whose past is random rows and so needs no prefill.

python -m benchmarks.long_context MODEL [--context 1048576] [--tokens 2048] [--steps 128] [--kv auto]
"""

import argparse
import functools
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import ds4jax
from benchmarks.slots import decode, prefill
from ds4jax.options import SamplingParams
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Start

INT8_RMS = 74  # of random bytes


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def _random_like(leaf: Array, scale: float) -> Array:
    if leaf.dtype == jnp.int32:
        return jax.random.bits(jax.random.key(0), leaf.shape).view(jnp.int32)
    return scale * jax.random.normal(jax.random.key(1), leaf.shape, leaf.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=2**20)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--kv", default="auto")
    args = parser.parse_args()
    if (skipped := args.context - args.tokens - args.steps) < 0 or min(args.tokens, args.steps) < 2:
        parser.error("--tokens and --steps must be at least 2, and fit the context")
    engine, start = ds4jax.load(args.model, context=args.context, kv=args.kv), time.perf_counter()
    print(engine, flush=True)
    tokens = np.random.default_rng(0).integers(0, engine.tokenizer.size, args.tokens).tolist()
    runner, scale = ModelRunner(engine.loaded), 1 / INT8_RMS if args.kv == "int8" else 1.0
    runner.warm_up({size for _, size in runner.chunks.cut(args.tokens)}, decode=True)
    print(f"compiled in {time.perf_counter() - start:.1f} s", flush=True)
    for index, cache in enumerate(runner.caches):
        kv = jax.block_until_ready(jax.tree.map(lambda leaf: _random_like(leaf, scale), cache.kv))
        runner.caches[index] = cache._replace(kv=jax.device_put(kv, engine.loaded.device))
    prefill_seconds = timeit.timeit(lambda: prefill(runner, tokens, start=skipped), number=1)
    runner.execute(Start(0, [0] * skipped + tokens + tokens[:1], [], args.steps, SamplingParams(temperature=0)))
    decode_seconds = timeit.timeit(lambda: decode(runner, args.steps), number=1)
    print(
        f"from position {skipped:,}: prefill {args.tokens / prefill_seconds:,.1f} tokens/s, "
        f"decode {args.steps / decode_seconds:.1f} tokens/s"
    )


if __name__ == "__main__":
    main()
