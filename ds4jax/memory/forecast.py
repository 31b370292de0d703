"""The speed to expect of a plan, from a second's measurement of this machine."""

import contextlib
import functools
import math
import mmap
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from converters import ModelFiles
from ds4jax.console import Wait
from ds4jax.experts.host import READS_IN_FLIGHT, HostCache
from ds4jax.experts.link import Link, allocate, link_to
from ds4jax.experts.workers import expert_seconds, link_share, start_threads
from ds4jax.memory.machine import build_c_library
from ds4jax.memory.plan import Plan

SAMPLE_BYTES = 256 << 20
SIDE = 4096  # of a matrix
DISK_SAMPLE_BYTES, READ_BYTES = 64 << 20, 8 << 20  # a read is about one of Flash's experts
TABLES = ("token_embd", "tid2eid")  # a token reads one row
MISS_SPREAD = 1.5  # reports for warm caches of one size have up to so many times more misses, or fewer


class Fit(NamedTuple):
    """An architecture's constants. All but `hits` are fitted to an H200: see docs/performance.md."""

    flop_share: float  # of the card's arithmetic, that prefill gets
    layer_seconds: float  # of a decode step, beyond the time that its bytes take
    paging_seconds: float  # likewise, and only when experts are streamed
    link_share: float  # of the link's rate, that streamed experts get
    hits: dict[float, float]  # by the share of the experts that the pool holds


# The first two have the hit rates that other engines' users report for real weights. Granite's are from its own routes.
FITS = {
    "deepseek4": Fit(0.29, 55e-6, 0, 1, {0.09: 0.69, 0.125: 0.73, 0.25: 0.77, 0.45: 0.81}),
    "qwen4exp": Fit(0.22, 58e-6, 40e-6, 0.84, {0.125: 0.67, 0.25: 0.81, 0.35: 0.935, 0.53: 0.98}),
    "granitemoe": Fit(0.29, 55e-6, 0, 1, {0.1: 0.234, 0.25: 0.487, 0.5: 0.78, 0.75: 0.942}),
}
FITS["deepseek41"] = FITS["deepseek4"]  # until it has been measured


class Rates(NamedTuple):
    """Bytes, or floating-point operations, a second."""

    memory: float
    arithmetic: float
    link: float
    disk: float | None  # None if it could not be measured


class Work(NamedTuple):
    """What a token takes."""

    architecture: str
    active: int  # experts in a layer
    dense_bytes: int  # that decode reads
    weights: int  # that prefill multiplies by, the experts' included


def work_of(files: ModelFiles) -> Work:
    active = files.config["expert_used_count"]
    dense = {name: info for name, info in files.tensors.items() if not name.endswith(TABLES)}
    weights = sum(math.prod(info.shape) for name, info in dense.items() if name != "output")
    weights += active * sum(part.rows * part.columns for layout in files.expert_layouts for part in layout.parts)
    return Work(files.architecture, active, sum(4 * math.prod(info.packed_shape) for info in dense.values()), weights)


def _least_seconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=4))


