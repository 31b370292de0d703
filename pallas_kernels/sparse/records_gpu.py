"""A block of threads moves one token's rows to RAM, or one record from there, with all its loads in flight at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.rows import Slots, slot_of
from pallas_kernels.simt import THREADS, Registers
from pallas_kernels.simt.remote import load_remote, store_remote
from pallas_kernels.sparse.records import FROM_FRAME, FROM_RAM, TO_FRAME, Pair, record_bounds


def _matrices(pair: Pair, rows: int) -> list[Array]:
    """Each array, with so many of its rows in one."""
    matrices = [x.reshape(-1, rows * math.prod(x.shape[2:])) for x in jax.tree.leaves(pair)]
    if any(x.shape[1] * x.dtype.itemsize % 16 for x in matrices):
        raise ValueError(f"sparse: rows of {pair[0].shape[2:]} cannot be moved 16 bytes at a time")
    return matrices


def _words(ref: Any) -> int:
    return ref.shape[1] * ref.dtype.itemsize // 4


def _runs(ref: Any) -> tuple[Registers, Registers]:
    """Where this thread's runs of four words start in a row, and which are its own to write."""
    starts = 4 * simt.thread().id + np.arange(0, _words(ref), 4 * THREADS)
    return simt.minimum(starts, _words(ref) - 4), starts < _words(ref)


def _load(ref: Any, row: Array) -> Registers:
    in_word = 4 // ref.dtype.itemsize
    return simt.load(ref, row, _runs(ref)[0] * in_word, width=4 * in_word).view(jnp.int32)


def _store(refs: Sequence[Any], row: Array, record: Sequence[Registers]) -> None:
    for ref, words in zip(refs, record, strict=True):
        starts, own = _runs(ref)
        values = simt.unpack_pairs(words) if ref.dtype == jnp.bfloat16 else words.view(ref.dtype)
        simt.store(ref, row, starts * (4 // ref.dtype.itemsize), values, mask=own)


def store_rows(address: Array, new: Pair, starts: Array, lengths: Array, slots: Slots, ratio: int) -> Array:
    (batch, tokens, *_), bounds = new[0].shape, record_bounds(new, ratio)

    def body(block: Array, address_gmem: jax.Ref, starts_gmem: jax.Ref, lengths_gmem: jax.Ref, *refs: Any) -> None:
        (slots_gmem, new_gmem, out_gmem), sequence, step = refs, lax.div(block, tokens), lax.rem(block, tokens)
        slot, every = slot_of(slots_gmem, sequence), simt.thread().id + np.arange(0, len(address), THREADS)
        base, position = (address_gmem[slot, 0], address_gmem[slot, 1]), starts_gmem[sequence] + step
        length, rows = lengths_gmem[sequence], [_load(ref, block) for ref in new_gmem]
        addresses = simt.load(address_gmem, simt.minimum(every, len(address) - 1), 0, width=2)
        simt.store(out_gmem, every, 0, addresses, mask=(every < len(address)) & (block == 0))

        @pl.when(step < length)
        def _() -> None:
            for ref, words, bound in zip(new_gmem, rows, bounds, strict=False):
                (columns, own), offset = _runs(ref), bound + lax.rem(position, ratio) * _words(ref)
                store_remote(base, bounds[-1], lax.div(position, ratio), columns + offset, words, mask=own)

    operands, out = (address, starts, lengths, slots, _matrices(new, 1)), jax.ShapeDtypeStruct(address.shape, jnp.int32)
    return simt.run(simt.Job("store_rows", batch * tokens, body, operands, (out,)))[0][0]


def stage_blocks(
    address: Array, frames: Pair, blocks: Array, moves: Array, slots: Slots, ratio: int
) -> tuple[Pair, Pair]:
    entries, count, bounds = blocks.shape[1], frames[0].shape[1] // ratio, record_bounds(frames, ratio)

    def body(entry: Array, address_gmem: jax.Ref, blocks_gmem: jax.Ref, moves_gmem: jax.Ref, *refs: Any) -> None:
        slots_gmem, frames_gmem, *staged_gmem = refs
        slot = slot_of(slots_gmem, lax.div(entry, entries))
        base, block = (address_gmem[slot, 0], address_gmem[slot, 1]), blocks_gmem[entry]
        move, frame = moves_gmem[entry], lax.rem(block, count) + slot * count
        pl.when(move == FROM_FRAME)(lambda: _store(staged_gmem, entry, [_load(ref, frame) for ref in frames_gmem]))

        @pl.when(move >= FROM_RAM)
        def _() -> None:
            columns = (_runs(ref)[0] + bound for ref, bound in zip(frames_gmem, bounds, strict=False))
            record = [load_remote(base, bounds[-1], block, own) for own in columns]
            _store(staged_gmem, entry, record)
            pl.when(move == TO_FRAME)(functools.partial(_store, frames_gmem, frame, record))

    def as_pair(matrices: Sequence[Array], sequences: int) -> Pair:
        pair = jax.tree.unflatten(jax.tree.structure(frames), matrices)
        return jax.tree.map(lambda x, like: x.reshape(sequences, -1, *like.shape[2:]), pair, frames)

    held = [jax.new_ref(x) for x in _matrices(frames, ratio)]
    out = tuple(jax.ShapeDtypeStruct((blocks.size, ref.shape[1]), ref.dtype) for ref in held)
    operands = address, blocks.ravel(), moves.ravel(), slots, held
    [staged] = simt.run(simt.Job("stage_blocks", blocks.size, body, operands, out))
    return as_pair(staged, len(blocks)), as_pair([jax.freeze(ref) for ref in held], len(address))
