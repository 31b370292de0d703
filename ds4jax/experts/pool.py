"""The device's experts, as a step sees them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from ds4jax.experts.pager import Pager, Sharing
from ds4jax.experts.slots import HALF_LIFE_TOKENS
from ds4jax.experts.traffic import Traffic
from pallas_kernels import Backend, platform_of, turned_off
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.moe import run_experts
from pallas_kernels.paging import (
    await_answers,
    collect_job,
    fetch,
    fetch_ahead,
    locate,
    pick_guesses,
    place,
    submit_job,
)
from pallas_kernels.paging.board import EITHER, NOBODY, ROUND
from pallas_kernels.paging.directory import Directory, Guess, Landed, Split
from pallas_kernels.quant import ExpertLayout

PROFILE_HALF_LIFE_TOKENS = 16384
DECAYS = 0.5 ** (1 / HALF_LIFE_TOKENS), 0.5 ** (1 / PROFILE_HALF_LIFE_TOKENS)
GUESSED_BYTES, MAX_GUESSES = 8 << 20, 4  # for a layer: about what crosses the link while one runs
MIN_PREFETCH_SHARE = 0.4  # of the misses, for the link. On a slower one, the CPU is done before a guess has arrived

Keys = Int[np.ndarray, "count 2"]  # layer, expert


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Its place among its pool's is data, so that the layers of one layout can share a program."""

    row: Int32[Array, ""]
    layout: ExpertLayout = dataclasses.field(metadata={"static": True})


class Cache(NamedTuple):
    """What a pool keeps on the device if it streams."""

    directory: Directory
    tally: Int32[Array, " counts"]
    address: Int32[Array, "2"] | None  # of its board, if kernels can read RAM
    sharing: Sharing | None  # if it has workers
    sources: Int32[Array, "keys 2"] | None  # the board's addresses, if they never change: they are nearer here


