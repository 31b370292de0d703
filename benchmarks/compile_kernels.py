"""Compiles each kernel to machine code for a card that need not be present, and shows its registers and spills.

It needs the `cuda` extra and the package `nvidia-cuda-nvdisasm`, and no GPU. The shapes are DeepSeek V4 Flash's, and
some of Qwen's. It fails if a kernel spills inside a loop.

python -m benchmarks.compile_kernels 8.6 [--tokens 1 2048] [--batch 1] [--only PATTERN] [--keep FOLDER]
"""

import argparse
import functools
import re
import shutil
import subprocess
import tempfile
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


def spills_in_loops(listing: str) -> int:
    """The loads and stores of local memory that lie between a branch and the earlier label that it goes to."""
    labels, local, looping = dict[str, int](), list[int](), set[int]()
    for place, line in enumerate(listing.splitlines()):
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = place
        elif re.search(r"\b(LDL|STL)\b", line):
            local.append(place)
        elif (branch := re.search(r"\bBRA\b.*`\((\.L_\w+)\)", line)) and branch[1] in labels:
            looping.update(own for own in local if own > labels[branch[1]])
    return len(looping)


def disassembled(binary: Binary) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.cubin)
        return subprocess.check_output([assembling.cuda_program("nvdisasm"), "--print-code", file.name], text=True)


def describe(binary: Binary, looping: int) -> str:
    (registers,), (spilled,) = (re.findall(x, binary.report) for x in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    slowed = " (the assembler warns of lost speed)" * ("Performance Loss" in binary.report)
    shared_bytes = binary.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", binary.report)))
    spills = f"{spilled} bytes spilled" + f", with {looping} such loads and stores in loops" * bool(looping)
    return f"{registers} registers, {shared_bytes // 1024} KiB shared, {spills}{slowed}"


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
    if not shutil.which(assembling.cuda_program("nvdisasm")):
        parser.exit(1, "error: this needs nvdisasm: add `--with nvidia-cuda-nvdisasm` to `uv run`\n")
    cases = [(n, case) for n in args.tokens for case in every_case(n, args.batch) if re.search(args.only, case.name)]
    faulty = 0
    for (tokens, case), numbers in [(both, start(both[1], device, both[0])) for both in cases]:
        binaries = [own for number in numbers for own in launching.builds[number].result() if own.number == number]
        looping = [spills_in_loops(disassembled(binary)) for binary in binaries]
        faulty, text = faulty + sum(map(bool, looping)), "; ".join(map(describe, binaries, looping))
        print(f"{tokens:5} tokens  {case.name:32} {text or 'no new kernel'}", flush=True)
        for binary in binaries if args.keep else ():
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{binary.name}.cubin").write_bytes(binary.cubin)
    if faulty:
        parser.exit(1, f"error: {faulty} kernels spill inside a loop\n")


if __name__ == "__main__":
    main()
