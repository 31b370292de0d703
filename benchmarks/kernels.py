"""Times each kernel at the real models' shapes, by the GPU's own clock, beside the card's measured limits.

python -m benchmarks.kernels [--tokens 1 2048] [--batch 1] [--only TEXT]
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cases import runnable_cases
from benchmarks.tracing import launches

REPEATS = 5


@jax.jit
def _flush_cache(large: jax.Array) -> jax.Array:
    return large.reshape(-1, 1024).max(1)


def device_seconds(operation: Any, *operands: Any) -> dict[str, float]:
    """The least time of each launch. The L2 cache is overwritten between runs, as it is in a real step."""
    program, large = jax.jit(operation), jnp.ones(2**26)
    jax.block_until_ready((program(*operands), _flush_cache(large)))
    least: dict[str, float] = {}
    for launch in launches(
        lambda: [jax.block_until_ready((_flush_cache(large), program(*operands))) for _ in range(REPEATS)]
    ):
        if "_flush_cache" not in launch.program:
            least[launch.name] = min(launch.seconds, least.get(launch.name, 1.0))
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--batch", type=int, default=1, help="sequences, each with so many tokens")
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.exit(1, "error: this needs a GPU\n")

    data = jax.random.normal(jax.random.key(0), (8, 8192, 8192), jnp.bfloat16)
    bandwidth = 2 * data.nbytes / max(device_seconds(jnp.negative, data).values())
    rate = 2 * 8192**3 / max(device_seconds(jnp.dot, data[0], data[1]).values())
    print(f"{jax.devices()[0].device_kind}: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s in bfloat16")
    for tokens in args.tokens:
        for case in (case for case in runnable_cases(tokens, args.batch) if args.only in case.name):
            times = device_seconds(functools.partial(case.operation, backend="gpu"), *case.operands())
            seconds, kernels = sum(times.values()), [f"{t * 1e6:.1f}" for name, t in times.items() if "mosaic" in name]
            print(
                f"{tokens:5} tokens  {case.name:32} {seconds * 1e6:8.1f} µs (kernels {' + '.join(kernels) or 'none'})",
                f"{case.size_bytes / seconds / bandwidth:.0%} of bandwidth,",
                f"{case.flops / seconds / rate:.0%} of FLOP rate",
                flush=True,
            )


if __name__ == "__main__":
    main()
