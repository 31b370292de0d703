"""The flags that say how to load and run a model, which are made from the options' own declarations."""

import contextlib
import dataclasses
import functools
import inspect
import re
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import typer

import ds4jax
from ds4jax.checks import budget_bytes
from ds4jax.cli.common import UsageError, checking_flags
from ds4jax.console import say
from ds4jax.options import ClusterOptions, DraftOptions, LoadOptions, Options, option
from ds4jax.runtime.split.peers import join

DRAFTING = ("spec", "spec_min_p", "mtp", "auto_mtp", "mtp_vocab", "dspark")  # flags that mean nothing to some commands


@dataclasses.dataclass(frozen=True)
class _Aliases:
    """The flags for `LoadOptions.device`, and ds4's for `expert_cache` and `mtp`."""

    cuda: bool = option(False, "Fail if there is no NVIDIA GPU.", None, "--cuda", kind=bool)
    cpu: bool = option(False, "Run on the CPU even if there is a GPU.", None, "--cpu", kind=bool)
    backend: str | None = option(None, "The same as --cuda or --cpu.", kind=Literal["cuda", "cpu"])
    ssd_streaming_cache_experts: str | None = option(None, "--expert-cache, with GB read as GiB.", budget_bytes)
    dspark: bool = option(False, "Says that --mtp names DSpark, which is not needed.", None, "--dspark", kind=bool)

    def options(self) -> dict[str, str]:
        if len(devices := {name for name in ("cuda", "cpu") if getattr(self, name) or self.backend == name}) > 1:
            raise UsageError("give one of --cuda and --cpu, not both")
        size = re.sub("(?i)gb$", "GiB", self.ssd_streaming_cache_experts or "")
        return {"device": min(devices, default="auto")} | ({"expert_cache": size} if size else {})


@dataclasses.dataclass(frozen=True)
class Loading:
    options: LoadOptions
    drafts: DraftOptions
    cluster: ClusterOptions

    def __post_init__(self) -> None:
        if any(given := [value is not None for value in vars(self.cluster).values()]):
            if not all(given) or self.options.layer_split is None:
                raise UsageError("--coordinator, --processes and --process-id go together, and with --layer-split")
            if (self.cluster.process_id or 0) >= (self.cluster.processes or 0):
                raise UsageError(f"--process-id must be less than --processes, which is {self.cluster.processes}")

    def but(self, **changes: Any) -> "Loading":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def stay_alone(self, what: str) -> None:
        if self.cluster.coordinator:
            raise UsageError(f"{what} runs in one process, so it takes no --coordinator")

    @contextlib.contextmanager
    def engine(self, model: str) -> Iterator[ds4jax.Engine]:
        join(self.cluster)
        start = time.perf_counter()
        engine = ds4jax.load(model, **vars(self.options))
        say(f"loaded in {time.perf_counter() - start:.1f} s: {engine}")
        try:
            yield engine
        finally:
            if self.options.expert_profile:
                engine.save_expert_profile(self.options.expert_profile)
            engine.loaded.keep_profile()


def _parameter(field: dataclasses.Field, default: Any, panel: str | None) -> inspect.Parameter:
    def checked(flag: typer.CallbackParam, value: Any) -> Any:
        with checking_flags():
            if field.metadata["check"] and value is not None:
                field.metadata["check"](flag.opts[0], value)
        return value

    about = field.metadata
    text = about["text"] if default == field.default else about["text"].partition(" Default:")[0]
    flag = typer.Option(*about["flags"], help=text, callback=checked, rich_help_panel=panel)
    kind = Annotated[about["kind"] if default is not None else about["kind"] | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def with_loading(
    *, without: tuple[str, ...] = (), own: type[Options] | None = None, **defaults: Any
) -> Callable[[Callable[..., None]], Any]:
    """Shows a command's `loading` parameter to typer as the options' flags; and its `options`, if it has its `own`."""
    kinds: list[Any] = [LoadOptions, DraftOptions, ClusterOptions, _Aliases, *filter(None, [own])]
    fields = {kind: [f for f in dataclasses.fields(kind) if f.name not in ("device", *without)] for kind in kinds}
    flags = [
        _parameter(field, defaults.get(field.name, field.default), None if kind is own else "Loading")
        for kind in kinds
        for field in fields[kind]
    ]

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            with checking_flags():
                given = [kind(**{f.name: values.pop(f.name) for f in fields[kind]}) for kind in kinds]
            loading = Loading(*given[:3]).but(**given[3].options())
            if given[3].dspark and not loading.options.mtp:
                raise UsageError("--dspark needs the drafter's file: give --mtp-model FILE")
            values |= {"options": given[4]} if own else {}
            drafts = "spec" not in without and loading.drafts.spec not in (0, 1)
            command(loading=loading if drafts else loading.but(auto_mtp=False), **values)

        plain = inspect.signature(command).parameters
        every = [*(plain[name] for name in plain if name not in ("loading", "options")), *flags]
        wrapper.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return wrapper

    return decorate
