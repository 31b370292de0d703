"""Prefill at early positions: a block takes a few tokens, walks all the keys up to them, and masks those not selected.

Gathering is bound by the L2 cache: a token moves 2,051 rows of its own. Here five tokens share the rows, so less moves
until position 10,000 or so. Each warp has 16 of the tokens' heads at their whole width, and rows pass through shared
memory, one tile ahead. A thread's scores are those of eight adjacent keys, which are two blocks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.attention.softmax import NOTHING, Softmax
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Int8Rows, Rows, Slots, decode, read_span, slot_of
from pallas_kernels.rows.gpu import as_matrix, load_pairs
from pallas_kernels.simt import THREADS, WARPS, Registers

REACH = 8192  # positions
MIN_TOKENS = 512  # fewer would not fill the card
MAX_TILE_TOKENS = 5  # each has a count for every block, in shared memory
TILE_HEADS, TILE_KEYS, RATIO, MAX_WIDTH = 16 * WARPS, 32, 4, 256


def reach(queries: tuple[int, ...], keys: tuple[int, ...], ratio: int) -> int:
    """At these shapes, this kernel takes the positions below the result."""
    (_, tokens, heads, width), (_, capacity, key_heads, _) = queries, keys
    suits = tokens >= MIN_TOKENS and ratio == RATIO and width <= MAX_WIDTH and heads // key_heads <= TILE_HEADS
    return min(REACH, capacity) if suits else 0


def _mark_seen(seen_smem: jax.Ref, selected_gmem: jax.Ref, tokens: Registers, positions: Registers) -> None:
    """Writes how many keys of each block each token sees."""
    me, (size, length), top = simt.thread(), seen_smem.shape, selected_gmem.shape[1]
    rows, entries = np.arange(size)[:, None], me.id + np.arange(0, top + 1, THREADS)
    blocks = simt.load(selected_gmem, tokens[:, None], simt.minimum(entries, top - 1))[..., 0]
    simt.store(seen_smem, rows, 8 * me.id, simt.full((8,), 0.0), np.arange(0, length, 8 * THREADS))
    simt.barrier()
    complete, rest = ((positions + 1) >> 2)[:, None], ((positions + 1) & 3)[:, None]
    chosen, unfinished = entries < simt.minimum(complete, top), entries.equals(top) & (rest > 0)
    counts = simt.where(chosen, RATIO, rest).astype(jnp.float32)[..., None]
    simt.store(seen_smem, rows, simt.where(chosen, blocks, complete), counts, mask=chosen | unfinished)


def attend_early(out: Array, operands: tuple[Any, ...], keys: Rows, values: Rows, slots: Slots, end: int) -> Array:
    """Fills in `out` for the tokens whose positions are below `end`. The `operands` are `gather_gpu`'s."""
    positions, gates, queries, _ = operands
    if isinstance(keys, Int8Rows):  # rows go to shared memory as they are, and many blocks read each
        (keys, values), slots = (decode(read_span(x, slots, 0, end), jnp.bfloat16) for x in (keys, values)), None
    (_, capacity, key_heads, width), (batch, tokens, _) = keys.shape, gates.shape
    heads = queries.shape[0] // len(positions)
    group = heads // key_heads
    size = min(MAX_TILE_TOKENS, TILE_HEADS // group)
    tiles, evens = pl.cdiv(tokens, size), np.arange(0, 8, 2)

    def body(block: Array, slots_gmem: jax.Ref, positions_gmem: jax.Ref, gates: Partial, *refs: jax.Ref) -> None:
        queries_gmem, selected_gmem, keys_gmem, values_gmem, out_gmem, seen_smem, keys_smem, values_smem = refs
        me, key_head, number = simt.thread(), lax.rem(block, key_heads), lax.div(block, key_heads)
        sequence, first = lax.rem(number, batch), (tiles - 1 - lax.div(number, batch)) * size  # the longest start first
        tile_tokens = [jnp.minimum(first + i, tokens - 1) + sequence * tokens for i in range(size)]
        places = [lax.select(p < end, p, jnp.int32(-1)) for p in (positions_gmem[t] for t in tile_tokens)]
        last, slot = functools.reduce(jnp.maximum, places), slot_of(slots_gmem, sequence)

        def locate(row: Registers) -> tuple[Registers, Registers]:
            """Which of the tile's tokens, and which head."""
            return simt.apply(lax.div, row, group), simt.apply(lax.rem, row, group) + key_head * group

        # Swizzles keep a piece within its 128 bytes, and give two neighbouring quads eight different banks.
        def stage(tile: Array | int) -> None:
            key, column, halves = 8 * me.warp + (me.quad >> 2), 8 * (me.id & 15), np.arange(0, width, 128)[:, None]
            rows = (simt.minimum(key + evens + tile * TILE_KEYS, last) + slot * capacity) * key_heads + key_head
            copies = (keys_gmem, keys_smem, 32 * (key & 1)), (values_gmem, values_smem, 16 * me.warp + 8 * (key & 1))
            for source, target, swizzle in copies:
                place = 0, (key + (tile & 1) * TILE_KEYS) * width + (column ^ swizzle), halves + evens * width
                simt.copy_async(source, (rows, column, halves), target, place)

        def match(buffer: Array, q: Registers) -> Registers:
            scores = simt.full((1, 2, 4, 2), 0.0)
            start = (8 * (me.quad >> 1) + (me.quad & 1) + buffer * TILE_KEYS) * width + 8 * me.member
            for piece in range(width // 32):
                offsets = evens * width + 64 * (piece // 2)
                k = simt.load(keys_smem, 0, start + 32 * ((me.quad ^ piece) & 1), offsets, width=8)
                scores = simt.mma(scores, q[..., 4 * piece : 4 * piece + 4], k)
            return scores.reshape(2, 8)

        def add_values(buffer: Array, total: Registers, shares: Registers) -> Registers:
            """A tile of 8 × 8 values has two of each member's keys."""
            row, pair = me.id & 7, (me.id >> 3) & 3
            start = (8 * (row >> 1) + (row & 1) + 2 * pair + buffer * TILE_KEYS) * width + 8 * row
            tiles = (
                simt.load_tiles(values_smem, 0, start ^ (i & 56), np.array([i & ~56]), transposed=True)
                for i in range(0, width, 8)
            )
            return simt.stack([simt.mma(total[:, :, i : i + 1], shares, v)[:, :, 0] for i, v in enumerate(tiles)], 2)

        @pl.when(last >= 0)
        def _() -> None:
            stage(0)
            own_tokens, own_places = (simt.stack([simt.full((), x) for x in xs]) for xs in (tile_tokens, places))
            _mark_seen(seen_smem, selected_gmem, own_tokens, own_places)
            wanted, count = 16 * me.warp + me.quad + np.array([0, 8]), jnp.minimum(tokens - first, size) * group
            step, head = locate(simt.minimum(wanted, count - 1))
            rows = (step + tile_tokens[0]) * heads + head
            q = load_pairs(queries_gmem, rows, 8 * me.member, np.arange(0, width, 32))[None]

            def run_tile(tile: Array, softmax: Softmax) -> Softmax:
                simt.await_copies()  # also: everyone has finished with the buffer that is filled next
                pl.when((tile + 1) * TILE_KEYS <= last)(lambda: stage(tile + 1))
                scores = match(tile & 1, q) * width**-0.5
                counts = simt.load(seen_smem, step, 2 * me.member + tile * (TILE_KEYS // RATIO), width=2)
                seen = (simt.unpack_pairs(counts)[..., None] > np.arange(float(RATIO))).reshape(2, 8)
                softmax, shares = softmax.weigh(simt.where(seen, scores, NOTHING))
                return softmax._replace(total=add_values(tile & 1, softmax.total, shares))

            softmax = lax.fori_loop(0, lax.div(last, TILE_KEYS) + 1, run_tile, Softmax.empty(width))
            scale = simt.reciprocal(softmax.closed().shares_sum)
            real = wanted < simt.where(softmax.best.equals(NOTHING), 0, count)  # padding and late tokens saw no key
            step, head = locate(simt.where(real, wanted, 0))  # again, for there were no registers to keep them in
            token = step + tile_tokens[0]
            for i in range(0, width // 8, 8):
                starts, offsets = (head * (2 * width) + 2 * me.member)[:, None], 8 * np.arange(i, i + 8)
                gate = gates.load(token[:, None], starts, width + offsets, width=2)
                run = softmax.total[0, :, i : i + 8] * scale[:, None, None] * simt.sigmoid(gate)
                simt.store(out_gmem, (token * heads + head)[:, None], 2 * me.member, run, offsets, mask=real[:, None])

    out_ref = jax.new_ref(out)
    seen = simt.shared(size, pl.cdiv(end // RATIO, 8 * THREADS) * 8 * THREADS, jnp.bfloat16)
    scratch = seen, *[simt.shared(1, 2 * TILE_KEYS * width, jnp.bfloat16)] * 2
    operands = slots, *operands, as_matrix(keys), as_matrix(values), out_ref
    simt.run(simt.Job("mask_blocks", batch * tiles * key_heads, body, operands, scratch=scratch))
    return jax.freeze(out_ref)
