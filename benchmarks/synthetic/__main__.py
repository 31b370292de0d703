"""Write a synthetic GGUF: DeepSeek V4 or V4.1 in the layout of ds4's q2 file, or Qwen in that of its IQ3_XXS.

The weights are random but valid quant blocks, scaled so that the network is well
conditioned. Tensor bytes depend on the seed and the shape alone.

    python -m benchmarks.synthetic tiny.gguf --shape tiny --seed 1
    python -m benchmarks.synthetic small.gguf --shape full --alias 1    # 10.6 GB
    python -m benchmarks.synthetic full.gguf --shape full               # 86.7 GB (80.8 GiB)
    python -m benchmarks.synthetic mtp.gguf --shape full --draft        # its draft head, 3.8 GB
    python -m benchmarks.synthetic dspark.gguf --shape full --dspark    # its DSpark, 6.0 GB

Qwen is two shards, such as qwen-00001-of-00002.gguf. With --alias, n-gram tables are holes in a sparse file:
the rows are zero, and reading them never waits for the disk.

    python -m benchmarks.synthetic qwen.gguf --model qwen --shape full              # 75.8 GB
    python -m benchmarks.synthetic qwen.gguf --model qwen --shape full --alias 1    # 7.6 GB
    python -m benchmarks.synthetic mtp.gguf --model qwen --shape full --draft       # 2.8 GB
    python -m benchmarks.synthetic mmproj.gguf --model qwen --shape full --mmproj   # 0.9 GB
    python -m benchmarks.synthetic v41.gguf --model v4.1 --shape full --alias 1     # 13.9 GB

`--set layers=8` makes V4 or Qwen shallower.
`--set period=4` repeats Qwen's types every four layers, which compiles sooner. With `expert_period=48` too,
its experts keep all their types.
"""

import argparse
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.synthetic import QWEN_SHAPES, SHAPES, V41_SHAPES, write_draft, write_dspark, write_model
from benchmarks.synthetic.shapes import QwenShape
from benchmarks.synthetic.writer import write_mmproj

MODELS: dict[str, Any] = {"deepseek": SHAPES, "v4.1": V41_SHAPES, "qwen": QWEN_SHAPES}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def override(text: str) -> tuple[str, int]:
    key, _, value = text.partition("=")
    return key, positive(value)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.synthetic", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", choices=MODELS, default="deepseek")
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    parser.add_argument("--draft", action="store_true", help="write the draft head for this shape, not the model")
    parser.add_argument("--dspark", action="store_true", help="write a DeepSeek's DSpark, not the model")
    parser.add_argument("--mmproj", action="store_true", help="write Qwen's image encoder, not the model")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--alias", type=positive, metavar="N", help="store only N layers of routed experts of a type")
    parser.add_argument("--set", type=override, nargs="+", default=[], metavar="DIM=N", help="override dimensions")
    parser.add_argument("--threads", type=positive, default=min(16, os.cpu_count() or 1))
    args = parser.parse_args()

    shape = MODELS[args.model][args.shape]
    if unknown := dict(args.set).keys() - vars(shape):
        parser.error(f"argument --set: {unknown.pop()!r} is not one of {', '.join(vars(shape))}")
    shape = dataclasses.replace(shape, **dict(args.set))
    start = time.monotonic()
    try:
        if args.mmproj:
            if not isinstance(shape, QwenShape):
                parser.error("--mmproj needs --model qwen")
            paths = write_mmproj(args.output, shape, args.seed, args.threads)
        elif args.dspark or (args.draft and args.model == "v4.1"):
            if isinstance(shape, QwenShape):
                parser.error("--dspark is for DeepSeek")
            paths = write_dspark(args.output, shape, args.seed, args.threads)
        elif args.draft:
            paths = write_draft(args.output, shape, args.seed, args.threads)
        else:
            paths = write_model(args.output, shape, args.seed, args.alias, args.threads)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    seconds, size = time.monotonic() - start, sum(512 * path.stat().st_blocks for path in paths)
    print(f"{' and '.join(map(str, paths))}: {size:,} bytes in {seconds:.1f} s ({size / seconds / 1e9:.2f} GB/s)")


if __name__ == "__main__":
    main()
