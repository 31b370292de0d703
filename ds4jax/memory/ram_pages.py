"""A state whose keys and values are in RAM, in parts whose bytes are those that any other would give."""

from typing import Any

import jax
import numpy as np

from ds4jax.memory.kv_ram import ratio_of
from ds4jax.memory.pages import PAGE_TOKENS, Caches, Pages, Stacks
from pallas_kernels.sparse.records import views

_emptied = jax.jit(lambda owners, slot: [x.at[slot].set(0) for x in owners], donate_argnums=0)


def _on_device(caches: Caches) -> Caches:
    """Of the KV caches, only the blocks' keys."""
    return [cache._replace(kv=cache.kv[-1:]) for cache in caches]


class RamPages(Pages):
    """The stacks of keys and values come first, and the host moves them. The device moves the others."""

    def __init__(self, shapes: Caches, device: jax.Device) -> None:
        super().__init__(shapes, device)
        self._rest, self._sparse = Pages(_on_device(shapes), device), [cache for cache in shapes if cache.kv]
        self._in_ram = self.kv[: len(self.kv) - len(self._rest.kv)]

    def _views(self, caches: Caches, slot: int, part: int) -> list[list[np.ndarray]]:
        """For each stack, its arrays' blocks in a page, up to the context's end. Waits for launches that use them."""
        sparse, leaves = [cache for cache in jax.block_until_ready(caches) if cache.kv], list[Any]()
        addresses = jax.device_get([cache.kv[0].address for cache in sparse])
        for address, cache, like in zip(addresses, sparse, self._sparse, strict=True):
            own, blocks = views(address[slot], like.kv[:2], ratio_of(like), cache.kv[-1].shape[1]), like.kv[-1].shape[1]
            leaves += [*(view[part * blocks :][:blocks] for view in own), None]
        return [[leaves[i] for i in members] for _, members in self._in_ram]

    def gather(self, caches: Caches, slot: int, part: int, length: int) -> tuple[Stacks, list[Any]]:
        stacks, tokens = [], min(PAGE_TOKENS, length - part * PAGE_TOKENS)
        for (like, _), own in zip(self._in_ram, self._views(caches, slot, part), strict=True):
            stacks.append(stack := np.zeros(like.shape, like.dtype))
            stack[:tokens] = np.stack([view.reshape(-1, *like.shape[2:])[:tokens] for view in own], axis=1)
        rest, finite = self._rest.gather(_on_device(caches), slot, part, length)
        return stacks + rest, [*finite, *(np.isfinite(stack).all() for stack in stacks)]

    def scatter(self, caches: Caches, slot: int, part: int, stacks: Stacks) -> Caches:
        """The blocks staged on the device are forgotten. That also waits for launches of the RAM's last user."""
        owners = iter(_emptied([cache.kv[0].owners for cache in caches if cache.kv], slot))
        in_ram = [(cache.kv[0]._replace(owners=next(owners)),) if cache.kv else () for cache in caches]
        rest = self._rest.scatter(_on_device(caches), slot, part, stacks[len(self._in_ram) :])
        caches = [cache._replace(kv=own + cache.kv) for cache, own in zip(rest, in_ram, strict=True)]
        for stack, arrays in zip(stacks, self._views(caches, slot, part), strict=False):
            for view, rows in zip(arrays, np.asarray(stack).swapaxes(0, 1), strict=True):
                view[...] = rows.reshape(-1, *view.shape[1:])[: len(view)]
        return caches
