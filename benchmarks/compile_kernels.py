"""Compiles each kernel to machine code for a card that need not be present, and shows its registers and spills.

It needs the `cuda` extra and the package `nvidia-cuda-nvdisasm`, and no GPU. The shapes are DeepSeek V4 Flash's, and
some of Qwen's; or with `--layout`, those of published files' own programs. It fails if a kernel spills inside a loop.

python -m benchmarks.compile_kernels 8.6 [--tokens 1 2048] [--batch 1] [--only PATTERN] [--layout ...] [--keep FOLDER]
"""

import argparse
import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.cases import every_case
from benchmarks.lowering import CONTEXT, lowered, opened_hollow
from benchmarks.synthetic.layouts import LAYOUTS
from ds4jax.runtime.widened import widened
from pallas_kernels.binaries import assembling, launching
from pallas_kernels.binaries.overlap import overlapping
from pallas_kernels.binaries.tasks import Binary
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.simt import launch

ARCHITECTURES = ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "12.1"]


def of_cases(counts: list[int], batch: int, only: str) -> Iterator[str]:
    """Yields each one's name, once its kernels' builds have started."""
    for tokens, case in ((n, case) for n in counts for case in every_case(n, batch) if re.search(only, case.name)):
        with overlapping(tokens <= MAX_TOKENS):
            jax.eval_shape(functools.partial(case.operation, backend="gpu"), *jax.eval_shape(case.operands))
        yield f"{tokens:5} tokens  {case.name:32}"


def of_layouts(names: Iterable[str], chunks: list[int]) -> Iterator[str]:
    """Likewise, for each one's decode loop and its layers' prefills."""
    for name in names:
        with opened_hollow(LAYOUTS[name]) as files:
            own = widened(files, jnp.dtype("bfloat16"))
            yield from (f"{name}: {program:26}" for program, _ in lowered(own, None, chunks, CONTEXT))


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
    """Nothing, unless it spills: this takes as long as assembling."""
    if " 0 bytes spill stores" in binary.report:
        return ""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.cubin)
        return subprocess.check_output([assembling.cuda_program("nvdisasm"), "--print-code", file.name], text=True)


def describe(binary: Binary, looping: int) -> str:
    (registers,), (spilled,) = (re.findall(x, binary.report) for x in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    slowed = " (the assembler warns of lost speed)" * ("Performance Loss" in binary.report)
    shared_bytes = binary.shared_bytes + sum(map(int, re.findall(r"(\d+) bytes smem", binary.report)))
    kernel = binary.name.partition("_mosaic")[0]
    spills = f"{spilled} bytes spilled" + f", with {looping} such loads and stores in {kernel}'s loops" * bool(looping)
    return f"{registers} registers, {shared_bytes // 1024} KiB shared, {spills}{slowed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architecture", choices=ARCHITECTURES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--batch", type=int, default=1, help="sequences, each with so many tokens")
    parser.add_argument("--only", default="", help="compile the cases whose name matches this")
    parser.add_argument("--layout", nargs="*", choices=LAYOUTS, help="alone, all; `--tokens` are then sizes of chunks")
    parser.add_argument("--keep", type=Path, help="a folder for the machine code, which `nvdisasm` reads")
    args = parser.parse_args()
    assembling.leave_the_gpu_alone()
    try:
        assembling.card(args.architecture)
    except RuntimeError as error:
        parser.exit(1, f"error: this needs the 'cuda' extra: {str(error).splitlines()[0]}\n")
    if not shutil.which(assembling.cuda_program("nvdisasm")):
        parser.exit(1, "error: this needs nvdisasm: add `--with nvidia-cuda-nvdisasm` to `uv run`\n")
    cases = of_cases(args.tokens, args.batch, args.only)
    names = cases if args.layout is None else of_layouts(args.layout or LAYOUTS, args.tokens)
    with (
        mock.patch.object(launching, "works", lambda: True),
        mock.patch.object(launch, "architecture", lambda: args.architecture),
    ):
        ends, faulty, first = [(name, len(launching.builds)) for name in names], 0, 0
    for name, end in ends:
        builds, first = list(launching.builds.items())[first:end], end
        binaries = [own for number, build in builds for own in build.result() if own.number == number]
        looping = [spills_in_loops(disassembled(binary)) for binary in binaries]
        faulty, text = faulty + sum(map(bool, looping)), "; ".join(map(describe, binaries, looping))
        print(name, text or "no new kernel", flush=True)
        for binary in binaries if args.keep else ():
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{binary.name}.cubin").write_bytes(binary.cubin)
    if faulty:
        parser.exit(1, f"error: {faulty} kernels spill inside a loop\n")


if __name__ == "__main__":
    main()
