"""Compiles each kernel to machine code for a card that need not be present, and shows its registers and spills.

It needs the `cuda` extra, and no GPU. The shapes are DeepSeek V4 Flash's, and some of Qwen's.

python -m benchmarks.compile_kernels 8.6 [--tokens 1 2048] [--batch 1] [--only PATTERN] [--keep FOLDER]
"""

import argparse
import functools
import re
from pathlib import Path
from unittest import mock

import jax

from benchmarks.cases import Case, every_case
from pallas_kernels.binaries import assembling, launching
from pallas_kernels.binaries.overlap import overlapping
from pallas_kernels.binaries.tasks import Binary
from pallas_kernels.matmul.matvec import MAX_TOKENS

ARCHITECTURES = ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "12.1"]


def start(case: Case, device: jax.Device, tokens: int) -> list[int]:
    """Returns the numbers of the kernels that no earlier case has."""
    known = set(launching.builds)
    with (
        jax.default_device(device),
        mock.patch.object(launching, "works", lambda: True),
        overlapping(tokens <= MAX_TOKENS),
    ):
        jax.eval_shape(functools.partial(case.operation, backend="gpu"), *jax.eval_shape(case.operands))
    return [number for number in launching.builds if number not in known]


def describe(binary: Binary) -> str:
    (registers,), (spilled,) = (re.findall(x, binary.report) for x in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    slowed = " (the assembler warns of lost speed)" * ("Performance Loss" in binary.report)
    shared_bytes = binary.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", binary.report)))
    return f"{registers} registers, {shared_bytes // 1024} KiB shared, {spilled} bytes spilled{slowed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--batch", type=int, default=1, help="sequences, each with so many tokens")
    parser.add_argument("--only", default="", help="compile the cases whose name matches this")
    parser.add_argument("--keep", type=Path, help="a folder for the machine code, which `nvdisasm` reads")
    args = parser.parse_args()
    assembling.leave_the_gpu_alone()
    try:
        device = assembling.card(args.architecture)
    except RuntimeError as error:
        parser.exit(1, f"error: this needs the 'cuda' extra: {str(error).splitlines()[0]}\n")
    cases = [(n, case) for n in args.tokens for case in every_case(n, args.batch) if re.search(args.only, case.name)]
    for (tokens, case), numbers in [(both, start(both[1], device, both[0])) for both in cases]:
        binaries = [own for number in numbers for own in launching.builds[number].result() if own.number == number]
        print(f"{tokens:5} tokens  {case.name:32} {'; '.join(map(describe, binaries)) or 'no new kernel'}", flush=True)
        for binary in binaries if args.keep else ():
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{binary.name}.cubin").write_bytes(binary.cubin)


if __name__ == "__main__":
    main()
