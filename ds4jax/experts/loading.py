"""Making pools, and filling them and the RAM behind them."""

import contextlib
import dataclasses
import itertools
import statistics
import timeit
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from converters import ModelFiles
from ds4jax.experts.host import READS_IN_FLIGHT, HostCache
from ds4jax.experts.link import Link, allocate, link_to
from ds4jax.experts.pager import Advance, Pager
from ds4jax.experts.pool import DECAYS, Cache, Pool
from ds4jax.experts.profile import Profile
from ds4jax.experts.slots import HALF_LIFE_TOKENS
from ds4jax.experts.traffic import Traffic
from ds4jax.experts.workers import Source, Workers, expert_seconds, link_share, start_threads
from pallas_kernels import Backend, Kernels, cpu, turned_off
from pallas_kernels.paging.board import ROUND
from pallas_kernels.paging.directory import EMPTY, Directory, stride_words
from pallas_kernels.quant import ExpertLayout

TIMED_UPLOADS = 8
RUN_BYTES = 64 << 20  # of resident experts that are read at once


class PoolPlan(NamedTuple):
    layouts: tuple[ExpertLayout, ...]  # of each layer
    layers: tuple[int, ...]
    experts: int  # in each layer
    slots: int
    host_slots: int

    @property
    def slot_words(self) -> int:
        return max(layout.record_words for layout in self.layouts)

    @property
    def slot_bytes(self) -> int:
        return 4 * self.slot_words

    @property
    def keys(self) -> int:
        return len(self.layers) * self.experts

    @property
    def expert_bytes(self) -> int:
        return self.keys * self.slot_bytes

    @property
    def blank_profile(self) -> Profile:
        return np.zeros((1 + max(self.layers), self.experts))

    @property
    def host_bytes(self) -> int:
        return (self.host_slots + READS_IN_FLIGHT + ROUND) * 4 * stride_words(self.slot_words)

    def warm_keys(self, profile: Profile) -> np.ndarray:
        """The most used experts of a profile, as many as fit."""
        uses = profile[list(self.layers)].ravel()
        return np.sort(np.argsort(-uses, kind="stable")[: min(self.slots, np.count_nonzero(uses))])

    def fill_order(self, profile: Profile) -> list[int]:
        """For RAM: the most used first, but last those that start in the pool. Equals take the layers in turn."""
        keys = np.arange(self.keys)
        in_pool = np.isin(keys, self.warm_keys(profile))
        return np.lexsort((keys % self.experts, -profile[list(self.layers)].ravel(), in_pool)).tolist()

    def loaded_bytes(self, profile: Profile) -> int:
        """What `streaming_pools` loads."""
        return (self.keys * (self.host_slots == self.keys) + len(self.warm_keys(profile))) * self.slot_bytes


def _pager(files: ModelFiles, plan: PoolPlan, link: Link) -> Pager:
    half_life = HALF_LIFE_TOKENS * len(plan.layers)  # a token makes a request in each layer
    host = HostCache(files, plan.slot_words, plan.host_slots, link, half_life=half_life)
    return Pager(host, plan.layers, plan.experts)


def _blank_words(plan: PoolPlan, device: jax.Device) -> jax.Array:
    words = jnp.zeros((plan.slots, plan.slot_words), jnp.int32, device=device).block_until_ready()
    if device.platform == "cpu":
        cpu.use_huge_pages(words)
    return words


