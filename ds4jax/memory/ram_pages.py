"""A state whose keys and values are in RAM, in parts whose bytes are those that any other would give."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ds4jax.memory.kv_ram import ratio_of
from ds4jax.memory.pages import PAGE_TOKENS, Pages, Stacks
from ds4jax.models.base import LayerCache
from ds4jax.runtime.steps import State
from pallas_kernels.sparse.records import views

_emptied = jax.jit(lambda owners, row: [x.at[row].set(0) for x in owners], donate_argnums=0)


def _on_device(layers: Sequence[LayerCache]) -> tuple[LayerCache, ...]:
    """Of the logs, only the blocks' keys."""
    return tuple(layer._replace(kv=layer.kv[-1:]) for layer in layers)


class RamPages(Pages):
    """The stacks of keys and values come first, and the host moves them. The device moves the others."""

    def __init__(self, shapes_for: Callable[[int], Sequence[LayerCache]], device: jax.Device) -> None:
        super().__init__(shapes_for, device)
        self._rest = Pages(lambda context: _on_device(shapes_for(context)), device)
        self._sparse = [layer for layer in shapes_for(PAGE_TOKENS) if layer.kv]
        self._in_ram = self._log[: len(self._log) - len(self._rest._log)]

    def _views(self, state: State, row: int, part: int) -> list[list[np.ndarray]]:
        """For each stack, its arrays' page. Waits for the launches that use them."""
        addresses = jax.device_get([layer.kv[0].address for layer in jax.block_until_ready(state).layers if layer.kv])
        leaves: list[Any] = []
        for address, layer in zip(addresses, self._sparse, strict=True):
            blocks = PAGE_TOKENS // ratio_of(layer)
            own = views(address[row], layer.kv[:2], ratio_of(layer), (part + 1) * blocks)
            leaves += [*(view[part * blocks :] for view in own), None]
        return [[leaves[i] for i in members] for _, members in self._in_ram]

    def _read(self, state: State, row: int, part: int, length: int) -> tuple[Stacks, list[Array]]:
        stacks: list[Any] = []
        for (like, _), own in zip(self._in_ram, self._views(state, row, part), strict=True):
            stacks.append(stack := np.stack([view.reshape(PAGE_TOKENS, *like.shape[2:]) for view in own], axis=1))
            stack[length - part * PAGE_TOKENS :] = 0
        rest, finite = self._rest._read(state._replace(layers=_on_device(state.layers)), row, part, length)
        return stacks + rest, [*finite, *(np.isfinite(stack).all() for stack in stacks)]

    def _write(self, state: State, row: int, part: int, length: int, stacks: Stacks) -> State:
        """The row's slots are emptied. Being queued after them, that also waits for launches of the RAM's last user."""
        owners = iter(_emptied([layer.kv[0].owners for layer in state.layers if layer.kv], row))
        caches = [(layer.kv[0]._replace(owners=next(owners)),) if layer.kv else () for layer in state.layers]
        rest = state._replace(layers=_on_device(state.layers))
        rest = self._rest._write(rest, row, part, length, stacks[len(self._in_ram) :])
        layers = (layer._replace(kv=cache + layer.kv) for layer, cache in zip(rest.layers, caches, strict=True))
        state = rest._replace(layers=tuple(layers))
        for stack, own in zip(stacks, self._views(state, row, part), strict=False):
            for view, rows in zip(own, np.asarray(stack).swapaxes(0, 1), strict=True):
                view[...] = rows.reshape(view.shape)
        return state