def link_rate(device: jax.Device) -> float:
    link, memory = link_to(device), allocate(1, SAMPLE_BYTES // 4)
    target = jnp.zeros(memory.shape, jnp.int32, device=device).block_until_ready()
    memory[...] = 1
    link.pin(memory)

    def copy() -> None:
        link.upload(target.unsafe_buffer_pointer(), memory)
        link.wait()

    return memory.nbytes / _least_seconds(copy)


def disk_rate(files: ModelFiles) -> float:
    """Of reading some of the first layer's experts as a miss would be read: from the file cache, if they are there."""
    layout = files.expert_layouts[0]
    host = HostCache(files, layout.record_words, 0, Link(), half_life=1)
    host.memory[...] = 0
    with contextlib.suppress(OSError):
        build_c_library()
    keys = [(0, expert) for expert in range(min(files.config["expert_count"], 3 * READS_IN_FLIGHT))]
    seconds = timeit.timeit(lambda: host.fetch(keys, lambda *_: None, passing=True), number=1)
    return len(keys) * layout.record_bytes / seconds


def folder_rate(folder: Path) -> float | None:
    """Of direct reads of a new file there. None if it cannot be written, or the file system has no direct reads."""
    with (
        contextlib.suppress(OSError, AttributeError),
        tempfile.NamedTemporaryFile(dir=folder) as file,
        mmap.mmap(-1, READ_BYTES) as memory,
    ):
        file.write(os.urandom(DISK_SAMPLE_BYTES))
        file.flush()
        os.fsync(file.fileno())
        with open(os.open(file.name, os.O_DIRECT), "rb", 0) as direct:
            start = time.perf_counter()
            count = sum(direct.readinto(memory) or 0 for _ in range(DISK_SAMPLE_BYTES // READ_BYTES))
            return count / (time.perf_counter() - start)
    return None


def workers_rate(files: ModelFiles, threads: int) -> float:
    """Of computing the first layer's kind of expert on so many of the CPU's threads, for one token."""
    layout = files.expert_layouts[0]
    records = allocate(max(1, SAMPLE_BYTES // layout.record_bytes), layout.record_words)
    records[...] = 0
    start_threads(threads)
    return layout.record_bytes / expert_seconds(layout, records)


def measure_rates(device: jax.Device, disk: float | None) -> Rates:
    """For a GPU."""
    rounds, shape = 16, (SAMPLE_BYTES // 2 // SIDE, SIDE)

    def seconds(operation: Callable[[jax.Array], jax.Array]) -> float:
        chain = jax.jit(lambda x: functools.reduce(lambda x, _: optimization_barrier(operation(x)), range(rounds), x))
        return _least_seconds(lambda: chain(data)) / rounds

    with Wait("measuring the GPU") as wait:
        wait(0, 3)
        data = jax.random.normal(jax.device_put(jax.random.key(0), device), shape, jnp.bfloat16)
        memory = 2 * data.nbytes / seconds(jnp.negative)
        wait(1, 3)
        arithmetic = 2 * data.size * SIDE / seconds(lambda x: x @ (x[:SIDE] / math.sqrt(SIDE)))
        wait(2, 3)
        return Rates(memory, arithmetic, link_rate(device), disk)


def reported_hit_rate(fit: Fit, share: float) -> float:
    """Between reports it follows the share's square root, since the first slots hold the most used experts."""
    return float(np.interp(math.sqrt(share), np.sqrt([0, *fit.hits, 1]), [0, *fit.hits.values(), 1]))


class Forecast:
    """Tokens a second, at a short context and without drafts."""

    def __init__(self, work: Work, plan: Plan, rates: Rates, workers: float = 0) -> None:
        """`workers` is their rate, if there are any."""
        self._plan, fit = plan, FITS.get(work.architecture, FITS["granitemoe"])
        layers, share = sum(len(pool.layers) for pool in plan.pools), work.active / plan.pools[0].experts
        self.hit_rate = reported_hit_rate(fit, plan.pool_bytes / plan.expert_bytes)
        token_bytes = share * plan.expert_bytes
        layer_seconds = fit.layer_seconds + fit.paging_seconds * plan.streaming
        self._step_seconds = (work.dense_bytes + token_bytes) / rates.memory + layers * layer_seconds
        self._chunk_seconds = 2 * plan.chunk * work.weights / (fit.flop_share * rates.arithmetic)
        self._touched = 1 - np.exp(-plan.chunk * share)  # if routes were even

        # Misses are taken to fall evenly, though RAM will hold the commoner ones.
        on_disk = 1 - sum(pool.host_slots * pool.slot_bytes for pool in plan.pools) / plan.expert_bytes
        disk_seconds = on_disk / rates.disk if rates.disk else 0
        self._byte_seconds = max(1 / (fit.link_share * rates.link), disk_seconds)

        def missing(count: int) -> float:
            """A token's wait, if it misses so many in every layer. The workers take whole experts."""
            link, helps = 1 / (fit.link_share * rates.link), workers and link_share(1 / rates.link, 1 / workers) < 1
            shared = range(count + 1 if helps else 1)
            split = min(max((count - taken) * link, taken and taken / workers) for taken in shared)
            return token_bytes / work.active * max(split, count * disk_seconds)

        self._miss_seconds = [missing(count) for count in range(work.active + 1)]

    def decode(self, hit_rate: float) -> float:
        most = len(self._miss_seconds) - 1
        odds = [math.comb(most, n) * (1 - hit_rate) ** n * hit_rate ** (most - n) for n in range(most + 1)]
        return 1 / (self._step_seconds + float(np.dot(odds, self._miss_seconds)))

    def decode_text(self) -> str:
        """The expected figure; and its range, if experts are missed."""
        misses = [min(1, factor * (1 - self.hit_rate)) for factor in (1, MISS_SPREAD, 1 / MISS_SPREAD)]
        speeds = [self.decode(1 - missed) for missed in misses]
        expected, low, high = (f"{speed:,.{int(speeds[0] < 10)}f}" for speed in speeds)
        return expected if low == high else f"{expected} ({low} to {high})"

    def prefill(self) -> float:
        """Of one full chunk."""
        plan = self._plan
        borrowed = sum(min(pool.slots, 2 * pool.experts) * pool.slot_bytes for pool in plan.pools)
        absent = plan.expert_bytes - plan.pool_bytes
        moving = self._touched * (absent and absent + borrowed) * self._byte_seconds
        # A layer is loaded ahead as far as its pool has room, beside the layer before if that is in the same pool.
        shares = np.array([pool.keys for pool in plan.pools]) / sum(pool.keys for pool in plan.pools)
        layers = np.array([pool.slots / pool.experts for pool in plan.pools])
        ahead = shares @ (shares * (layers - 1).clip(0, 1) + (1 - shares) * layers.clip(0, 1))
        hidden = (plan.chunk >= plan.long_chunk) * ahead * min(moving, self._chunk_seconds)
        return float(plan.chunk / (moving + self._chunk_seconds - hidden))
