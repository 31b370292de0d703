"""Moving a sequence's state in parts: full *pages* of its KV cache, and the *tail*, which is all the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ds4jax.models.base import LayerCache
from ds4jax.runtime.steps import State

PAGE_TOKENS = 256  # every log has a whole number of rows for so many
REVISION = 1  # raise it when a state's values change their meaning, and not their shapes

Stacks = list[Array]  # leaves of one shape and type are stacked as `[rows, leaves, ...]`, so that they travel together


class NotFinite(Exception):
    """A state that holds NaN or infinity is never kept."""


class _Group(NamedTuple):
    like: jax.ShapeDtypeStruct  # of the stack
    leaves: list[int]


def _groups(shapes: Any) -> list[_Group]:
    alike: dict[Any, list[int]] = {}
    for index, leaf in enumerate(jax.tree.leaves(shapes)):
        alike.setdefault((leaf.shape[1:], leaf.dtype), []).append(index)
    return [
        _Group(jax.ShapeDtypeStruct((shape[0], len(leaves), *shape[1:]), dtype), leaves)
        for (shape, dtype), leaves in alike.items()
    ]


def _part(layers: Sequence[LayerCache], name: str) -> list[Any]:
    return [getattr(layer, name) for layer in layers]


def _gather(tree: Any, groups: list[_Group], row: Array, page: Array | int) -> Stacks:
    def rows(leaf: Array, count: int) -> Array:
        return leaf.at[row, page * count + jnp.arange(count)].get(mode="clip")

    leaves = jax.tree.leaves(tree)
    return [jnp.stack([rows(leaves[i], like.shape[0]) for i in members], axis=1) for like, members in groups]


def _scatter(state: State, name: str, groups: list[_Group], stacks: Stacks, row: Array, page: Array | int) -> State:
    leaves, tree = jax.tree.flatten(_part(state.layers, name))
    for (_, members), stack in zip(groups, stacks, strict=True):
        places = page * len(stack) + jnp.arange(len(stack))
        for column, i in enumerate(members):
            leaves[i] = leaves[i].at[row, places].set(stack[:, column], mode="drop")
    parts = zip(state.layers, jax.tree.unflatten(tree, leaves), strict=True)
    return state._replace(layers=tuple(layer._replace(**{name: part}) for layer, part in parts))


def _finite(stacks: Stacks) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(stack).all() for stack in stacks], bool).all()


class Pages:
    """For one engine's states. Part `length // PAGE_TOKENS` of a sequence is its tip, and those before are pages."""

    def __init__(self, shapes_for: Callable[[int], Sequence[LayerCache]], device: jax.Device) -> None:
        """`shapes_for` gives one sequence's state at a context length."""
        shapes, self._device = shapes_for(PAGE_TOKENS), device
        self._log, self._recent = logs, recents = _groups(_part(shapes, "kv")), _groups(_part(shapes, "recurrent"))

        def read_page(state: State, row: Array, page: Array, tokens: Array) -> tuple[Stacks, Array]:
            stacks = [
                jax.vmap(jnp.where, (0, 0, None))(jnp.arange(len(x)) < tokens * len(x) // PAGE_TOKENS, x, 0)
                for x in _gather(_part(state.layers, "kv"), logs, row, page)
            ]
            return stacks, _finite(stacks)

        def read_recent(state: State, row: Array) -> tuple[Stacks, Array]:
            return (stacks := _gather(_part(state.layers, "recurrent"), recents, row, 0)), _finite(stacks)

        def write_recent(state: State, row: Array, length: Array, stacks: Stacks) -> State:
            state = state._replace(positions=state.positions.at[row].set(length))
            return _scatter(state, "recurrent", recents, stacks, row, 0)

        self._read_page, self._read_recent = jax.jit(read_page), jax.jit(read_recent)
        self._write_page = jax.jit(lambda state, *args: _scatter(state, "kv", logs, *args), donate_argnums=0)
        self._write_recent = jax.jit(write_recent, donate_argnums=0)

    def __str__(self) -> str:
        """The layout of the bytes."""
        stacks = (f"{like.dtype}{list(like.shape)}{members}" for like, members in self._log + self._recent)
        return f"{REVISION}:{';'.join(stacks)}"

    def _shapes(self, part: int, length: int) -> Iterator[tuple[jax.ShapeDtypeStruct, int]]:
        """Each stack, and its rows in use."""
        tokens = min(PAGE_TOKENS, length - part * PAGE_TOKENS)
        yield from ((like, tokens * like.shape[0] // PAGE_TOKENS) for like, _ in self._log)
        yield from ((like, like.shape[0]) for like, _ in self._recent if tokens < PAGE_TOKENS)

    def size_bytes(self, part: int, length: int) -> int:
        return sum(like.size // like.shape[0] * rows * like.dtype.itemsize for like, rows in self._shapes(part, length))

    def _read(self, state: State, row: int, part: int, length: int) -> tuple[Stacks, list[Array]]:
        tokens = min(PAGE_TOKENS, length - part * PAGE_TOKENS)
        stacks, finite = self._read_page(state, row, part, tokens)
        recent, also_finite = self._read_recent(state, row) if tokens < PAGE_TOKENS else ([], finite)
        return stacks + recent, [finite, also_finite]

    def _write(self, state: State, row: int, part: int, length: int, stacks: Stacks) -> State:
        state = self._write_page(state, stacks[: len(self._log)], row, part)
        if part < length // PAGE_TOKENS:
            return state
        return self._write_recent(state, row, length, stacks[len(self._log) :])

    def copy(self, source: State, source_row: int, state: State, row: int, part: int, length: int) -> State:
        """On the device. Consumes `state`."""
        return self._write(state, row, part, length, self._read(source, source_row, part, length)[0])

    def read(self, state: State, row: int, part: int, length: int) -> bytes:
        """Only a sequence's present tip can be read. Raises `NotFinite`."""
        stacks, finite = jax.device_get(self._read(state, row, part, length))
        if not all(finite):
            raise NotFinite
        used = zip(stacks, self._shapes(part, length), strict=True)
        return b"".join(stack[:rows].ravel().view(np.uint8).data for stack, (_, rows) in used)

    def write(self, state: State, row: int, part: int, length: int, data: bytes | bytearray | None) -> State:
        """From `size_bytes` of data, or from zeros. The tip sets the position. Consumes `state`."""
        stacks, offset_bytes = [], 0
        for like, rows in self._shapes(part, length):
            stacks.append(stack := np.zeros(like.shape, like.dtype))
            if data is not None:
                target = stack[:rows].ravel().view(np.uint8)
                target[:] = np.frombuffer(data, np.uint8, target.size, offset_bytes)
                offset_bytes += target.size
        return self._write(state, row, part, length, jax.device_put(stacks, self._device))
