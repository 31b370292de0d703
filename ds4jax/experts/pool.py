"""The device's experts, as a step sees them."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Int32

from ds4jax.experts.pager import Pager
from ds4jax.experts.slots import HALF_LIFE_TOKENS
from ds4jax.experts.traffic import Traffic
from pallas_kernels import Backend
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.moe import run_experts
from pallas_kernels.paging import fetch, fetch_ahead, place
from pallas_kernels.paging.directory import Directory, Landed
from pallas_kernels.quant import ExpertLayout

PROFILE_HALF_LIFE_TOKENS = 16384
DECAYS = 0.5 ** (1 / HALF_LIFE_TOKENS), 0.5 ** (1 / PROFILE_HALF_LIFE_TOKENS)

Keys = Int[np.ndarray, "count 2"]  # layer, expert


class Cache(NamedTuple):
    """What a pool keeps on the device if it streams."""

    directory: Directory
    tally: Int32[Array, " counts"]
    address: Int32[Array, "2"] | None  # of the records, if all are in RAM that kernels can read


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Slots for the experts of the layers that share a layout. With no cache it holds them all, in order."""

    words: Int32[Array, "slots record"]
    layout: ExpertLayout = dataclasses.field(metadata={"static": True})
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    experts: int = dataclasses.field(metadata={"static": True})  # in each layer
    backend: Backend = dataclasses.field(metadata={"static": True})
    pager: Pager | None = dataclasses.field(default=None, metadata={"static": True})
    cache: Cache | None = None
    landed: Landed | None = None  # between `prefetch` and `run`

    @property
    def calls_back(self) -> bool:
        return self.cache is not None and self.cache.address is None

    @property
    def directory(self) -> Directory:
        assert self.cache
        return self.cache.directory

    @property
    def lost(self) -> bool:
        """Some of it was donated to a call that did not return."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves(self))

    def _row(self, layer: Int32[Array, ""]) -> Int32[Array, ""]:
        return (jnp.array(self.layers) < layer).sum()

    def count_traffic(self) -> Traffic:
        """Waits for the steps so far, and returns the pager's counts with the device's added to them."""
        assert self.cache and self.pager
        self.pager.add_tally(np.array(self.cache.tally), self.layout.record_bytes)
        return self.pager.traffic

    def holdings(self) -> tuple[Keys, Keys]:
        """The experts in RAM, and those on the device. Waits for the steps so far."""
        held = np.array(self.directory.slots) >= 0 if self.cache else np.ones((len(self.layers), self.experts), bool)
        rows, experts = np.nonzero(held)
        in_ram = np.array(self.pager.host.held() if self.pager else [], int).reshape(-1, 2)
        return in_ram, np.stack([np.array(self.layers)[rows], experts], axis=1)

    def with_directory(self, directory: Directory) -> "Pool":
        assert self.cache
        return dataclasses.replace(self, cache=self.cache._replace(directory=directory))

    @jax.named_scope("prefetch")
    def prefetch(self, layer: Int32[Array, ""], guess: Int32[Array, "tokens active"]) -> "Pool":
        """Fetches the first guess that is absent, into a place of its own: a wrong one displaces nothing.

        One record takes about as long as a layer, so it has arrived when the next `run` may need it.
        """
        assert self.cache and self.cache.address is not None
        row, guess = self._row(layer), guess.T.ravel()
        absent = (guess >= 0) & (self.directory.slots[row, guess] < 0)
        first = jnp.where(absent, jnp.arange(guess.size) * self.experts + guess, guess.size * self.experts).min()
        key = jnp.where(first < guess.size * self.experts, row * self.experts + first % self.experts, -1)
        # After the tally, so that the misses of the layer before have the bus to themselves.
        landed = fetch_ahead(
            key[None], self.cache.address, self.cache.tally, record_words=self.words.shape[1], backend=self.backend
        )
        return dataclasses.replace(self, landed=landed)

    def page_in(
        self, row: Array, chosen: Int32[Array, "tokens active"]
    ) -> tuple["Pool", Int32[Array, "tokens active"]]:
        """Also returns the slots of as many of the chosen as the pool can hold; −1 for the others."""
        assert self.cache and self.pager
        directory, tally, address = self.cache
        directory, slots, moves = place(directory, row, chosen, decays=DECAYS, backend=self.backend)
        if address is None:
            words, made = self.pager.fetch(self.words, moves, passing=len(chosen) > MAX_TOKENS)
            failed = directory.emptied(), -1
            directory, slots = jax.tree.map(lambda a, b: jnp.where(made, a, b), (directory, slots), failed)
        else:
            words, tally = fetch(self.words, tally, moves, address, self.landed, backend=self.backend)
        return dataclasses.replace(self, words=words, cache=Cache(directory, tally, address), landed=None), slots

    @jax.named_scope("experts")
    def run(
        self,
        layer: Int32[Array, ""],
        x: Float[Array, "tokens embed"],
        chosen: Int32[Array, "tokens active"],
        limit: float,
    ) -> tuple["Pool", Float[Array, "tokens active embed"]]:
        """Each token through each chosen expert of one layer. Where that is −1, the output is undefined.

        An expert that could not be read gives NaN.
        """

        def compute(words: Array, slots: Array) -> Array:
            return run_experts(
                x, words, slots, layout=self.layout, limit=limit, experts=self.experts, backend=self.backend
            )

        row = self._row(layer)
        if self.cache is None:
            return self, compute(self.words, jnp.where(chosen >= 0, row * self.experts + chosen, -1))

        def wave(_: Array | int, carry: tuple[Pool, Array, Array]) -> tuple[Pool, Array, Array]:
            pool, waiting, out = carry
            pool, slots = pool.page_in(row, waiting)
            out = jnp.where(slots[..., None] >= 0, compute(pool.words, slots), out)
            return pool, jnp.where(slots >= 0, -1, waiting), out

        # A pool too small for the layer's choices takes them in several waves.
        waves = math.ceil(min(self.experts, chosen.size) / len(self.words))
        if waves == 1 and not self.calls_back:
            pool, slots = self.page_in(row, chosen)
            return pool, compute(pool.words, slots)
        start = dataclasses.replace(self, landed=None), chosen, jnp.full((*chosen.shape, x.shape[1]), jnp.nan, x.dtype)
        pool, _, out = wave(0, start) if waves == 1 else lax.fori_loop(0, waves, wave, start)
        return pool, out
