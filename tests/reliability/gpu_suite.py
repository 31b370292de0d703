"""The GPU suite: the kernels' and models' tests on the card, then the kernels' under each tool of compute-sanitizer.

    uv run --extra cuda python -m tests.reliability.gpu_suite

It fails if a test fails or a tool reports anything outside cuBLAS, even a warning. To fit a short slot, choose stages
and tests:

    python -m tests.reliability.gpu_suite tests/pallas_kernels/test_moe.py -k batch --stages memcheck racecheck

compute-sanitizer comes with the CUDA toolkit, and in NVIDIA's package nvidia-cuda-sanitizer-api.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pallas_kernels import KERNELS

ROOT = Path(__file__).parents[2]
# Padding turns an overrun into the next allocation into an error too.
# A CUDA call that fails is XLA's to handle; if it matters, the test fails.
# XLA's own scatter, in the references, reads a few words past a short array of indices. So memcheck watches only our
# kernels. Racecheck must watch all: it crashes in a cuBLAS product that it is told to leave out.
_MEMCHECK = ["--padding", "4096", "--report-api-errors", "no", "--kernel-name", "kns=mosaic_gpu_kernel"]
TOOLS = {"memcheck": _MEMCHECK, "racecheck": [], "synccheck": []}
# One of cuBLAS's kernels for Hopper is said to race with itself. That is shown, but is not ours to mend.
_CUBLAS_RACE = re.compile(r"Race reported between \w+ access at nvjet_.*\n(?:=+ +and \w+ access at nvjet_.*\n)+=+ *\n")
KERNEL_TESTS = [f"tests/pallas_kernels/test_{name}.py" for name in (*KERNELS, "gradients", "records", "rope_positions")]
MODEL_TESTS = ["tests/models", "tests/reliability/test_shapes.py"]
FINDERS = ("memcheck", "racecheck")  # which must also find the faults of `faulty_kernel`
REPORTED = 86  # an exit status that pytest does not use


def has_gpu() -> bool:
    """Asks another process, so that this one holds none of the card's memory."""
    probe = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run(probe, capture_output=True, env=environment).returncode == 0


def find_sanitizer(named: str | None) -> str:
    packaged = Path(sysconfig.get_path("purelib"), "nvidia/cu13/compute-sanitizer")
    folders = os.environ.get("PATH", ""), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"), packaged
    if found := shutil.which(named or "compute-sanitizer", path=os.pathsep.join(map(str, folders))):
        return os.path.abspath(found)
    sys.exit(f"error: {named or 'compute-sanitizer'} was not found; install the CUDA toolkit, or pass --sanitizer PATH")


def _fault(status: int) -> str | None:
    return {0: None, 5: "no test was chosen"}.get(status, f"exit status {status}")


def sanitize(sanitizer: str, tool: str, command: list[str], *, show: bool = True) -> str | None:
    """Returns what went wrong, if anything did."""
    # XLA's other allocators round to 2 MiB or more, which hides an overrun. A command buffer would hide which launch.
    # Tuning the references' products would only add launches to check.
    flags = os.environ.get("XLA_FLAGS", ""), "--xla_gpu_enable_command_buffer=", "--xla_gpu_autotune_level=0"
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": " ".join(flags).strip(),
    }
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        # Toolkit 13.0's sanitizer crashes if it follows XLA into the assembler's processes.
        options = "--tool", tool, *TOOLS[tool], "--target-processes", "application-only"
        # A report can be lost unless the host waits for the stream, which JAX may never do.
        options += "--force-blocking-launches", "--error-exitcode", str(REPORTED), "--log-file", file.name
        options += "--launch-timeout", "120"  # on a busy host it gives up attaching, and the tests then never start
        command = [sanitizer, *options, *command]
        status = subprocess.run(command, cwd=ROOT, env=environment, capture_output=not show).returncode
        log = Path(file.name).read_text(errors="replace")
    print(log * show, end="", flush=True)
    summaries = re.findall(r"^=+ \w+ SUMMARY: (.*)", log, re.MULTILINE)
    if reports := [summary for summary in summaries if re.search("[1-9]", summary)]:
        if not reports[0].startswith(f"{len(_CUBLAS_RACE.findall(log))} hazard"):
            return reports[0]
        status = 0 if status == REPORTED and "application returned an error" not in log else status
    return _fault(status) or (None if summaries else "the sanitizer gave no summary")


def main(words: list[str] | None = None) -> int:
    stages = ["tests", *TOOLS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", help="tests to run at every stage, from the repository's root")
    parser.add_argument("-k", default="", help="pytest's filter on the tests' names")
    parser.add_argument("-n", type=int, default=1, help="processes, which share the tests and the card")
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--sanitizer", help="the path of compute-sanitizer")
    args = parser.parse_args(words)
    if args.n < 1:
        parser.error("-n must be at least 1")
    if not has_gpu():
        sys.exit("error: JAX finds no NVIDIA GPU; check the driver, and install the `cuda` extra")
    sanitizer = find_sanitizer(args.sanitizer) if TOOLS.keys() & set(args.stages) else ""

    def run(stage: str, share: int) -> str | None:
        """A share past the last is the faulty kernel."""
        pytest = [sys.executable, "-m", "pytest", "-q", "-n0", f"--share={share}/{args.n}", f"--programs={programs}"]
        pytest += ["-m", "", "-k", args.k, *(args.paths or KERNEL_TESTS + MODEL_TESTS * (stage not in TOOLS))]
        if share == args.n:
            seen = sanitize(sanitizer, stage, [sys.executable, "-m", "tests.reliability.faulty_kernel"], show=False)
            return None if seen and re.match(r"\d+ (error|hazard)", seen) else "a planted fault went unseen"
        if stage in TOOLS:
            return sanitize(sanitizer, stage, pytest)
        return _fault(subprocess.run(pytest, cwd=ROOT).returncode)

    faults = []
    with tempfile.TemporaryDirectory() as programs, ThreadPoolExecutor(args.n + 1) as runners:
        for stage in args.stages:
            start = time.monotonic()
            shares = range(args.n + (stage in FINDERS))
            fault = "; ".join(filter(None, runners.map(run, [stage] * len(shares), shares)))
            verdict = f"FAILED: {fault}" if fault else "passed"
            print(f"{stage}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
            faults += [stage] if fault else []
    print(f"failed: {', '.join(faults)}" if faults else "every stage passed")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
