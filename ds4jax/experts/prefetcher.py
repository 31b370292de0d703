"""Loading a layer's experts while the layer before it runs, for a chunk so long that it needs nearly all of them.

The directory is edited on the device: a copy of it would queue behind the experts, and hold the running layer up.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from converters.limits import MAX_LAYERS
from ds4jax.experts.pool import Pool
from pallas_kernels.paging.directory import EMPTY, RESERVED, Directory


@jax.jit(donate_argnums=0)
def _reserve(
    directory: Directory, row: Int32[Array, ""], shared: Bool[Array, ""]
) -> tuple[Directory, Int32[Array, " experts"], Int32[Array, ""]]:
    """Returns the slots reserved for the row's absent experts, −1 for the others; and how many were present.

    If the pool is `shared` with the row before, that keeps its slots, and room for all its experts.
    """
    slots, owners, uses = directory
    experts, rows = slots.shape[1], jnp.where(owners >= 0, owners // slots.shape[1], -2)
    busy = (rows == row) | (shared & (rows == row - 1)) | (owners == RESERVED)
    order = jnp.argsort(jnp.where(busy, jnp.inf, jnp.where(owners == EMPTY, -1, uses[0].ravel()[owners])))
    absent = slots[row] < 0
    present, turns = experts - absent.sum(), jnp.cumsum(absent) - 1
    taken = absent & (turns < owners.size - present - shared * experts)
    reserved = jnp.where(taken, order[turns], -1)
    slots = _put(slots.ravel(), jnp.where(taken, owners[reserved], -1), -1).reshape(slots.shape)
    return Directory(slots, _put(owners, reserved, RESERVED), uses), reserved, present


@jax.jit(donate_argnums=0)
def _commit(directory: Directory, row: Int32[Array, ""], reserved: Int32[Array, " experts"]) -> Directory:
    slots, owners, uses = directory
    owners = _put(owners, reserved, row * reserved.size + jnp.arange(reserved.size))
    return Directory(slots.at[row].set(jnp.where(reserved >= 0, reserved, slots[row])), owners, uses)


@jax.jit(donate_argnums=0)
def _release(directory: Directory) -> Directory:
    return directory._replace(owners=jnp.where(directory.owners == RESERVED, EMPTY, directory.owners))


def _put(array: Array, index: Array, values: Array | int) -> Array:
    """Skips a negative index."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


class Prefetcher:
    """Updates `pools` in place, between a step's layers. It borrows the least used slots: two layers' worth at most.

    A layer looks its experts up as it always does, and fetches any that there was no room for.
    """

    def __init__(self, pools: list[Pool], depth: int = MAX_LAYERS) -> None:
        """For the layers below `depth`."""
        self._pools, self._loader = pools, ThreadPoolExecutor(2, "ds4jax-load")
        self._index_of = {layer: index for index, pool in enumerate(pools) for layer in pool.layers if layer < depth}
        self._loads: dict[int, tuple[Array, Future[None]]] = {}
        self._addresses = [pool.words.unsafe_buffer_pointer() for pool in pools]
        self._found = [pool.count_traffic().from_pool for pool in pools]

    @staticmethod
    def compile(pools: list[Pool]) -> None:
        for pool in pools:
            directory, reserved, _ = _reserve(jax.tree.map(jnp.copy, pool.directory), np.int32(0), np.False_)
            _release(_commit(directory, np.int32(0), reserved))

    @staticmethod
    def has_work(pools: list[Pool]) -> bool:
        return any(np.array(pool.directory.slots).min() < 0 for pool in pools)

    def deliver(self, layer: int) -> None:
        """Returns when its experts are there. The next layer's will start when the layer before has ended."""
        if layer - 1 not in self._index_of:
            self._start(layer)
        if layer + 1 in self._index_of:
            self._start(layer + 1)
        pool, (reserved, done) = self._pools[index := self._index_of[layer]], self._loads.pop(layer)
        assert pool.pager
        start = time.perf_counter()
        done.result()
        pool.pager.traffic.stalled_seconds += time.perf_counter() - start
        self._pools[index] = pool.with_directory(_commit(pool.directory, np.int32(pool.layers.index(layer)), reserved))

    def close(self) -> None:
        """Gives up any loads that a failure left."""
        self._loader.shutdown(cancel_futures=True)
        for index, pool in enumerate(self._pools):
            if not pool.lost:
                pool.count_traffic().from_pool = self._found[index]  # the layers also found what was loaded for them
                self._pools[index] = pool.with_directory(_release(pool.directory))

    def _start(self, layer: int) -> None:
        pool = self._pools[index := self._index_of[layer]]
        assert pool.pager
        row = pool.layers.index(layer)
        directory, reserved, present = _reserve(pool.directory, np.int32(row), np.bool_(layer - 1 in pool.layers))
        self._pools[index] = pool.with_directory(directory)
        # A donated array stays where it is, so the copies can go on while programs take the pool and return it. But a
        # CPU copies one of which NumPy has a view.
        pager, experts = pool.pager, pool.experts
        address = (
            self._addresses[index] if pager.link.overlaps else pool.words.block_until_ready().unsafe_buffer_pointer()
        )

        earlier = [done for _, done in self._loads.values()]

        def load() -> None:
            slots, found = jax.device_get((reserved, present))
            self._found[index] += int(found)
            moves = {row * experts + expert: slot for expert, slot in enumerate(slots.tolist()) if slot >= 0}
            wait(earlier)
            pager.copy(address, moves, passing=True)

        self._loads[layer] = reserved, (done := self._loader.submit(load))
        if not pool.pager.link.overlaps:
            wait([done])
