"""`doctor`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import ds4jax
from ds4jax.checks import kernels_off
from ds4jax.cli.common import MODEL_HELP
from ds4jax.cli.doctor.model import model_checks, model_disk
from ds4jax.cli.doctor.report import Check, Finding, findings, line
from ds4jax.cli.doctor.system import system_checks
from ds4jax.cli.loading import DRAFTING, Loading, with_loading
from ds4jax.cli.plan import memory_lines
from ds4jax.memory import machine
from ds4jax.runtime.kernels import choose_backend
from ds4jax.runtime.opening import gpu_limits, planned
from ds4jax.runtime.self_test import compare_kernel, kernels_on


def kernel_checks(device: Any, off: frozenset[str]) -> Iterator[Check]:
    def compare(kernel: str) -> Finding:
        return Finding("ok", compare_kernel(kernel, device))

    for kernel in kernels_on(device, off):
        advice = f"run with --kernels=-{kernel}, and please report this"
        yield Check(f"kernel {kernel}", functools.partial(compare, kernel), advice)


def _machine_checks(loading: Loading) -> Iterator[Check]:
    options, limits = loading.options, gpu_limits(loading.options)
    try:
        device = machine.find_device(options.device, limits, None if options.layer_split else 1)
    except ds4jax.Ds4jaxError as error:
        missing = Finding("FAILED", str(error), "the checks below are of the CPU")
        yield Check("GPU", lambda: missing)
        device = machine.find_device("cpu", limits)
    yield from system_checks(device, limits)
    # On a CPU, the checks say why its kernels cannot be built.
    if device.platform == "cpu" or choose_backend(device, "bfloat16", (), frozenset()) != "reference":
        yield from kernel_checks(device, kernels_off("kernels", options.kernels))


def _model_checks(model: str, loading: Loading) -> Iterator[Check]:
    """Each is run before the next is asked for. Memory is planned as for `--check`."""
    options = loading.but(check=True).options
    made: dict[str, Any] = {}

    def plan() -> Finding:
        with planned(model, options) as (files, _, device, _, plan, _):
            made.update(files=files, plan=plan)
            return Finding("ok", "\n".join(memory_lines(plan, gpu=device.platform == "gpu")))

    def load() -> Finding:
        made["engine"] = ds4jax.load(model, **vars(options))
        return Finding("ok", str(made["engine"]))

    yield Check("plan", plan, "the checks of the model cannot run until this is put right")
    if made:
        with contextlib.closing(made["files"]):
            yield Check("model's disk", lambda: model_disk(made["files"], made["plan"]), "see that the file is whole")
        yield Check("model", load, "the checks of the model cannot run until this is put right")
    if "engine" in made:
        yield from model_checks(made["engine"])


@with_loading(without=("parallel", *DRAFTING), auto_profile=False)
def doctor(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: test the machine alone.")] = None,
    *,
    loading: Loading,
) -> None:
    """Test this machine, and a model if one is given, and print a report for a bug tracker."""
    loading.stay_alone("doctor")
    statuses = []
    for checks in (_machine_checks(loading), () if model is None else _model_checks(model, loading)):
        for name, finding in findings(checks):
            print(line(name, finding), flush=True)
            statuses.append(finding.status)
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "warning", "FAILED")))
    if "FAILED" in statuses:
        raise typer.Exit(1)
