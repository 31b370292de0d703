"""Attention over keys and values that lie in RAM. The blocks that a step reads are first *staged* on the device.

RAM is always complete, so nothing is ever written back. The device keeps some blocks in *frames*: block
b can have only frame `b mod frames`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels import Backend
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Slots, put_slots, take_slots
from pallas_kernels.sparse import attend_blocks, masked_gpu, stage_blocks, store_rows
from pallas_kernels.sparse.records import FROM_FRAME, FROM_RAM, NOT_WANTED, TO_FRAME, Pair


class InRam(NamedTuple):
    """Stands for a layer's keys and values."""

    address: Int32[Array, "slots 2"]  # of each sequence's records
    owners: Int32[Array, "slots frames"]  # one more than each frame's block, so that 0 is none
    slots: Pair  # the frames: [slots, frames · ratio, key_heads, width]


def in_ram_shapes(pair: Pair, *, slots: int, ratio: int) -> InRam:
    batch = pair[0].shape[0]
    numbers: Any = [jax.ShapeDtypeStruct((batch, count), jnp.int32) for count in (2, slots)]
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, slots * ratio, *x.shape[2:]), x.dtype), pair)
    return InRam(numbers[0], numbers[1], rows)


@jax.vmap
def _plan(
    owners: Int32[Array, " frames"], wanted: Int32[Array, " entries"], first_written: Int32[Array, ""]
) -> tuple[Int32[Array, " frames"], Int32[Array, " entries"]]:
    """The new owners, and each entry's move. A frame that is read stays; any other goes to its last claimant.

    Blocks from the one being written on are forgotten, which is all that lowering the position needs.
    """
    owners, entries, frame = jnp.where(owners > first_written, 0, owners), jnp.arange(len(wanted)), wanted % len(owners)
    found = owners[frame] == wanted + 1
    bids = jnp.where(wanted < 0, -1, jnp.where(found, len(wanted), entries))
    best = jnp.full_like(owners, -1).at[frame].max(bids)
    moves = jnp.select([wanted < 0, found, best[frame] == entries], [NOT_WANTED, FROM_FRAME, TO_FRAME], FROM_RAM)
    return jnp.where((best >= 0) & (best < len(wanted)), wanted[best] + 1, owners), moves


def attend_in_ram(
    queries: Float[Array, "batch tokens heads width"],
    gates: Partial,
    starts: Int32[Array, " batch"],
    lengths: Int32[Array, " batch"],
    selected: Int32[Array, "batch tokens top"],
    new: Pair,  # [batch, tokens, key_heads, width]
    cache: InRam,
    slots: Slots = None,
    *,
    blocks: int,
    ratio: int,
    backend: Backend,
) -> tuple[Float[Array, "batch tokens heads width"], InRam]:
    """Stores the new rows, and gives `attend_blocks` of all `blocks`, bit for bit. It stages at most so many."""
    options: Any = {"ratio": ratio, "backend": backend}
    (batch, tokens, top), steps, room = selected.shape, jnp.arange(selected.shape[1]), blocks * ratio - starts
    address = store_rows(cache.address, new, starts, jnp.minimum(lengths, room), slots, **options)
    positions = jnp.where(steps < lengths[:, None], jnp.minimum(starts[:, None] + steps, blocks * ratio - 1), -1)

    def stage(wanted: Array) -> tuple[Any, InRam]:
        owners, moves = _plan(take_slots(cache.owners, slots), wanted, starts // ratio)
        staged, frames = stage_blocks(address, cache.slots, wanted, moves, slots, **options)
        return staged, InRam(address, put_slots(cache.owners, slots, owners), frames)

    if tokens * (top + 1) > blocks or tokens >= masked_gpu.MIN_TOKENS:
        every = jnp.arange(blocks)
        staged, cache = stage(jnp.where(every * ratio <= positions.max(1, keepdims=True), every, -1))
        return attend_blocks(queries, gates, positions, selected, *staged, **options), cache

    # Each token becomes a sequence of its own, which holds only what the token sees, in the same order.
    complete, entries = (positions[..., None] + 1) // ratio, jnp.arange(top + 1)
    positions -= jnp.maximum(complete[..., 0] - top, 0) * ratio
    chosen = jnp.pad(selected.clip(0, blocks - 1), ((0, 0), (0, 0), (0, 1)))
    wanted = jnp.where(entries < jnp.minimum(complete, top), chosen, complete)
    staged, cache = stage(jnp.where(entries * ratio <= positions[..., None], wanted, -1).reshape(batch, -1))
    total = batch * tokens
    out = attend_blocks(
        queries.reshape(total, 1, *queries.shape[2:]),
        dataclasses.replace(gates, shape=(total, 1, gates.shape[-1])),
        positions.reshape(total, 1),
        jnp.broadcast_to(entries[:top], (total, 1, top)),
        *jax.tree.map(lambda x: x.reshape(total, -1, *x.shape[2:]), staged),
        **options,
    )
    return out.reshape(queries.shape), cache
