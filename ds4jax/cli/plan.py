"""`plan`."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from converters import ModelFiles
from converters.downloads import Downloads
from converters.hub_names import Role
from ds4jax.cli.common import MODEL_HELP
from ds4jax.cli.loading import Loading, with_loading
from ds4jax.memory.forecast import Forecast, Rates, disk_rate, folder_rate, measure_rates, work_of, workers_rate
from ds4jax.memory.machine import CONTEXT_BYTES, LATER_BYTES, cores
from ds4jax.memory.plan import Plan, size_text
from ds4jax.options import DEFAULT_MODEL
from ds4jax.runtime.kernels import ALL_KERNELS
from ds4jax.runtime.opening import previewed
from ds4jax.runtime.split.peers import join

WORKERS_GAIN = 1.15  # for less, equal logits are worth more


def _section(title: str, rows: dict[str, int]) -> Iterator[str]:
    yield f"{title:52}{size_text(sum(rows.values())):>10}"
    yield from (f"  {name:50}{size_text(size):>10}" for name, size in rows.items() if size)


def _device_rows(plan: Plan) -> dict[str, int]:
    experts, slots = sum(pool.keys for pool in plan.pools), sum(pool.slots for pool in plan.pools)
    context = f"context of {plan.context:,} tokens" + (f" ({plan.kv_resident:,} here)" if plan.kv_resident else "")
    return {
        "dense weights": plan.dense_bytes,
        context + f", {plan.parallel} at once" * (plan.parallel > 1): plan.state_bytes,
        f"scratch for chunks of {plan.chunk:,} tokens": plan.scratch_bytes,
        f"pool of {slots:,} of {experts:,} experts": plan.pool_bytes,
        "pool of the drafter's experts": plan.draft_pool_bytes,
    }


def memory_lines(plan: Plan, *, gpu: bool) -> Iterator[str]:
    plans, in_ram = [stage.plan for stage in plan.stages] or [plan], sum(pool.host_slots for pool in plan.pools)
    cache_bytes = sum(pool.host_slots * pool.slot_bytes for pool in plan.pools)
    drafts_bytes = sum(pool.host_slots * pool.slot_bytes for pool in plan.draft_pools)
    host = {f"cache of {in_ram:,} experts": cache_bytes, "cache of the drafter's experts": drafts_bytes}
    host["read buffers"] = plan.host_bytes - cache_bytes - drafts_bytes
    host["the context's keys and values"] = plan.kv_ram_bytes
    host["the process itself"] = plan.process_bytes
    driver = {"driver and programs": (CONTEXT_BYTES + LATER_BYTES) * gpu}
    for index, (device, layers, _, own) in enumerate(plan.stages):
        title = f"Card {index} ({device.device_kind}): layers {layers[0]} to {layers[-1]}"
        yield from _section(title, _device_rows(own) | driver)
    if gpu and not plan.stages:
        yield from _section("GPU memory", _device_rows(plan) | driver)
    yield from _section("RAM", host if gpu or plan.stages else _device_rows(plan) | host)
    if any(own.streaming and pool.host_slots < pool.keys for own in plans for pool in own.pools):
        yield from _section("Disk", {"experts, read when they are missed": plan.expert_bytes})


def _download_lines(size_bytes: int) -> Iterator[str]:
    from converters.fetching import free_disk_bytes  # only here, so that other runs start without the hub's library

    free = free_disk_bytes()
    yield f"{'To download':52}{size_text(size_bytes):>10}"
    yield f"  {'free on the disk' + ', which is too little' * (free < size_bytes):50}{size_text(free):>10}"


def _disk_rate(files: ModelFiles, *, hollow: bool) -> float | None:
    """Holes are read at the speed of RAM. So for a hollow model, this is of the disk that it will be on."""
    if not hollow:
        return disk_rate(files)
    from converters.fetching import cache_disk

    return folder_rate(cache_disk())


def rates_line(rates: Rates) -> str:
    disk = f"reading experts {rates.disk / 1e9:.2f} GB/s" if rates.disk else "but not the disk, whose time is left out"
    return (
        f"Measured: GPU memory {rates.memory / 1e9:,.0f} GB/s, arithmetic {rates.arithmetic / 1e12:,.0f} TFLOP/s, "
        f"link {rates.link / 1e9:.1f} GB/s, {disk}"
    )


def speed_lines(plan: Plan, forecast: Forecast) -> Iterator[str]:
    yield "Expected tokens/s at a short context, without drafts"
    yield f"  {f'prefill of {plan.chunk:,} tokens':50}{forecast.prefill():10,.0f}"
    expected, _, spread = forecast.decode_text().partition(" ")
    yield f"  {'decode':50}{expected:>10} {spread}".rstrip()
    if (share := plan.pool_bytes / plan.expert_bytes) < 1:
        yield f"    at {forecast.hit_rate:.0%} hits, going by reports for a cache of {share:.0%} of the experts"


def forecast_lines(files: ModelFiles, plan: Plan, rates: Rates, workers: int) -> Iterator[str]:
    """If no workers were asked for, it says whether some would pay."""
    work, threads = work_of(files), workers or max(1, cores() - 1)
    alone, in_ram = Forecast(work, plan, rates), any(pool.host_slots for pool in plan.pools)
    helped = Forecast(work, plan, rates, workers_rate(files, threads)) if in_ram else alone
    yield from speed_lines(plan, helped if workers else alone)
    if not workers and helped.decode(alone.hit_rate) >= WORKERS_GAIN * alone.decode(alone.hit_rate):
        yield f"With --pool-workers {threads}, decode would reach {helped.decode_text()}."
        yield "The last bits of the logits would then depend on what is cached."


@with_loading()
def plan(model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL, *, loading: Loading) -> None:
    """Show where every byte would sit and the speed to expect, without loading or downloading the model."""
    join(loading.cluster)
    with (
        Downloads() as downloads,
        previewed(model, loading.options, downloads) as (files, draft, device, compute, made, mmproj),
        contextlib.closing(files),
    ):
        gpu, extras = device.platform == "gpu", " with a draft head" * bool(draft) + ", with images," * bool(mmproj)
        print(f"{files.architecture}{extras} on {device.device_kind}")
        print(*memory_lines(made, gpu=gpu), sep="\n", flush=True)
        if draft and made.can_miss:
            print("Experts are streamed, so expect the drafter not to pay: each draft brings misses of its own.")
        if downloads.pending:
            print(*_download_lines(downloads.missing_bytes()), sep="\n")
        if made.stages:
            print("Speed is estimated only for one card: `ds4jax bench` measures it.")
        elif compute.backend == ALL_KERNELS and not loading.options.check:
            rates = measure_rates(device, _disk_rate(files, hollow=(model, Role.MODEL) in downloads.pending))
            print(rates_line(rates), *forecast_lines(files, made, rates, loading.options.pool_workers), sep="\n")
        else:
            print("Speed is estimated only for the GPU kernels, all on and unchecked: `ds4jax bench` measures it.")
