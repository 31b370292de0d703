"""A sequence's state on a device, and moving it in parts: full *pages* of its KV cache, then a *tail* with the rest."""

import io
from collections.abc import Buffer, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool

from ds4jax.memory.machine import is_local
from ds4jax.models.base import LayerCache

PAGE_TOKENS = 256  # every KV cache has a whole number of rows for so many
REVISION = 1  # raise it when a state's values change their meaning, and not their shapes

type Caches = Sequence[LayerCache]
type Stacks = list[Any]  # leaves of one shape and type are stacked as `[rows, leaves, ...]`, to travel together


@jax.jit(static_argnums=(0, 1))
def _unwritten(like: jax.ShapeDtypeStruct, platform: str) -> Array:
    """On a CPU `lax.empty` writes zeros. The output of a callback that does nothing takes no RAM until it is used."""
    if platform == "cpu" and like.size:
        return buffer_callback(lambda context, out: None, like)()
    return lax.empty(like.shape, like.dtype)


def blank_cache(shapes: LayerCache, device: jax.Device) -> LayerCache:
    if not is_local(device):
        return LayerCache((), ())
    with jax.default_device(device):
        recurrent = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes.recurrent)
        kv = jax.tree.map(lambda like: _unwritten(like, device.platform), shapes.kv)
        return jax.device_put(LayerCache(recurrent, kv), device)


class Group(NamedTuple):
    like: jax.ShapeDtypeStruct  # of the stack
    leaves: list[int]


def _groups(shapes: Any) -> list[Group]:
    alike: dict[Any, list[int]] = {}
    for index, leaf in enumerate(jax.tree.leaves(shapes)):
        alike.setdefault((leaf.shape[1:], leaf.dtype), []).append(index)
    return [
        Group(jax.ShapeDtypeStruct((shape[0], len(leaves), *shape[1:]), dtype), leaves)
        for (shape, dtype), leaves in alike.items()
    ]


def _gather(groups: list[Group], tree: Any, slot: Array, page: Array, tokens: Array) -> tuple[Stacks, Bool[Array, ""]]:
    """Rows past the page's first `tokens` are zeros. Also says whether all are finite."""
    leaves, stacks = jax.tree.leaves(tree), []
    for like, members in groups:
        rows = jnp.arange(count := like.shape[0])
        stack = jnp.stack([leaves[i].at[slot, page * count + rows].get(mode="clip") for i in members], axis=1)
        stacks.append(jax.vmap(jnp.where, (0, 0, None))(rows < tokens * count // PAGE_TOKENS, stack, 0))
    return stacks, jnp.array([jnp.isfinite(stack).all() for stack in stacks], bool).all()


def _scatter(groups: list[Group], tree: Any, slot: Array, page: Array, stacks: Stacks) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    for (_, members), stack in zip(groups, stacks, strict=True):
        places = page * len(stack) + jnp.arange(len(stack))
        for column, i in enumerate(members):
            leaves[i] = leaves[i].at[slot, places].set(stack[:, column], mode="drop")
    return jax.tree.unflatten(structure, leaves)


class Pages:
    """A sequence's part `length // PAGE_TOKENS` is its tail, and those before are pages. Writing consumes caches."""

    def __init__(self, shapes: Caches, device: jax.Device) -> None:
        """`shapes` are those of one sequence, with a context of one page."""
        self.recurrent, self.kv = groups = [_groups(part) for part in zip(*shapes, strict=True)]
        self._device = device
        self._gather = [jax.jit(lambda *args, own=own: _gather(own, *args)) for own in groups]
        self._scatter = [jax.jit(lambda *args, own=own: _scatter(own, *args), donate_argnums=0) for own in groups]

    def __str__(self) -> str:
        """The layout of the bytes."""
        stacks = (f"{like.dtype}{list(like.shape)}{members}" for like, members in self.kv + self.recurrent)
        return f"{REVISION}:{';'.join(stacks)}"

    def shapes(self, part: int, length: int) -> Iterator[tuple[jax.ShapeDtypeStruct, int]]:
        """Each stack, and its rows in use."""
        tokens = min(PAGE_TOKENS, length - part * PAGE_TOKENS)
        yield from ((like, tokens * like.shape[0] // PAGE_TOKENS) for like, _ in self.kv)
        yield from ((like, like.shape[0]) for like, _ in self.recurrent if tokens < PAGE_TOKENS)

    def size_bytes(self, part: int, length: int) -> int:
        return sum(like.size // like.shape[0] * rows * like.dtype.itemsize for like, rows in self.shapes(part, length))

    def gather(self, caches: Caches, slot: int, part: int, length: int) -> tuple[Stacks, list[Any]]:
        """Also returns flags that all hold if the stacks are finite."""
        (recurrent, kv), tokens = zip(*caches, strict=True), min(PAGE_TOKENS, length - part * PAGE_TOKENS)
        stacks, finite = self._gather[1](kv, slot, part, tokens)
        rest, also_finite = self._gather[0](recurrent, slot, 0, PAGE_TOKENS) if tokens < PAGE_TOKENS else ([], True)
        return stacks + rest, [finite, also_finite]

    def scatter(self, caches: Caches, slot: int, part: int, stacks: Stacks) -> Caches:
        (recurrent, kv), rest = zip(*caches, strict=True), stacks[len(self.kv) :]
        kv = self._scatter[1](kv, slot, part, stacks[: len(self.kv)])
        return list(map(LayerCache, self._scatter[0](recurrent, slot, 0, rest) if rest else recurrent, kv))

    def copy(self, caches: Caches, source: int, slot: int, part: int, length: int) -> Caches:
        return self.scatter(caches, slot, part, self.gather(caches, source, part, length)[0])

    def read(self, caches: Caches, slot: int, part: int, length: int) -> bytes | None:
        """Only a sequence's present tail can be read. A state that holds NaN or infinity gives None."""
        stacks, finite = jax.device_get(self.gather(caches, slot, part, length))
        return self.packed(part, length, stacks) if all(finite) else None

    def write(self, caches: Caches, slot: int, part: int, length: int, data: Buffer | None) -> Caches:
        """From `size_bytes` of data, or from zeros."""
        return self.scatter(caches, slot, part, jax.device_put(self.unpacked(part, length, data), self._device))

    def packed(self, part: int, length: int, stacks: Stacks) -> bytes:
        used = zip(stacks, self.shapes(part, length), strict=True)
        return b"".join(stack[:rows].ravel().view(np.uint8).data for stack, (_, rows) in used)

    def unpacked(self, part: int, length: int, data: Buffer | None) -> Stacks:
        stacks, source = [], io.BytesIO(data or b"")
        for like, rows in self.shapes(part, length):
            stacks.append(stack := np.zeros(like.shape, like.dtype))
            source.readinto(stack[:rows].ravel().view(np.uint8))
        return stacks
