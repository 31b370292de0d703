"""A block takes the heads of one token that share a key head, and gathers the rows that this token sees.

Each warp owns a quarter of the width, so rows go straight into registers, and only partial scores pass through shared
memory. When tokens are too few to fill the card, blocks split the keys; the gate is a factor, so each split applies
it before they are combined. A long chunk's early positions are left to `masked_gpu`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import WIDTH_MULTIPLE, simt
from pallas_kernels.attention.softmax import NOTHING, TILE_HEADS, TILE_KEYS, Softmax, run_splits, sum_over_warps
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Rows, Slots, slot_of
from pallas_kernels.rows.gpu import Fetched, as_matrix, as_pairs, fetch, load_pairs
from pallas_kernels.simt import WARPS, Registers
from pallas_kernels.sparse import masked_gpu

ENOUGH_BLOCKS = 264

type Carry = tuple[Softmax, Fetched, Fetched, Registers]  # and a tile's keys and values, and the next one's blocks


def attend_blocks(
    queries: Array,
    gates: Partial,
    positions: Array,
    selected: Array,
    keys: Rows,
    values: Rows,
    slots: Slots,
    ratio: int,
) -> Array:
    (batch, tokens, heads, width), (_, capacity, key_heads, _), top = queries.shape, keys.shape, selected.shape[2]
    if width % WIDTH_MULTIPLE or ratio.bit_count() != 1:
        raise ValueError(f"sparse: width {width} is not a multiple of {WIDTH_MULTIPLE}, or {ratio} not a power of two")
    total, group, shift = batch * tokens, heads // key_heads, ratio.bit_length() - 1
    head_tiles, reach = pl.cdiv(group, TILE_HEADS), masked_gpu.reach(queries.shape, keys.shape, ratio)
    splits = min(pl.cdiv((top + 1) * ratio - 1, TILE_KEYS), ENOUGH_BLOCKS // (total * key_heads * head_tiles))
    splits = 1 if reach else max(splits, 1)
    pieces, eights = np.arange(0, width // WARPS, 32), np.arange(0, TILE_KEYS, 8)

    def attend(part: Array, head_tile: Array, position: Array, slot: Array, gates: Partial, *refs: Any) -> None:
        queries_gmem, selected_gmem, keys_gmem, values_gmem, *outputs, scores_smem = refs
        me, token, split = simt.thread(), lax.div(part, splits), lax.rem(part, splits)
        key_head, column = lax.div(head_tile, head_tiles), me.warp * (width // WARPS) + me.member * 8
        wanted_heads = me.quad + np.array([0, 8]) + lax.rem(head_tile, head_tiles) * TILE_HEADS
        my_heads, real = simt.minimum(wanted_heads, group - 1) + key_head * group, wanted_heads < group

        def blocks_of(tile: Array) -> Registers:
            entries = me.quad + eights + tile * TILE_KEYS
            return simt.load(selected_gmem, token, simt.minimum(entries >> shift, top - 1))[:, 0]

        def load_gates() -> Registers:
            starts = (my_heads * (2 * width) + column)[:, None]
            return gates.load(token, starts, width + np.add.outer(pieces, [0, 4]).ravel(), width=4).reshape(2, -1, 8)

        first_blocks, q = blocks_of(split), load_pairs(queries_gmem, my_heads + token * heads, column, pieces)[None]
        early_gates = load_gates() if splits > 1 else None  # decode saves a trip to memory, and prefill registers
        skipped = jnp.maximum(lax.div(position + 1, ratio) - top, 0) * ratio
        count, in_blocks = position + 1 - skipped, lax.div(position + 1, ratio) * ratio - skipped
        laps = lax.div(lax.div(count + TILE_KEYS - 1, TILE_KEYS) - split + splits - 1, splits)

        def load_rows(cache_gmem: Any, tile: Array, blocks: Registers) -> Fetched:
            """The only reader of the caches. Entries past the count repeat the token's own row."""
            entries = me.quad + eights + tile * TILE_KEYS
            last = simt.minimum(entries + skipped, jnp.maximum(position, 0))
            places = simt.where(entries < in_blocks, blocks * ratio + (entries & (ratio - 1)), last)
            rows = (places + slot * capacity) * key_heads + key_head
            return fetch(cache_gmem, rows, column, pieces)

        def run_tile(lap: Array, carry: Carry) -> Carry:
            (softmax, k, v, blocks), tile = carry, split + lap * splits

            def refill(cache_gmem: Any, used: Fetched) -> Fetched:
                """As soon as the registers are free. The branch keeps the assembler from putting the loads off."""
                return lax.cond(lap + 1 < laps, lambda: load_rows(cache_gmem, tile + splits, blocks), lambda: used)

            scores = simt.mma(simt.full((1, 2, len(eights), 2), 0.0), q, as_pairs(k))
            k = refill(keys_gmem, k)
            scores = sum_over_warps(scores, scores_smem)
            seen = 2 * me.member + np.add.outer(eights, np.arange(2)).ravel() + tile * TILE_KEYS < count
            softmax, shares = softmax.weigh(simt.where(seen, scores * width**-0.5, NOTHING))
            summed = simt.mma(softmax.total, shares, simt.transpose_tiles(as_pairs(v)).transpose(1, 0))
            return softmax._replace(total=summed), k, refill(values_gmem, v), blocks_of(tile + 2 * splits)

        k, v = (load_rows(cache_gmem, split, first_blocks) for cache_gmem in (keys_gmem, values_gmem))
        start = Softmax.empty(width // WARPS), k, v, blocks_of(split + splits)
        softmax = lax.fori_loop(0, laps, run_tile, start)[0].closed()
        factors = simt.sigmoid(early_gates or load_gates())
        out = softmax.total.reshape(2, -1, 8) * simt.reciprocal(softmax.shares_sum)[:, None, None] * factors
        softmax.store(out, outputs, part, my_heads, column, real)

    def body(block: Array, slots_gmem: jax.Ref, positions_gmem: jax.Ref, *refs: Any) -> None:
        """One key head after another, so that its rows have the L2 cache to themselves."""
        part, head_tile = lax.rem(block, total * splits), lax.div(block, total * splits)
        position = jnp.minimum(positions_gmem[lax.div(part, splits)], capacity - 1)
        slot = slot_of(slots_gmem, lax.div(part, splits * tokens))
        mine = (position < 0) | (position >= reach) if reach else True
        pl.when(mine)(functools.partial(attend, part, head_tile, position, slot, *refs))

    operands = positions.ravel(), gates, as_matrix(queries), selected.reshape(total, top)
    blocks, caches = key_heads * head_tiles * total * splits, (as_matrix(keys), as_matrix(values))
    out = run_splits(simt.Job("gather_blocks", blocks, body, (slots, *operands, *caches)), queries, splits)
    if reach:
        out = masked_gpu.attend_early(out, operands, keys, values, slots, reach)
    return out.reshape(queries.shape).astype(queries.dtype)
