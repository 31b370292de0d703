"""Options and output that the commands share. Only results go to standard output."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

import ds4jax
from ds4jax.engine.checks import budget_bytes, one_of
from ds4jax.engine.loading import DTYPES
from ds4jax.engine.plan import MAX_CHUNK

MODEL_HELP = "A checkpoint folder, GGUF file, safetensors folder or hub id."


class UsageError(typer.TyperException):
    exit_code = 2


@contextlib.contextmanager
def checking_flags() -> Iterator[None]:
    """What the Python interface refuses in here counts as a bad command line."""
    try:
        yield
    except ds4jax.Ds4jaxError as error:
        raise UsageError(str(error)) from None


def _check_budget(option: typer.CallbackParam, value: str) -> str:
    with checking_flags():
        budget_bytes(option.opts[0], value, expert_bytes=1)
    return value


def _check_dtype(value: str) -> str:
    with checking_flags():
        return one_of("--dtype", value, DTYPES)


Context = Annotated[
    int | None, typer.Option("--ctx", "-c", min=1, help="The most tokens to hold. Default: 32,768 if there is room.")
]
ExpertCache = Annotated[
    str, typer.Option(callback=_check_budget, help="Device memory for experts: auto, a size such as 12GiB, or a count.")
]
HostCache = Annotated[
    str, typer.Option(callback=_check_budget, help="RAM for the other experts, likewise; 0 reads every miss from disk.")
]
PrefillChunk = Annotated[int | None, typer.Option(min=1, max=MAX_CHUNK, help="The most tokens in one prefill step.")]
Dtype = Annotated[str, typer.Option(callback=_check_dtype, help="auto, bfloat16 or float32.")]
Cuda = Annotated[bool, typer.Option("--cuda", help="Fail if there is no NVIDIA GPU.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Streaming = Annotated[bool, typer.Option("--ssd-streaming", help="Read experts on demand even if they all fit.")]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. Elsewhere, a line for each tenth, at most one a second."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = label, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=console, transient=True)
        task = bar.add_task(label)

        def draw(done: int, total: int) -> None:
            if not bar.live.is_started:  # only now, so that a download can show its own
                bar.start()
                console.show_cursor()  # Ctrl-C would leave it hidden
            bar.update(task, completed=done, total=total)

        try:
            yield draw
        finally:
            bar.stop()
        return
    shown, shown_at = 0, time.monotonic()

    def write(done: int, total: int) -> None:
        nonlocal shown, shown_at
        if (percent := 100 * done // max(1, total)) >= shown + 10 and time.monotonic() >= shown_at + 1:
            say(f"{label}: {percent}%")
            shown, shown_at = percent, time.monotonic()

    yield write


def device_name(*, cuda: bool, cpu: bool) -> str:
    if cuda and cpu:
        raise UsageError("give one of --cuda and --cpu, not both")
    return "cuda" if cuda else "cpu" if cpu else "auto"


def load_engine(model: str, *, prefill_chunk: int | None, **options: Any) -> ds4jax.Engine:
    start = time.perf_counter()
    with progress_bar("loading") as progress:
        engine = ds4jax.load(model, prefill_chunk=prefill_chunk or "auto", progress=progress, **options)
    say(f"loaded in {time.perf_counter() - start:.1f} s: {engine}")
    return engine
