"""Seconds from the command to the first token: with empty caches, and then again with what that start kept.

python -m benchmarks.startup [--repeats 3] MODEL [FLAGS OF `ds4jax run`]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from huggingface_hub import constants

PROMPT = "Why is the sky blue?"


def start(words: list[str], cache: str) -> tuple[float, float]:
    """Returns the seconds until the model is loaded, and until there is an answer."""
    command = [sys.executable, "-m", "ds4jax", "run", *words, "-p", PROMPT, "-n", "2"]
    settings = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": constants.HF_HOME}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    began_at, lines = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=settings) as process:
        assert process.stdout and process.stderr
        while (line := process.stderr.readline()) and not line.startswith(b"loaded in "):
            lines.append(line)
        loaded_seconds = time.perf_counter() - began_at
        process.stdout.peek()  # type: ignore[attr-defined]
        answered_seconds = time.perf_counter() - began_at
        lines.append(process.communicate()[1])
    if process.returncode:
        sys.exit(b"".join(lines).decode(errors="replace").strip())
    return loaded_seconds, answered_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3)
    parser.add_argument("words", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    runs: dict[str, list[tuple[float, float]]] = {"first": [], "later": []}

    def show(name: str, loaded_seconds: float, answered_seconds: float) -> None:
        print(f"{name:22}{loaded_seconds:6.1f} s until loaded{answered_seconds:6.1f} s until a token", flush=True)

    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as cache:
            for kind, own in runs.items():
                own.append(start(args.words, cache))
                show(f"{kind} start", *own[-1])
    for kind, own in runs.items():
        show(f"median of {kind} starts", *map(statistics.median, zip(*own, strict=True)))


if __name__ == "__main__":
    main()
