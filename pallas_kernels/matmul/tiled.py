"""Prefill: tiles of many tokens, bound by the tensor cores.

A block takes one tile of tokens and one of weight rows, and walks along the columns in chunks. Tokens are gathered
into shared memory; weights go straight into registers, and each warp decodes its own. Both are fetched one chunk ahead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import WIDTH_MULTIPLE, simt
from pallas_kernels.matmul.decoder import PIECE, Raw
from pallas_kernels.matmul.product import Product, Tiling, summed_tokens, swizzle
from pallas_kernels.simt import THREADS, WARPS, Registers

TILE_TOKENS = (16, 32, 64)
SHORT_TILE_TOKENS = 24  # a ragged tiling's largest tiles do less work when they hold no more than this
FRAGMENTS = 2  # of 16 weight rows, in each warp


def tile_tokens(tokens: float) -> int:
    """The smallest tile that holds this many tokens, or else the largest."""
    return next((size for size in TILE_TOKENS if size >= tokens), TILE_TOKENS[-1])


def tiled(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> Array:
    decoder, rows_per_thread = product.decoder, product.rows_per_thread(FRAGMENTS)
    block_rows = WARPS * 8 * rows_per_thread
    row_tiles = pl.cdiv(product.matrix.rows, block_rows)
    chunk_columns = max(decoder.step_columns, WIDTH_MULTIPLE)
    chunks, steps = product.matrix.columns // chunk_columns, chunk_columns // decoder.step_columns
    copiers = chunk_columns // PIECE  # the threads that copy one token
    short = [SHORT_TILE_TOKENS] if tiling.ragged and tiling.size == TILE_TOKENS[-1] else []

    @simt.kernel(
        f"tiled_{product.matrix.format.name}_{product.matrix.rows}x{product.matrix.columns}",
        blocks=tiling.tiles * row_tiles,
        out=jax.ShapeDtypeStruct((tiling.outputs, row_tiles * block_rows), dtype),
        scratch=[
            simt.shared(1, product.table.size, jnp.int32),
            simt.shared(2, tiling.size * chunk_columns, jnp.bfloat16),
        ],
    )
    def kernel(block: Array, x_gmem: jax.Ref, store_gmem: jax.Ref, table_gmem: jax.Ref, *refs: jax.Ref) -> None:
        *tables, out_gmem, table_smem, x_smem = refs
        tile = tiling.locate(lax.div(block, row_tiles), *tables)

        def run(size: int) -> None:
            me = simt.thread()
            product.stage_table(table_gmem, table_smem, me)
            first_row = (8 * me.warp + me.quad) * rows_per_thread + lax.rem(block, row_tiles) * block_rows
            starts = product.row_starts(first_row, FRAGMENTS)
            token, column = me.id >> (copiers.bit_length() - 1), (me.id & (copiers - 1)) * PIECE
            passes, groups = np.arange(0, size, THREADS // copiers), np.arange(0, size, 8)
            sources, _ = tile.rows(simt.minimum(token + passes, tile.size - 1))

            def stage(chunk: Array | int) -> None:
                target = (chunk & 1, token * chunk_columns + swizzle(column, token), passes * chunk_columns)
                simt.copy_async(x_gmem, (sources, column + chunk * chunk_columns, 0), x_smem, target)

            def fetch(chunk: Array | int) -> list[Raw]:
                numbers = (simt.full((), chunk * steps + step) for step in range(steps))
                return [product.fetch(store_gmem, tile.slot, starts, number, me.member) for number in numbers]

            def run_chunk(chunk: Array, carry: tuple[Registers, list[Raw]]) -> tuple[Registers, list[Raw]]:
                total, fetched = carry
                # Before the barrier, or the assembler moves these loads to the end of the loop.
                ahead = fetch(jnp.minimum(chunk + 1, chunks - 1))
                simt.await_copies()  # also: everyone has finished with the buffer that is filled next
                pl.when(chunk + 1 < chunks)(lambda: stage(chunk + 1))
                for step, raw in enumerate(fetched):
                    for piece, weights in enumerate(decoder.decode(*raw, me.member, table_smem)):
                        place = swizzle(decoder.column(me.member, piece) + step * decoder.step_columns, me.quad)
                        place += me.quad * chunk_columns
                        inputs = simt.load(x_smem, chunk & 1, place, groups * chunk_columns, width=PIECE)
                        total = simt.mma(total, weights, inputs)
                return total, ahead

            stage(0)
            total, _ = lax.fori_loop(0, chunks, run_chunk, (simt.full((FRAGMENTS, 2, len(groups), 2), 0.0), fetch(0)))
            places = summed_tokens(size)
            _, targets = tile.rows(simt.minimum(places, tile.size - 1))
            simt.store(out_gmem, targets, first_row, product.finish(total), mask=places < tile.size)

        for least, most in zip([0, *short], [*short, tiling.size], strict=True):
            pl.when((tile.size > least) & (tile.size <= most))(functools.partial(run, most))

    return kernel(x, store, product.table, *tiling.tables)[:, : product.matrix.rows]
