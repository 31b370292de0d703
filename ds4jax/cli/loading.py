"""The flags that say how to load a model, which several commands share."""

import contextlib
import dataclasses
import functools
import inspect
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import jax
import typer

import ds4jax
from ds4jax.api.loading import VRAM_RESERVE_MIB
from ds4jax.checks import budget_bytes, chunk_setting, file_path, limit_bytes, one_of
from ds4jax.cli.common import UsageError, checking_flags, progress_bar, say
from ds4jax.runtime.kernels import kernels_off
from ds4jax.runtime.opening import DTYPES, KV_TYPES
from ds4jax.runtime.split.settings import split_setting

PATIENCE_SECONDS = 30  # JAX counts a trace within another twice

Context = Annotated[
    int | None,
    typer.Option(
        "--ctx", "-c", "--max-context", min=1, help="The most tokens to hold. Default: 32,768 if there is room."
    ),
]
Mtp = Annotated[str | None, typer.Option(help="A GGUF with the model's draft head. Implies --spec 4.")]


def _option(text: str, *names: str, check: Callable[[str, str], object] | None = None, **settings: Any) -> Any:
    def checked(option: typer.CallbackParam, value: str | None) -> str | None:
        with checking_flags():
            if check and value is not None:
                check(option.opts[0], value)
        return value

    return typer.Option(*names, help=text, callback=checked, rich_help_panel="Loading", **settings)


_budget = functools.partial(budget_bytes, expert_bytes=1)
_CLUSTER = ("coordinator", "processes", "process_id")