def _lookups(keys: Int32[Array, " keys"], count: Int32[Array, ""] | int) -> Int32[Array, "moves 2"]:
    """Moves that only name the first of these keys, for `locate`."""
    return jnp.pad(jnp.append(count, keys)[:, None], ((0, 0), (0, 1))).astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Slots of one size, for the experts of some layers. With no cache it holds them all, in order."""

    words: Int32[Array, "slots record"]
    layouts: tuple[ExpertLayout, ...] = dataclasses.field(metadata={"static": True})  # of each layer
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    experts: int = dataclasses.field(metadata={"static": True})  # in each layer
    backend: Backend = dataclasses.field(metadata={"static": True})
    pager: Pager | None = dataclasses.field(default=None, metadata={"static": True})
    cache: Cache | None = None
    landed: Landed | None = None  # between `prefetch` and `run`

    @property
    def slot_bytes(self) -> int:
        return 4 * self.words.shape[1]

    def layer(self, number: int) -> Layer:
        return Layer(np.int32(row := self.layers.index(number)), self.layouts[row])  # type: ignore[arg-type]

    @property
    def on_gpu(self) -> bool:
        """Whether its experts run on the GPU's kernels."""
        return platform_of(self.backend) == "gpu" and "moe" not in turned_off(self.backend)

    def rounded(self, x: Float[Array, "*tokens embed"]) -> Float[Array, "*tokens embed"]:
        return x.astype(jnp.bfloat16) if self.on_gpu else x

    @property
    def calls_back(self) -> bool:
        return self.cache is not None and self.cache.address is None

    @property
    def needs_host(self) -> bool:
        """Steps may wait for the host, which may fail to read an expert or to compute one."""
        return self.pager is not None and (not self.pager.complete or self.pager.sharing is not None)

    @property
    def directory(self) -> Directory:
        assert self.cache
        return self.cache.directory

    @property
    def lost(self) -> bool:
        """Some of it was donated to a call that did not return, or to one that has failed since."""
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self)):
            return True
        try:
            if self.words.is_ready():  # type: ignore[attr-defined]
                self.words.block_until_ready()
        except jax.errors.JaxRuntimeError:
            return True
        return False

    def _waves(self, chosen: Int32[Array, "tokens active"]) -> int:
        """A pool too small for a layer's choices takes them in several."""
        return math.ceil(min(self.experts, chosen.size) / len(self.words))

    def count_traffic(self) -> Traffic:
        """Waits for the steps so far, and returns the pager's counts with the device's added to them."""
        assert self.cache and self.pager
        self.pager.add_tally(np.array(self.cache.tally), self.slot_bytes)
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
    def prefetch(
        self, layer: Layer, guess: Int32[Array, "tokens active"], valid: Bool[Array, " tokens"], tally: Array
    ) -> "Pool":
        """Fetches the first absent guesses that RAM has, into places of their own: a wrong one displaces nothing.

        They start when the layer before has had its misses, which its `tally` shows, and take about as long as a layer.
        If the host may evict a record for those misses, even their addresses are read only then. The host is told of
        the other absent guesses, so that it can start to read one from disk.
        """
        assert self.cache and self.cache.address is not None and self.pager
        if self._waves(guess) > 1:
            return self
        size, sharing = min(guess.size, MAX_GUESSES, max(1, GUESSED_BYTES // self.slot_bytes)), self.cache.sharing
        most = jnp.int32(size) * (sharing.terms[0] >= MIN_PREFETCH_SHARE if sharing else 1)
        after = self.cache.address if self.pager.complete else tally
        operands = self.directory.slots, layer.row, Guess(guess, valid, most), self.cache.address, after
        slots, keys, sources = pick_guesses(*operands, size=size, hints=not self.pager.complete, backend=self.backend)
        landed = fetch_ahead(keys, sources, tally, record_words=self.words.shape[1], backend=self.backend)
        return dataclasses.replace(self.with_directory(self.directory._replace(slots=slots)), landed=landed)

    def _locate(self, moves: Int32[Array, "moves 2"], after: Array, **manner: bool) -> Int32[Array, "moves 2"]:
        assert self.cache and self.cache.address is not None
        return locate(moves, self.cache.address, after, keys=self.directory.slots.size, backend=self.backend, **manner)

    def _fetch(
        self, moves: Int32[Array, "moves 2"], tickets: Array | None, *, passing: bool
    ) -> tuple[Array, Array, Bool[Array, ""]]:
        """Starts once any job has been submitted. Returns the words, the tally, and whether all moves were made."""
        assert self.cache and self.pager
        (_, tally, address, _, known), (count, found) = self.cache, moves[0]
        if address is None:
            words, made = self.pager.fetch(self.words, moves, passing=passing)
            return words, tally, made
        if known is not None:
            sources = known.at[moves[:, 0]].get(mode="clip") if tickets is None else self._locate(moves, tickets)
            return *fetch(self.words, tally, moves, sources, self.landed, backend=self.backend), jnp.array(True)
        size = min(ROUND, len(moves) - 1)
        pairs = jnp.pad(moves[1:], ((0, (1 - len(moves)) % size), (0, 0)))

        def fetch_round(index: Array | int, done: tuple[Array, ...], landed: Landed | None = None) -> tuple[Array, ...]:
            """The host may reuse any RAM that this round does not name, so all earlier copies must have ended."""
            header = jnp.stack([jnp.minimum(count - index * size, size), found * (index == 0)])
            own = jnp.vstack([header, lax.dynamic_slice_in_dim(pairs, index * size, size)]) if more else moves
            after = landed.words if landed else done[1]
            after = after if tickets is None else after.ravel()[:1] + tickets[0, :1]
            sources = self._locate(own, after, logs=True, passing=passing)
            words, tally = fetch(done[0], done[1], own, sources, landed, backend=self.backend)
            answers, made = await_answers(own, sources, address, tally, backend=self.backend)
            return *fetch(words, tally, own.at[0, 1].set(0), answers, backend=self.backend), made & done[2]

        more = len(pairs) > size
        first: Any = fetch_round(0, (self.words, tally, jnp.array(True)), self.landed)
        return lax.fori_loop(1, -(-count // size), fetch_round, first) if more else first

    def page_in(
        self, row: Array, chosen: Int32[Array, "tokens active"]
    ) -> tuple["Pool", Int32[Array, "tokens active"]]:
        """Also returns the slots of as many of the chosen as the pool can hold; −1 for the others."""
        return self._fill(*place(self.directory, row, chosen, decays=DECAYS, backend=self.backend))

    def _fill(
        self, directory: Directory, slots: Int32[Array, "tokens active"], moves: Array, tickets: Array | None = None
    ) -> tuple["Pool", Int32[Array, "tokens active"]]:
        assert self.cache and self.pager
        words, tally, made = self._fetch(moves, tickets, passing=len(slots) > MAX_TOKENS)
        if not self.pager.complete:
            failed = directory.emptied(), -1
            directory, slots = jax.tree.map(lambda a, b: jnp.where(made, a, b), (directory, slots), failed)
        cache = self.cache._replace(directory=directory, tally=tally)
        return dataclasses.replace(self, words=words, cache=cache, landed=None), slots

    def _share(
        self, row: Array, x: Float[Array, "tokens embed"], chosen: Int32[Array, "tokens active"], limit: float
    ) -> tuple["Pool", Int32[Array, "tokens active"], Int32[Array, "tokens active"]]:
        """As `page_in`, but the workers start on some of the misses. Also returns their tickets."""
        assert self.cache and self.pager and self.cache.sharing
        address, number, terms = map(jnp.asarray, self.cache.sharing)
        keys, readers = row * self.experts + jnp.arange(self.experts), jnp.full(self.experts, EITHER)
        if not self.pager.complete:
            asked = _lookups(keys, ((chosen >= 0) & (self.directory.slots[row, chosen] < 0)).any() * keys.size)
            readers = self._locate(asked, asked, in_ram=True)[1:, 1]
        if self.landed:  # which are here already
            readers = jnp.where((keys[:, None] == self.landed.keys).any(1), NOBODY, readers)
        split = Split(readers, terms)
        directory, slots, moves = place(self.directory, row, chosen, split, decays=DECAYS, backend=self.backend)
        tickets = submit_job(x, chosen, slots, row * self.experts, number, address, limit=limit, backend=self.backend)
        return *self._fill(directory, slots, moves, tickets), tickets

    @jax.named_scope("experts")
    def run(
        self,
        layer: Layer,
        x: Float[Array, "tokens embed"],
        chosen: Int32[Array, "tokens active"],
        limit: float,
    ) -> tuple["Pool", Float[Array, "tokens active embed"]]:
        """Each token through each chosen expert of one layer. Where that is −1, the output is undefined.

        An expert that could not be read or computed gives NaN.
        """

        def compute(words: Array, slots: Array, *first: Array) -> Array:
            return run_experts(
                x, words, slots, *first, layout=layer.layout, limit=limit, experts=self.experts, backend=self.backend
            )

        row = layer.row
        if self.cache is None:
            return self, compute(self.words, chosen, row * self.experts)

        def wave(_: Array | int, carry: tuple[Pool, Array, Array]) -> tuple[Pool, Array, Array]:
            pool, waiting, out = carry
            pool, slots = pool.page_in(row, waiting)
            out = jnp.where(slots[..., None] >= 0, compute(pool.words, slots), out)
            return pool, jnp.where(slots >= 0, -1, waiting), out

        waves, sharing = self._waves(chosen), self.cache.sharing
        complete, blank = self.pager and self.pager.complete, jnp.full((*chosen.shape, x.shape[1]), jnp.nan, x.dtype)
        if sharing and len(chosen) <= MAX_TOKENS and (waves == 1 or complete):  # the CPU takes any that find no slot
            pool, slots, tickets = self._share(row, x, chosen, limit)
            out = compute(pool.words, slots)
            out = out if complete else jnp.where(slots[..., None] >= 0, out, blank)
            return pool, collect_job(out, tickets, jnp.asarray(sharing.address), backend=self.backend)
        if waves == 1 and complete:
            pool, slots = self.page_in(row, chosen)
            return pool, compute(pool.words, slots)
        start = self, chosen, blank
        pool, _, out = wave(0, start) if waves == 1 else lax.fori_loop(0, waves, wave, start)
        return pool, out