@contextlib.contextmanager
def resident_pools(
    files: ModelFiles, plans: Sequence[PoolPlan], device: jax.Device, backend: Backend, advance: Advance
) -> Iterator[tuple[Pool, ...]]:
    """They are full at the end of the context, in which the dense weights can be loaded.

    Another thread reads one run of experts while the last is uploaded. The file cache can then serve the next start.
    """
    pools = tuple(Pool(_blank_words(plan, device), plan.layouts, plan.layers, plan.experts, backend) for plan in plans)
    counts = [min(plan.experts, max(1, RUN_BYTES // plan.slot_bytes)) for plan in plans]
    run_words = max((count * plan.slot_words for plan, count in zip(plans, counts, strict=True)), default=1)
    link, reader, runs = link_to(device), ThreadPoolExecutor(1, "ds4jax-load"), list[Future[int]]()

    def load(layer: int, first: int, records: np.ndarray, address: int) -> int:
        files.read_experts(layer, first, records)
        link.wait()
        link.upload(address, records)
        return records.nbytes

    link.pin(staging := allocate(2, run_words))
    halves = itertools.cycle(staging)
    try:
        for pool, plan, count in zip(pools, plans, counts, strict=True):
            address = pool.words.unsafe_buffer_pointer()
            for layer, first in itertools.product(plan.layers, range(0, plan.experts, count)):
                records = next(halves)[: min(count, plan.experts - first) * plan.slot_words]
                runs.append(reader.submit(load, layer, first, records.reshape(-1, plan.slot_words), address))
                address += records.nbytes
        yield pools
        for run in runs:
            advance(run.result())
    finally:
        reader.shutdown(cancel_futures=True)
        link.wait()


def _cache(directory: Directory, pager: Pager, device: jax.Device) -> Cache:
    sources = pager.board.addresses[:, :2] if pager.complete else None
    own = jax.tree.map(np.copy, (pager.tally, pager.address, pager.sharing, sources))  # steps consume them
    return Cache(*jax.device_put((directory, *own), device))


def _link_seconds(pager: Pager, device: jax.Device) -> float:
    """For one record."""
    records = pager.host.memory[-TIMED_UPLOADS:, : pager.host.record_words]  # pinned, whatever else is
    target = jnp.zeros(records.shape[1], jnp.int32, device=device).block_until_ready()

    def upload() -> None:
        for record in records:
            pager.link.upload(target.unsafe_buffer_pointer(), record)
        pager.link.wait()

    return min(timeit.repeat(upload, number=1, repeat=3)) / len(records)


def _start_workers(pagers: dict[Pager, PoolPlan], threads: int, active: int) -> tuple[Workers | None, list[Pager]]:
    """Also returns the pools that they can serve."""
    served = [pager for pager, plan in pagers.items() if threads and pager.address is not None and plan.host_slots]
    if not served:
        if threads:
            warnings.warn("pool_workers does nothing without a host cache that a GPU's kernels read", stacklevel=1)
        return None, []
    start_threads(threads)
    sources = [Source(pagers[pager].layouts, pager.host.memory, pager.board.addresses) for pager in served]
    return Workers(sources, active, served[0].link), served


def _fill_ram(pager: Pager, plan: PoolPlan, profile: Profile, advance: Advance) -> None:
    """At once, if it holds every expert."""
    pager.host.pin_slots()
    pager.complete = pager.address is not None and pager.host.pinned == plan.keys
    if plan.host_slots == plan.keys:  # in the file's order, unless the order decides which are pinned
        order = range(plan.keys) if pager.host.pinned == plan.keys else plan.fill_order(profile)
        pager.host.fetch(list(map(pager.name, order)), lambda _, record, __: advance(record.nbytes), passing=True)


def _streaming_pool(
    pager: Pager, plan: PoolPlan, profile: Profile, device: jax.Device, backend: Backend, advance: Advance
) -> Pool:
    keys, long_run = plan.warm_keys(profile), profile[list(plan.layers)]
    # However long the profile's history, it weighs like one half-life of tokens that each chose one expert.
    recent = long_run * np.minimum(1, HALF_LIFE_TOKENS / np.maximum(1, long_run.sum(1, keepdims=True)))
    owners = np.pad(keys, (0, plan.slots - keys.size), constant_values=EMPTY).astype(np.int32)
    directory = Directory.of(owners, np.stack([recent, long_run], dtype=np.float32))
    words, moves = _blank_words(plan, device), {key: slot for slot, key in enumerate(keys.tolist())}
    pager.copy(words.unsafe_buffer_pointer(), moves, passing=True, keep=False, advance=advance)
    pager.traffic = Traffic()
    return Pool(words, plan.layouts, plan.layers, plan.experts, backend, pager, _cache(directory, pager, device))


def streaming_pools(
    files: ModelFiles,
    plans: Sequence[PoolPlan],
    profile: Profile,
    device: jax.Device,
    backend: Backend,
    advance: Advance,
    workers: int = 0,
) -> tuple[Pool, ...]:
    """Boards and jobs are pinned before any pool's slots, of which the driver may allow only some."""
    link = link_to(device)
    pagers = {_pager(files, plan, link): plan for plan in plans}
    for pager, plan in pagers.items():
        # Without the kernels that read RAM, the host's own copies are quicker than their references.
        by_host = "paging" in turned_off(backend) and (isinstance(backend, Kernels) or not plan.host_slots)
        if not by_host:
            pager.open_board()
    threads, served = _start_workers(pagers, workers, files.config["expert_used_count"])
    for pager, plan in pagers.items():
        _fill_ram(pager, plan, profile, advance)
    for number, pager in enumerate(served):
        assert threads
        plan, link_seconds = pagers[pager], _link_seconds(pager, device)
        cpu_seconds = expert_seconds(statistics.mode(plan.layouts), pager.host.memory)
        if link_share(link_seconds, cpu_seconds) < 1 or not pager.complete or plan.slots < plan.experts:
            pager.share_with(threads, number, link_seconds=link_seconds, cpu_seconds=cpu_seconds)
    return tuple(_streaming_pool(pager, plan, profile, device, backend, advance) for pager, plan in pagers.items())


def emptied(pool: Pool, device: jax.Device) -> Pool:
    """In place of a streaming pool whose arrays were lost."""
    assert pool.cache and pool.pager
    uses = np.zeros((len(DECAYS), len(pool.layers), pool.experts), np.float32)
    directory = Directory.of(np.full(len(pool.words), EMPTY, np.int32), uses)
    cache = _cache(directory, pool.pager, device)
    return dataclasses.replace(pool, words=jnp.zeros(pool.words.shape, jnp.int32, device=device), cache=cache)


def _replace_lost(pools: list[Pool], device: jax.Device) -> None:
    for index, pool in enumerate(pools):
        if pool.pager and pool.lost:
            pool.words.delete()  # there is no room for both
            pools[index] = emptied(pool, device)


@contextlib.contextmanager
def settling(pools: list[Pool], device: jax.Device) -> Iterator[None]:
    """Around steps. It replaces any pool that was lost, waits for those that need the host, and raises what failed."""
    _replace_lost(pools, device)  # a step may fail after it has returned
    try:
        yield
    finally:
        _replace_lost(pools, device)
        errors = []
        for pool in pools:
            if pool.pager and pool.needs_host:
                pool.words.block_until_ready()
                errors.append(pool.pager.take_error())
        if error := next(filter(None, errors), None):
            raise error
