"""A block takes 16 heads of one token, and runs one online softmax over its sink, window and rows.

Each warp owns a quarter of the width, so keys go straight into registers and serve as values after a transpose;
only partial scores pass through shared memory. When tokens are too few to fill the card, blocks split the keys.
The queries' norm scales the scores. Turning back is linear, so each split does it before they are combined.
"""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import WIDTH_MULTIPLE, simt
from pallas_kernels.rotary.gpu import load_turns, turn, turn_table
from pallas_kernels.rows import Rows, Slots, slot_of
from pallas_kernels.rows.gpu import as_matrix, load_pairs
from pallas_kernels.simt import THREADS, WARPS, Registers

TILE_HEADS = 16
TILE_KEYS = 32
ENOUGH_BLOCKS = 128
NOTHING = -1e30  # the score of no key: finite, so that differences are too

Softmax = tuple[Registers, Registers, Registers]  # the best score, the sum of shares, the sum of values


def windowed_attention(
    queries: Array,
    sinks: Array,
    recent: Array,
    positions: Array,
    rows: Rows,
    row_counts: Array,
    selected: Array | None,
    recent_slots: Slots,
    row_slots: Slots,
    rope_positions: Array,
    window: int,
    frequencies: tuple[float, ...],
    epsilon: float,
) -> Array:
    batch, tokens, heads, width = queries.shape
    if width % WIDTH_MULTIPLE:
        raise ValueError(f"attention: width {width} is not a multiple of {WIDTH_MULTIPLE}")
    size, total, head_tiles = recent.shape[1], batch * tokens, pl.cdiv(heads, TILE_HEADS)
    most_tiles = pl.cdiv(window, TILE_KEYS) + pl.cdiv(
        rows.shape[1] if selected is None else selected.shape[2], TILE_KEYS
    )
    splits = max(1, min(most_tiles, ENOUGH_BLOCKS // (total * head_tiles)))
    pieces, groups = np.arange(0, width // WARPS, 32), np.arange(0, TILE_KEYS, 8)

    def body(block: Array, queries_gmem: jax.Ref, sinks_gmem: jax.Ref, recent_gmem: jax.Ref, *refs: jax.Ref) -> None:
        positions_gmem, table_gmem, rows_gmem, row_counts_gmem, selected_gmem, *slots_gmem = refs[:-4]
        out_gmem, weights_gmem, scores_smem, squares_smem = refs[-4:]
        me, part = simt.thread(), lax.div(block, head_tiles)
        token, split = lax.div(part, splits), lax.rem(part, splits)
        sequence, position, row_count = lax.div(token, tokens), positions_gmem[token], row_counts_gmem[token]
        recent_slot, row_slot = (slot_of(ref, sequence) for ref in slots_gmem)
        wanted_heads = me.quad + np.array([0, 8]) + lax.rem(block, head_tiles) * TILE_HEADS
        my_heads, column = simt.minimum(wanted_heads, heads - 1), me.warp * (width // WARPS) + me.member * 8

        def vectors(ref: jax.Ref, index: Registers) -> Registers:
            return load_pairs(ref, index, column, pieces)

        def turns() -> Registers:
            return load_turns(table_gmem, token, column + pieces, run=8, width=width)

        sink = simt.load(sinks_gmem, 0, my_heads)[:, 0]
        q = simt.unpack_pairs(vectors(queries_gmem, my_heads + token * heads))
        turned = turn(q.reshape(2, -1, 8), turns()).reshape(1, 2, -1)
        squares, head_rows = simt.warp_reduce(operator.add, (q * q).sum(1), (1, 2)), me.quad + np.array([0, 8])
        simt.store(squares_smem, head_rows, me.warp, squares[:, None], mask=me.member.equals(0))
        simt.barrier()
        squares = simt.load(squares_smem, head_rows, 0, width=WARPS).sum(1)
        factors = simt.apply(lax.rsqrt, squares + width * epsilon)  # 1 / (RMS · √width)
        q = simt.pack_pair(turned[..., ::2], turned[..., 1::2])

        recent_count, newest = jnp.minimum(position + 1, window), lax.rem(position, size)
        recent_tiles = lax.div(recent_count + TILE_KEYS - 1, TILE_KEYS)
        tiles = recent_tiles + lax.div(row_count + TILE_KEYS - 1, TILE_KEYS)

        def from_window(index: Registers) -> Registers:
            return vectors(recent_gmem, simt.where(index > newest, size, 0) + (recent_slot * size + newest) - index)

        def from_rows(index: Registers) -> Registers:
            if selected_gmem is not None:
                index = simt.load(selected_gmem, token, index)[:, 0]
            return vectors(rows_gmem, index + row_slot * rows.shape[1])

        def run_tile(index: Array, softmax: Softmax) -> Softmax:
            best, shares_sum, values = softmax
            tile = split + index * splits
            in_window = tile < recent_tiles
            first = lax.select(in_window, tile, tile - recent_tiles) * TILE_KEYS
            count = lax.select(in_window, recent_count, row_count)
            keys = lax.cond(in_window, from_window, from_rows, simt.minimum(me.quad + groups + first, count - 1))

            scores = simt.mma(simt.full((1, 2, len(groups), 2), 0.0), q, keys).reshape(-1, 4)
            simt.barrier()  # the last tile's scores have been read
            simt.store(scores_smem, np.arange(len(groups)), 4 * me.id, scores)
            simt.barrier()
            quarters = np.arange(WARPS)[:, None] * 128
            scores = simt.load(scores_smem, np.arange(len(groups)), 4 * (me.id & 31), quarters, width=4).sum(0)
            seen = 2 * me.member + np.add.outer(groups, np.arange(2)).ravel() + first < count
            scores = simt.where(seen, scores.reshape(2, -1) * factors[:, None], NOTHING)

            new_best = simt.maximum(best, simt.warp_reduce(lax.max, scores.reduce(lax.max, 1), (1, 2)))
            shares, decay = simt.apply(jnp.exp, scores - new_best[:, None]), simt.apply(jnp.exp, best - new_best)
            pairs = simt.pack_pair(shares[None, :, ::2], shares[None, :, 1::2])
            values = simt.mma(values * decay[:, None, None], pairs, simt.transpose_tiles(keys).transpose(1, 0))
            return new_best, shares_sum * decay + shares.sum(1), values

        has_sink = simt.full((), split).equals(0)
        start = (
            simt.where(has_sink, sink, NOTHING),
            simt.where(has_sink & me.member.equals(0), np.ones(2), 0.0),
            simt.full((1, 2, 4 * len(pieces), 2), 0.0),
        )
        best, shares_sum, values = lax.fori_loop(0, lax.div(tiles - split + splits - 1, splits), run_tile, start)
        shares_sum = simt.maximum(simt.warp_reduce(operator.add, shares_sum, (1, 2)), 1.0)  # below 1 only if empty
        values = turn(values.reshape(2, -1, 8) * simt.reciprocal(shares_sum)[:, None, None], turns(), back=True)
        real = wanted_heads < heads
        simt.store(out_gmem, (my_heads + part * heads)[:, None], column, values, pieces, mask=real[:, None])
        log_weight = best + simt.apply(jnp.log, shares_sum)
        simt.store(weights_gmem, part, my_heads, log_weight[:, None], mask=real & ((me.warp | me.member) < 1))

    chosen = None if selected is None else selected.reshape(total, -1)
    window_keys = as_matrix(recent), positions.ravel(), turn_table(rope_positions, frequencies)
    operands = as_matrix(queries), sinks[None], *window_keys, as_matrix(rows), row_counts.ravel(), chosen
    shapes = ((total * splits * heads, width), jnp.bfloat16), ((total * splits, heads), jnp.float32)
    job = simt.Job(
        "windowed_attention",
        total * splits * head_tiles,
        body,
        (*operands, recent_slots, row_slots),
        out=tuple(jax.ShapeDtypeStruct(*shape) for shape in shapes),
        scratch=(simt.shared(TILE_KEYS // 8, THREADS * 4, jnp.float32), simt.shared(TILE_HEADS, WARPS, jnp.float32)),
    )
    [(out, log_weights)] = simt.run(job)
    if splits > 1:
        out = combine_splits(out, log_weights, splits)
    return out.reshape(queries.shape).astype(queries.dtype)


def combine_splits(parts: Array, log_weights: Array, splits: int) -> Array:
    """A block takes one head of one token, and has all its splits in flight at once."""
    tokens, heads, width = len(log_weights) // splits, log_weights.shape[1], parts.shape[1]

    @simt.kernel(
        "combine_splits", blocks=tokens * heads, out=jax.ShapeDtypeStruct((tokens * heads, width), jnp.bfloat16)
    )
    def kernel(block: Array, parts_gmem: jax.Ref, weights_gmem: jax.Ref, out_gmem: jax.Ref) -> None:
        part, head = simt.full((splits,), np.arange(splits)) + lax.div(block, heads) * splits, lax.rem(block, heads)
        wanted = 4 * simt.thread().id + np.arange(0, width, 4 * THREADS)
        columns = simt.minimum(wanted, width - 4)
        logs = simt.load(weights_gmem, part, head)[:, 0]
        values = simt.unpack_pairs(simt.load(parts_gmem, (part * heads + head)[:, None], columns, width=4))
        weights = simt.apply(jnp.exp, logs - logs.reduce(lax.max, 0))
        total = (values * weights[:, None, None]).sum(0) * simt.reciprocal(weights.sum(0))
        simt.store(out_gmem, block, columns, total, mask=wanted < width)

    return kernel(parts, log_weights)
