"""The indexer's scores. Its heads are few, so a warp takes eight tokens, and a thread sums over the heads by itself.

In decode a block's warps take turns at the rows; in prefill they take different tokens, and share the rows through
the L1 cache. Blocks loop over the rows in use, so the cost does not depend on the context that is allocated.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import require_widths, simt
from pallas_kernels.rows import Slots, slot_of
from pallas_kernels.rows.gpu import as_matrix, load_pairs
from pallas_kernels.simt import WARPS

WARP_TOKENS = 8
WARP_ROWS = 32  # a multiple of 16
ENOUGH_BLOCKS = 768


def score_blocks(queries: Array, counts: Array, rows: Array, slots: Slots) -> Array:
    (batch, tokens, heads, width), capacity = queries.shape, rows.shape[1]
    require_widths("sparse", width)
    few = tokens <= WARP_TOKENS
    tile_tokens, tile_rows = (tokens, WARPS * WARP_ROWS) if few else (WARPS * WARP_TOKENS, WARP_ROWS)
    tiles, fragments, run = pl.cdiv(tokens, tile_tokens), pl.cdiv(heads, 2), math.gcd(capacity, 4)
    splits = max(1, min(pl.cdiv(capacity, tile_rows), ENOUGH_BLOCKS // (batch * tiles)))
    pieces, sixteens = np.arange(0, width, 32), np.arange(0, WARP_ROWS, 16)[:, None]

    def body(block: Array, queries_gmem: jax.Ref, rows_gmem: jax.Ref, counts_gmem: jax.Ref, *refs: jax.Ref) -> None:
        slots_gmem, out_gmem = refs
        me, tile, split = simt.thread(), lax.div(block, splits), lax.rem(block, splits)
        sequence, count = lax.div(tile, tiles), counts_gmem[tile]
        slot = slot_of(slots_gmem, sequence)
        wanted = me.quad + (0 if few else me.warp * WARP_TOKENS) + lax.rem(tile, tiles) * tile_tokens
        token = simt.minimum(wanted, tokens - 1) + sequence * tokens
        my_heads = token * heads + np.minimum(np.arange(2 * fragments), heads - 1)
        q = load_pairs(queries_gmem, my_heads, 8 * me.member, pieces).reshape(fragments, 2, -1)
        # In this order, a thread's scores are those of four adjacent rows.
        order = 4 * (me.quad >> 1) + (me.quad & 1) + (sixteens + np.array([0, 2])).ravel()

        @pl.loop(0, lax.div(lax.div(count + tile_rows - 1, tile_rows) - split + splits - 1, splits))
        def _(lap: Array) -> None:
            first = (me.warp * WARP_ROWS if few else 0) + (split + lap * splits) * tile_rows
            index = simt.minimum(order + first, count - 1) + slot * capacity
            keys = load_pairs(rows_gmem, index, 8 * me.member, pieces)
            matches = simt.mma(simt.full((fragments, 2, WARP_ROWS // 8, 2), 0.0), q, keys)
            scores = simt.maximum(matches.reshape(2 * fragments, -1, run)[:heads], 0.0).sum(0)
            places = 4 * me.member + (sixteens + np.arange(0, 4, run)).ravel() + first
            simt.store(out_gmem, token, places, scores, mask=(places < count) & (wanted < tokens))

    most = jnp.pad(counts, ((0, 0), (0, -tokens % tile_tokens))).reshape(-1, tile_tokens).max(1)
    operands = as_matrix(queries), as_matrix(rows), jnp.minimum(most, capacity), slots
    out = jax.ShapeDtypeStruct((batch * tokens, capacity), jnp.float32)
    [(scores,)] = simt.run(simt.Job("score_blocks", batch * tiles * splits, body, operands, (out,)))
    return scores.reshape(batch, tokens, capacity)
