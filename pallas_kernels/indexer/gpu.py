"""The scores. Blocks loop over the rows in use, so the cost does not depend on the context that is allocated.

A block keeps a few tokens' queries in shared memory, and takes a span of the rows. Those go straight into registers, a
tile ahead. One token alone would be bound by the L2 cache.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import require_widths, simt
from pallas_kernels.matmul import Partial
from pallas_kernels.rotary import Frequencies
from pallas_kernels.rotary.gpu import load_turns, turn, turn_table
from pallas_kernels.rows import Rows, Slots, slot_of
from pallas_kernels.rows.gpu import Fetched, as_matrix, as_pairs, fetch
from pallas_kernels.simt import PANEL, THREADS, WARPS, Registers

TILE_ROWS = WARPS * 16
ENOUGH_BLOCKS = 256
MANY_TOKENS = 64  # from so many on, a block takes several
SPAN_TILES = 32  # and then at least so many tiles, beside which turning the queries costs little
QUERY_BYTES, HOPPER_QUERY_BYTES = 32 << 10, 64 << 10  # so that a multiprocessor holds two or three blocks


def _stage_queries(
    token: Array, heads: int, queries_gmem: jax.Ref, table_gmem: jax.Ref, place: Array, queries_smem: jax.Ref
) -> None:
    """A thread turns 32 columns of a head, and puts their pairs in the order in which `mma_shared` meets a row's."""
    me, width, runs = simt.thread(), queries_gmem.shape[1], np.arange(0, 32, 8)
    padded = queries_smem.shape[1] // width
    head = (8 * me.warp + me.quad + np.arange(0, padded, 8 * WARPS))[:, None]
    for first in range(0, width, 128):
        column = 32 * me.member + first
        q = simt.load(queries_gmem, simt.minimum(head, heads - 1) + token * heads, column, runs, width=8)
        q = turn(simt.unpack_pairs(q), load_turns(table_gmem, token, column + runs, run=8, width=width))
        q = q.reshape(-1, 4, 4, 2).transpose(0, 2, 1, 3).reshape(-1, 4, 8)
        target = (column & -PANEL) * padded + head * PANEL + simt.panel_column(head, (column & PANEL - 1) + runs)
        simt.store(queries_smem, place, target, q, mask=head < padded)


def score_rows(
    queries: Array,
    positions: Array,
    weights: Partial,
    rows: Rows,
    counts: Array,
    slots: Slots,
    among: Array | None,
    block_rows: int,
    frequencies: Frequencies,
) -> Array:
    batch, tokens, heads, width = queries.shape
    require_widths("indexer", width)
    padded, many = pl.cdiv(heads, 16) * 16, tokens >= MANY_TOKENS and among is None
    room_bytes = HOPPER_QUERY_BYTES if simt.generation() == simt.HOPPER else QUERY_BYTES
    size = max(1, min(4, room_bytes // (2 * padded * width))) if many else 1
    groups, least_tiles = batch * pl.cdiv(tokens, size), SPAN_TILES if many else 1
    capacity = rows.shape[1] if among is None else among.shape[2] * block_rows
    splits = pl.cdiv(capacity, least_tiles * TILE_ROWS)
    splits = splits if many else max(1, min(splits, ENOUGH_BLOCKS // groups))
    pieces = np.arange(0, width, 32)

    def score_span(first_token: Array, each: Callable[..., Any], start: Array, end: Array, *refs: Any) -> None:
        counts_gmem, queries_gmem, table_gmem, weights, rows_gmem, slots_gmem, among_gmem, out_gmem, *scratch = refs
        me, (queries_smem, weights_smem) = simt.thread(), scratch
        first_row, row = slot_of(slots_gmem, lax.div(first_token, tokens)) * rows.shape[1], 16 * me.warp + me.quad

        def fetch_tile(first: Array) -> Fetched:
            index = simt.minimum(row + np.array([0, 8]) + first, end - 1)
            if among_gmem is not None:
                place = simt.apply(lax.div, index, block_rows)
                index += (simt.load(among_gmem, first_token, place)[:, 0] - place) * block_rows
            return fetch(rows_gmem, index + first_row, 8 * me.member, pieces)

        def stage(place: Array) -> None:
            """A member's heads have their weights side by side."""
            head = me.id + np.arange(0, padded, THREADS)
            weight = weights.load(first_token + place, simt.minimum(head, heads - 1))
            _stage_queries(first_token + place, heads, queries_gmem, table_gmem, place, queries_smem)
            column = (head >> 1 & 3) * (padded // 4) + 2 * (head >> 3) + (head & 1)
            simt.store(weights_smem, place, column, simt.where(head[:, None] < heads, weight, 0.0), mask=head < padded)

        def score(keys: Registers, first: Array, place: Array) -> None:
            count, zeros = counts_gmem[first_token + place], simt.full((1, 2, padded // 8, 2), 0.0)
            own = simt.load(weights_smem, place, padded // 4 * me.member, np.arange(0, padded // 4, 4), width=4)
            matches = simt.mma_shared(zeros, keys, queries_smem, place, jnp.int32(padded))
            terms = simt.maximum(matches.reshape(2, -1, 4), 0.0) * own
            total = functools.reduce(operator.add, (terms[:, i, j] for i, j in np.ndindex(own.shape)))
            total, target = simt.warp_reduce(operator.add, total, (1, 2)), row + 8 * me.member + first
            mine = simt.where(me.member.equals(0), total[:1], total[1:])
            simt.store(out_gmem, first_token + place, target, mine, mask=(me.member < 2) & (target < count))

        def run_tile(lap: Array, fetched: Fetched) -> Fetched:
            first, keys = start + lap * TILE_ROWS, as_pairs(fetched).reshape(1, 2, -1, 4)
            ahead = lax.cond(first + TILE_ROWS < end, lambda: fetch_tile(first + TILE_ROWS), lambda: fetched)
            each(functools.partial(score, keys, first))
            return ahead

        fetched = fetch_tile(start)
        each(stage)
        simt.barrier(for_mma=True)
        lax.fori_loop(0, lax.div(end - start + TILE_ROWS - 1, TILE_ROWS), run_tile, fetched)

    def body(block: Array, *refs: jax.Ref) -> None:
        """One span after another, so that its rows have the L2 cache to themselves."""
        split, group = lax.div(block, groups), lax.rem(block, groups)
        step = lax.rem(group, groups // batch) * size
        first_token, own = lax.div(group, groups // batch) * tokens + step, jnp.minimum(tokens - step, size)
        count = functools.reduce(jnp.maximum, [refs[0][first_token + jnp.minimum(i, own - 1)] for i in range(size)])
        span = jnp.maximum(lax.div(count + splits * TILE_ROWS - 1, splits * TILE_ROWS), least_tiles) * TILE_ROWS
        start, end = split * span, jnp.minimum((split + 1) * span, count)
        each = pl.loop(0, own) if size > 1 else lambda run: run(jnp.int32(0))
        pl.when(start < end)(functools.partial(score_span, first_token, each, start, end, *refs))

    blocks = None if among is None else among.reshape(batch * tokens, -1)
    operands = counts.ravel(), as_matrix(queries), turn_table(positions, frequencies), weights, as_matrix(rows)
    out = jax.ShapeDtypeStruct((batch * tokens, capacity), jnp.float32)
    scratch = simt.shared(size, padded * width, jnp.bfloat16), simt.shared(size, padded, jnp.float32)
    [(scores,)] = simt.run(simt.Job("score_rows", groups * splits, body, (*operands, slots, blocks), (out,), scratch))
    return scores.reshape(batch, tokens, -1)
