"""Making pools, and filling them and the RAM behind them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from converters import ModelFiles
from ds4jax.experts.host import READS_IN_FLIGHT, HostCache
from ds4jax.experts.link import link_to
from ds4jax.experts.pager import Advance, Pager
from ds4jax.experts.pool import DECAYS, Cache, Pool
from ds4jax.experts.profile import Profile
from ds4jax.experts.slots import HALF_LIFE_TOKENS
from ds4jax.experts.traffic import Traffic
from pallas_kernels import Backend, Kernels
from pallas_kernels.paging.directory import EMPTY, Directory, stride_words
from pallas_kernels.quant import ExpertLayout
from pallas_kernels.simt.remote import address_of


class PoolPlan(NamedTuple):
    layout: ExpertLayout
    layers: tuple[int, ...]
    experts: int  # in each layer
    slots: int
    host_slots: int

    @property
    def keys(self) -> int:
        return len(self.layers) * self.experts

    @property
    def host_bytes(self) -> int:
        return (self.host_slots + READS_IN_FLIGHT) * 4 * stride_words(self.layout.record_words)

    def warm_keys(self, profile: Profile) -> np.ndarray:
        """The most used experts of a profile, as many as fit."""
        uses = profile[list(self.layers)].ravel()
        return np.sort(np.argsort(-uses, kind="stable")[: min(self.slots, np.count_nonzero(uses))])

    def loaded_bytes(self, profile: Profile) -> int:
        """What `streaming_pool` loads."""
        return (self.keys * (self.host_slots == self.keys) + len(self.warm_keys(profile))) * self.layout.record_bytes


def _filled(
    files: ModelFiles, plan: PoolPlan, keys: np.ndarray, device: jax.Device, advance: Advance, *, direct: bool
) -> tuple[Pager, jax.Array]:
    """A pool's words, with these keys in its first slots. If RAM is to hold every expert, they are read in order."""
    link, half_life = link_to(device), HALF_LIFE_TOKENS * len(plan.layers)  # a token makes a request in each layer
    host = HostCache(files, plan.layout.record_words, plan.host_slots, link, half_life=half_life, direct=direct)
    if plan.host_slots == plan.keys:
        everything = [(layer, expert) for layer in plan.layers for expert in range(plan.experts)]
        host.fetch(everything, lambda _, record, __: advance(record.nbytes), passing=True)
    words = jnp.zeros((plan.slots, plan.layout.record_words), jnp.int32, device=device).block_until_ready()
    pager, moves = Pager(host, link, plan.layers, plan.experts), {key: slot for slot, key in enumerate(keys.tolist())}
    pager.copy(words.unsafe_buffer_pointer(), moves, passing=True, advance=advance)
    pager.traffic = Traffic()
    return pager, words


def resident_pool(files: ModelFiles, plan: PoolPlan, device: jax.Device, backend: Backend, advance: Advance) -> Pool:
    """It reads through the file cache, which can then serve the next start."""
    _, words = _filled(files, plan, np.arange(plan.keys), device, advance, direct=False)
    return Pool(words, plan.layout, plan.layers, plan.experts, backend)


def streaming_pool(
    files: ModelFiles, plan: PoolPlan, profile: Profile, device: jax.Device, backend: Backend, advance: Advance
) -> Pool:
    keys, long_run = plan.warm_keys(profile), profile[list(plan.layers)]
    pager, words = _filled(files, plan, keys, device, advance, direct=True)
    # However long the profile's history, it weighs like one half-life of tokens that each chose one expert.
    recent = long_run * np.minimum(1, HALF_LIFE_TOKENS / np.maximum(1, long_run.sum(1, keepdims=True)))
    owners = np.pad(keys, (0, plan.slots - keys.size), constant_values=EMPTY).astype(np.int32)
    directory = Directory.of(owners, np.stack([recent, long_run], dtype=np.float32))
    # With the kernels that read RAM turned off, the host's own copies are quicker than their references.
    by_host = isinstance(backend, Kernels) and "paging" in backend.off
    readable = plan.host_slots == plan.keys and pager.host.mapped
    address = address_of(pager.host.memory) if readable and not by_host else None
    cache = Cache(*jax.device_put((directory, pager.tally.copy(), address), device))
    return Pool(words, plan.layout, plan.layers, plan.experts, backend, pager, cache)


def emptied(pool: Pool, device: jax.Device) -> Pool:
    """In place of a streaming pool whose arrays were lost."""
    assert pool.cache and pool.pager
    uses = np.zeros((len(DECAYS), len(pool.layers), pool.experts), np.float32)
    directory = Directory.of(np.full(len(pool.words), EMPTY, np.int32), uses)
    address = None if pool.calls_back else address_of(pool.pager.host.memory)
    cache = Cache(*jax.device_put((directory, pool.pager.tally.copy(), address), device))
    return dataclasses.replace(pool, words=jnp.zeros(pool.words.shape, jnp.int32, device=device), cache=cache)
