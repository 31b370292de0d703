"""Decode: tiles of up to 32 tokens, bound by the rate at which weights arrive.

A warp walks along 16 or 32 rows of weights, and fetches a few steps ahead of those it decodes. Where rows are too few
to fill the card, a block's warps share theirs and take a stretch of the columns each; and then blocks do so too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.matmul.decoder import PIECE, Raw
from pallas_kernels.matmul.product import Product, Tiling, summed_tokens, swizzle, team_sum
from pallas_kernels.simt import THREADS, WARPS, Registers

MAX_TOKENS = 32
FRAGMENT_TOKENS = 16  # for each 16 rows of a warp; with more, reading the inputs would cost more than the weights
ROUND_PIECES = 4  # that a thread fetches at once, from each of its two rows
ONE_ROUND_PIECES = 10  # if that is all of them: a small matrix then takes one trip to memory
ENOUGH_WARPS = 1500  # all of them are then on an H200 at once, and none waits for another's place
MAX_SPLITS = 16
MAX_STAGED = 8192  # inputs that a block keeps in shared memory; more come through the L1 cache


class Cut(NamedTuple):
    team: int  # warps that share rows
    splits: int  # blocks that do
    rounds: int
    round_steps: int


def cut(product: Product, tiles: int) -> Cut:
    # A piece of float32 takes the registers of two, and every job of a launch is given as many as the greediest.
    decoder, pieces = product.decoder, product.decoder.pieces * (2 if product.matrix.format.name == "F32" else 1)
    steps, least = product.matrix.columns // decoder.step_columns, max(1, 2 * ROUND_PIECES // pieces)
    warps = tiles * pl.cdiv(product.matrix.rows, 8 * product.rows_per_thread(1))
    largest = 2 if steps % WARPS == 2 and not product.up else WARPS  # splits then leave no warp idle
    team = next(n for n in (1, 2, WARPS) if n * warps >= ENOUGH_WARPS or n * least >= steps or n == largest)
    turns = pl.cdiv(steps, team)
    options = [n for n in range(1, MAX_SPLITS + 1) if n == 1 or (turns % n == 0 and turns >= n * least)]
    splits = 1 if product.up else next((n for n in options if n * team * warps >= ENOUGH_WARPS), options[-1])
    turns //= splits
    most = turns if turns * pieces <= ONE_ROUND_PIECES else max(1, ROUND_PIECES // pieces)
    round_steps = max(n for n in range(1, most + 1) if turns % n == 0)
    return Cut(team, splits, turns // round_steps, round_steps)


def matvec(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> simt.Job:
    """The output has `tiling.outputs` rows for each split, and is float32 if there are several."""
    team, splits, rounds, round_steps = cut(product, tiling.tiles)
    fragments, groups = pl.cdiv(tiling.size, FRAGMENT_TOKENS), np.arange(0, tiling.size, 8)
    decoder, rows_per_thread, columns = product.decoder, product.rows_per_thread(fragments), product.matrix.columns
    block_rows, steps = WARPS // team * 8 * rows_per_thread, columns // decoder.step_columns
    row_tiles, block_steps = pl.cdiv(product.matrix.rows, block_rows), team * rounds * round_steps
    ragged = splits * block_steps > steps
    staged = tiling.size, block_steps * decoder.step_columns
    passes, whole = np.arange(0, staged[1], THREADS * PIECE), not ragged and staged[1] % (THREADS * PIECE) == 0
    stages = rounds > 1 and whole and staged[0] * staged[1] <= MAX_STAGED

    def kernel(block: Array, x_gmem: jax.Ref, store_gmem: jax.Ref, table_gmem: jax.Ref, *refs: jax.Ref) -> None:
        *tables, out_gmem, table_smem, x_smem, sums_smem = refs
        first_step, block = lax.rem(block, splits) * block_steps, lax.div(block, splits)
        tile = tiling.locate(lax.div(block, row_tiles), *tables)

        @pl.when(tile.size > 0)
        def _() -> None:
            me = simt.thread()
            turn, group = me.warp & (team - 1), me.warp >> (team.bit_length() - 1)
            first_row = (me.quad + 8 * group) * rows_per_thread + lax.rem(block, row_tiles) * block_rows
            starts, token = product.row_starts(first_row, fragments), simt.minimum(me.quad + groups, tile.size - 1)

            def steps_of(index: Array | int) -> list[Registers]:
                """Counted from the block's first."""
                return [(turn * rounds + index) * round_steps + i for i in range(round_steps)]

            def in_row(step: Registers) -> Registers:
                return simt.minimum(step + first_step, steps - 1) if ragged else step + first_step

            def fetch(index: Array | int) -> list[Raw]:
                return [product.fetch(store_gmem, tile.slot, starts, in_row(s), me.member) for s in steps_of(index)]

            def inputs(step: Registers, piece: int) -> Registers:
                if stages:
                    place = swizzle(decoder.column(me.member, piece), token) + step * decoder.step_columns
                    return simt.load(x_smem, token, place, width=PIECE)
                column = in_row(step) * decoder.step_columns + decoder.column(me.member, 0)
                return simt.load(x_gmem, tile.rows(token)[0], column, decoder.column(0, piece), width=PIECE)

            def multiply(index: Array | int, total: Registers, fetched: list[Raw]) -> Registers:
                for step, raw in zip(steps_of(index), fetched, strict=True):
                    for piece, weights in enumerate(decoder.decode(*raw, me.member, table_smem)):
                        pairs = inputs(step, piece)
                        pairs = simt.where(step + first_step < steps, pairs, 0) if ragged else pairs
                        total = simt.mma(total, weights, pairs.reshape(len(groups), -1))
                return total

            def run_round(index: Array, carry: tuple[Registers, list[Raw]]) -> tuple[Registers, list[Raw]]:
                ahead = fetch(index + 1)
                return multiply(index, *carry), ahead

            product.stage_table(table_gmem, table_smem, me)
            if stages:
                tokens, column = simt.full((tiling.size, 1), np.arange(tiling.size)[:, None]), PIECE * me.id
                sources, _ = tile.rows(simt.minimum(tokens, tile.size - 1))
                wanted = column + passes + first_step * decoder.step_columns
                within = column & (decoder.step_columns - 1)
                place = column - within + swizzle(within, tokens)
                simt.copy_async(x_gmem, (sources, wanted, 0), x_smem, (tokens, place, passes))
            carry = simt.full((fragments, 2, len(groups), 2), 0.0), fetch(0)
            if stages or decoder.table:
                simt.await_copies()
            if rounds > 1:  # short rounds are unrolled, so that the assembler can fetch further ahead
                carry = lax.fori_loop(0, rounds - 1, run_round, carry, unroll=decoder.pieces <= ROUND_PIECES)
            total = multiply(rounds - 1, *carry)
            if team > 1:
                total = team_sum(total, team, sums_smem)
            places = summed_tokens(tiling.size)
            _, target = tile.rows(simt.minimum(places, tile.size - 1))
            target += lax.div(first_step, block_steps) * tiling.outputs
            simt.store(out_gmem, target, first_row, product.finish(total), mask=(places < tile.size) & turn.equals(0))

    out_shape = splits * tiling.outputs, row_tiles * block_rows
    return simt.Job(
        f"matvec_{product.matrix.format.name}_{product.matrix.rows}x{columns}",
        tiling.tiles * row_tiles * splits,
        kernel,
        (x, store, product.table, *tiling.tables),
        out=(jax.ShapeDtypeStruct(out_shape, dtype if splits == 1 else jnp.float32),),
        scratch=(
            simt.shared(1, product.table.size, jnp.int32),
            simt.shared(*(staged if stages else (1, PIECE)), jnp.bfloat16),
            simt.shared(WARPS, 32 * 4, jnp.float32),
        ),
        weights=() if tiling.tables else (store,),
    )
