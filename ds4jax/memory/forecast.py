"""The speed to expect of a plan, from a second's measurement of this machine."""

import functools
import math
import timeit
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from converters import ModelFiles
from ds4jax.experts.host import READS_IN_FLIGHT, HostCache
from ds4jax.experts.link import Link, allocate, link_to
from ds4jax.memory.plan import Plan

SAMPLE_BYTES = 256 << 20
SIDE = 4096  # of a matrix
# Fitted to DeepSeek V4 Flash on an H200: see docs/performance.md.
FLOP_SHARE, LAYER_SECONDS = 0.29, 55e-6
TABLES = ("token_embd", "tid2eid")  # a token reads one row


class Rates(NamedTuple):
    """Bytes, or floating-point operations, a second."""

    memory: float
    arithmetic: float
    link: float
    disk: float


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
    host = HostCache(files, layout.record_words, 0, Link(), half_life=1, direct=True)
    host.memory[...] = 0
    keys = [(0, expert) for expert in range(min(files.config["expert_count"], 3 * READS_IN_FLIGHT))]
    seconds = timeit.timeit(lambda: host.fetch(keys, lambda *_: None, passing=True), number=1)
    return len(keys) * layout.record_bytes / seconds


def measure_rates(files: ModelFiles, device: jax.Device) -> Rates:
    """For a GPU."""
    rounds = 16
    data = jax.random.normal(jax.device_put(jax.random.key(0), device), (SAMPLE_BYTES // 2 // SIDE, SIDE), jnp.bfloat16)

    def seconds(operation: Callable[[jax.Array], jax.Array]) -> float:
        chain = jax.jit(lambda x: functools.reduce(lambda x, _: optimization_barrier(operation(x)), range(rounds), x))
        return _least_seconds(lambda: chain(data)) / rounds

    memory = 2 * data.nbytes / seconds(jnp.negative)
    arithmetic = 2 * data.size * SIDE / seconds(lambda x: x @ (x[:SIDE] / math.sqrt(SIDE)))
    return Rates(memory, arithmetic, link_rate(device), disk_rate(files))


class Forecast:
    """Tokens a second, at a short context."""

    def __init__(self, files: ModelFiles, plan: Plan, rates: Rates) -> None:
        self._plan, layouts = plan, files.expert_layouts
        active, experts = files.config["expert_used_count"], files.config["expert_count"]
        dense = {name: info for name, info in files.tensors.items() if not name.endswith(TABLES)}
        self._token_bytes = active * sum(layout.record_bytes for layout in layouts)
        read_bytes = self._token_bytes + sum(4 * math.prod(info.packed_shape) for info in dense.values())
        self._step_seconds = read_bytes / rates.memory + len(layouts) * LAYER_SECONDS

        weights = sum(math.prod(info.shape) for name, info in dense.items() if name != "output")
        weights += active * sum(part.rows * part.columns for layout in layouts for part in layout.parts)
        self._chunk_seconds = 2 * plan.chunk * weights / (FLOP_SHARE * rates.arithmetic)
        self._touched = 1 - np.exp(-plan.chunk * active / experts)  # if routes were even

        # Misses are taken to fall evenly, though RAM will hold the commoner ones.
        on_disk = 1 - sum(pool.host_slots * pool.layout.record_bytes for pool in plan.pools) / plan.expert_bytes
        self._byte_seconds = max(1 / rates.link, on_disk / rates.disk)

    def decode(self, hit_rate: float) -> float:
        return 1 / (self._step_seconds + (1 - hit_rate) * self._token_bytes * self._byte_seconds)

    def prefill(self) -> float:
        """Of one full chunk."""
        plan = self._plan
        borrowed = sum(min(pool.slots, 2 * pool.experts) * pool.layout.record_bytes for pool in plan.pools)
        absent = plan.expert_bytes - plan.pool_bytes
        moving = self._touched * (absent and absent + borrowed) * self._byte_seconds
        overlaps = plan.chunk >= plan.long_chunk and all(pool.slots >= 2 * pool.experts for pool in plan.pools)
        return plan.chunk / (max(moving, self._chunk_seconds) if overlaps else moving + self._chunk_seconds)