def _address(name: str, value: str) -> None:
    if not (match := re.fullmatch(r"[\w.:\[\]-]+:([0-9]{1,5})", value, re.ASCII)) or not 0 < int(match[1]) < 65536:
        raise ds4jax.Ds4jaxError(f"{name} must be a host and a port, such as node1:7100, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Loading:
    expert_cache: Annotated[
        str, _option("Device memory for experts: auto, a size such as 12GiB, or a count.", check=_budget)
    ] = "auto"
    host_cache: Annotated[
        str, _option("RAM for the other experts, likewise; 0 reads every miss from disk.", check=_budget)
    ] = "auto"
    prefill_chunk: Annotated[
        str,
        _option(
            "Tokens in one prefill step: N, auto or auto:MAX.", "--prefill-chunk", "--prefill", check=chunk_setting
        ),
    ] = "auto"
    gpu_memory: Annotated[str, _option("A cap on all GPU memory taken, such as 16GiB.", check=limit_bytes)] = "auto"
    vram_reserve_mib: Annotated[int, _option("GPU memory to leave free.", min=0)] = VRAM_RESERVE_MIB
    streaming: Annotated[bool, _option("Page experts in on demand even if they all fit.", "--ssd-streaming")] = False
    prefetch: Annotated[bool, _option("Fetch a guess at the next layer's misses.")] = True
    expert_profile: Annotated[
        str | None, _option("A file that warms the pool if it exists, and is updated at exit.", check=file_path)
    ] = None
    ple_gguf: Annotated[
        str | None, _option("The GGUF with Qwen's n-gram table, if it lies apart from the model.", check=file_path)
    ] = None
    dtype: Annotated[str, _option("auto, bfloat16 or float32.", check=functools.partial(one_of, choices=DTYPES))] = (
        "auto"
    )
    kv: Annotated[
        str,
        _option("The context's caches: auto (as --dtype) or int8.", check=functools.partial(one_of, choices=KV_TYPES)),
    ] = "auto"
    kv_resident: Annotated[
        int | None, _option("Keep Qwen's keys and values in RAM, and only this many tokens' on the GPU.", min=1)
    ] = None
    kernels: Annotated[
        str, _option("The GPU kernels to use: all, none, or all but some, as in -attention,-moe.", check=kernels_off)
    ] = "all"
    check: Annotated[bool, _option("Compare each kernel with its reference as the model runs.", "--check")] = False
    cuda: Annotated[bool, _option("Fail if there is no NVIDIA GPU.", "--cuda")] = False
    cpu: Annotated[bool, _option("Run on the CPU even if there is a GPU.", "--cpu")] = False
    layer_split: Annotated[
        str | None,
        _option("Use several GPUs: each further one's first layer, as in 16,32; or auto.", check=split_setting),
    ] = None
    coordinator: Annotated[
        str | None, _option("To split over machines: HOST:PORT, where process 0 listens.", check=_address)
    ] = None
    processes: Annotated[int | None, _option("How many processes take part in that.", min=2)] = None
    process_id: Annotated[int | None, _option("Which of them this is, from 0.", min=0)] = None

    def __post_init__(self) -> None:
        if self.cuda and self.cpu:
            raise UsageError("give one of --cuda and --cpu, not both")
        if any(given := [getattr(self, name) is not None for name in _CLUSTER]):
            if not all(given) or self.layer_split is None:
                raise UsageError("--coordinator, --processes and --process-id go together, and with --layer-split")
            if (self.process_id or 0) >= (self.processes or 0):
                raise UsageError(f"--process-id must be less than --processes, which is {self.processes}")

    def join(self) -> None:
        """Waits for the other processes, if there are any."""
        if self.coordinator:
            say(f"waiting for {self.processes} processes at {self.coordinator}")
            arguments = self.coordinator, self.processes, self.process_id
            jax.distributed.initialize(*arguments, cluster_detection_method="deactivate")

    def stay_alone(self, what: str) -> None:
        if self.coordinator:
            raise UsageError(f"{what} runs in one process: --coordinator is for run -p, perplexity, bench and plan")

    @property
    def options(self) -> dict[str, Any]:
        """For `ds4jax.load`."""
        options = {name: value for name, value in vars(self).items() if name not in ("cuda", "cpu", *_CLUSTER)}
        chunk = int(self.prefill_chunk) if self.prefill_chunk.isdigit() else self.prefill_chunk
        return options | {"prefill_chunk": chunk, "device": "cuda" if self.cuda else "cpu" if self.cpu else "auto"}

    @property
    def plan_options(self) -> dict[str, Any]:
        """For `planned`."""
        return {name: value for name, value in self.options.items() if name not in ("prefetch", "expert_profile")}

    @contextlib.contextmanager
    def engine(self, model: str, **options: Any) -> Iterator[ds4jax.Engine]:
        self.join()
        start = time.perf_counter()
        with progress_bar("loading") as progress:
            engine = ds4jax.load(model, progress=progress, **self.options, **options)
        say(f"loaded in {time.perf_counter() - start:.1f} s: {engine}")
        try:
            with noting_long_compiling() if engine._device.platform == "gpu" else contextlib.nullcontext():
                yield engine
        finally:
            if self.expert_profile:
                engine.save_expert_profile(self.expert_profile)


@contextlib.contextmanager
def noting_long_compiling() -> Iterator[None]:
    """Once, so that minutes of it do not look like a hang."""
    spent_seconds, lock = 0.0, threading.Lock()

    def count(event: str, duration_secs: float, **_: Any) -> None:
        nonlocal spent_seconds
        with lock:
            if event.startswith("/jax/core/compile/") and spent_seconds < PATIENCE_SECONDS:
                spent_seconds += duration_secs
                if spent_seconds >= PATIENCE_SECONDS:
                    say("note: compiling, which can take minutes the first time; the results are kept")

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Shows a command's `loading` parameter to typer as that class's flags."""
    flags = inspect.signature(Loading).parameters

    def wrapper(**values: Any) -> None:
        loading = Loading(**{name: values.pop(name) for name in flags})
        command(loading=loading, **values)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "loading"]
    functools.update_wrapper(wrapper, command)
    wrapper.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags.values()]}
    return wrapper
