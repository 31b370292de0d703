"""Prefill: tiles of many tokens, bound by the tensor cores.

A block takes one tile of tokens and one of weight rows, and walks along the columns in stages. Tokens are gathered into
shared memory, a stage ahead. Weights go straight into registers, and each warp decodes its own. A block decodes and
multiplies in turn, so it takes two or more on a multiprocessor to keep the tensor cores busy.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import WIDTH_MULTIPLE, simt
from pallas_kernels.matmul.decoder import PIECE, Decoder, Raw
from pallas_kernels.matmul.product import Product, Tiling, summed_tokens
from pallas_kernels.simt import PANEL, THREADS, WARPS, Registers

TILE_TOKENS = (16, 32, 64, 128)  # the last is for Hopper
STAGE_COLUMNS = WIDTH_MULTIPLE
SHORT_TILE_TOKENS = 32  # a ragged tiling's largest tiles do less work when they hold no more than this
FRAGMENTS = 2  # of 16 weight rows, in each warp


def tile_tokens(tokens: float) -> int:
    """The smallest tile that holds this many tokens, or else the largest."""
    sizes = TILE_TOKENS if simt.generation() == simt.HOPPER else TILE_TOKENS[:-1]
    return next((size for size in sizes if size >= tokens), sizes[-1])


def _in_order(x: Array, decoder: Decoder) -> Array:
    """With the columns in the order in which the tensor cores meet the decoder's: by piece, pair and member."""
    piece, pair, member = np.indices((decoder.pieces, PIECE // 2, 4))
    order = (decoder.column(member, piece) // 2 + pair).ravel()
    pairs = lax.bitcast_convert_type(x.reshape(-1, order.size, 2), jnp.int32)
    return lax.bitcast_convert_type(pairs.at[:, order].get(mode="promise_in_bounds"), x.dtype).reshape(x.shape)


def tiled(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> Array:
    decoder, rows_per_thread = product.decoder, product.rows_per_thread(FRAGMENTS)
    block_rows = WARPS * 8 * rows_per_thread
    row_tiles = pl.cdiv(product.matrix.rows, block_rows)
    chunk_columns = max(decoder.step_columns, STAGE_COLUMNS)
    chunks, steps = product.matrix.columns // chunk_columns, chunk_columns // decoder.step_columns
    stages, hopper = chunk_columns // STAGE_COLUMNS, simt.generation() == simt.HOPPER
    short = [SHORT_TILE_TOKENS] if tiling.ragged and tiling.size > SHORT_TILE_TOKENS and not hopper else []

    @simt.kernel(
        f"tiled_{product.matrix.format.name}_{product.matrix.rows}x{product.matrix.columns}",
        blocks=tiling.tiles * row_tiles,
        out=jax.ShapeDtypeStruct((tiling.outputs, row_tiles * block_rows), dtype),
        scratch=[
            simt.shared(1, product.table.size, jnp.int32),
            simt.shared(2, tiling.size * STAGE_COLUMNS, jnp.bfloat16),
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
            token, column, passes = me.id >> 3, (me.id & 7) * PIECE, np.arange(0, size, THREADS // 8)[:, None]
            sources, _ = tile.rows(simt.minimum(token + passes, tile.size - 1))
            sources = simt.where(token + passes < tile.size, sources, -1)
            panels, place = np.arange(0, STAGE_COLUMNS, PANEL), token * PANEL + simt.panel_column(token, column)

            def stage(index: Array | int) -> None:
                target = index & 1, place, passes * PANEL + panels * tiling.size
                source = sources, column + index * STAGE_COLUMNS, panels
                simt.copy_async(x_gmem, source, x_smem, target, gathers=True)

            def fetch(chunk: Array | int) -> list[Raw]:
                numbers = (simt.full((), chunk * steps + step) for step in range(steps))
                return [product.fetch(store_gmem, tile.slot, starts, number, me.member) for number in numbers]

            def run_chunk(chunk: Array, carry: tuple[Registers, list[Raw]]) -> tuple[Registers, list[Raw]]:
                total, fetched = carry
                pieces = (piece for raw in fetched for piece in decoder.decode(*raw, me.member, table_smem))
                for part in range(stages):
                    index, last = chunk * stages + part, part == stages - 1
                    if last and not hopper:  # before the barrier, or the assembler moves the loads to the loop's end
                        ahead = fetch(lax.min(chunk + 1, chunks - 1))
                    simt.await_copies(for_mma=True)  # also: everyone has finished with the buffer that is filled next
                    pl.when(index + 1 < chunks * stages)(functools.partial(stage, index + 1))
                    weights = simt.stack(list(itertools.islice(pieces, STAGE_COLUMNS // (4 * PIECE))), 2)
                    if last and hopper:  # whose larger tiles leave no room for two chunks
                        ahead = fetch(lax.min(chunk + 1, chunks - 1))
                    total = simt.mma_shared(total, weights, x_smem, index & 1, tile.size)
                return total, ahead

            stage(0)
            start = simt.full((FRAGMENTS, 2, size // 8, 2), 0.0), fetch(0)
            total, _ = lax.fori_loop(0, chunks, run_chunk, start)
            places = summed_tokens(size)
            _, targets = tile.rows(simt.minimum(places, tile.size - 1))
            simt.store(out_gmem, targets, first_row, product.finish(total), mask=places < tile.size)

        for least, most in zip([0, *short], [*short, tiling.size], strict=True):
            pl.when((tile.size > least) & (tile.size <= most))(functools.partial(run, most))

    return kernel(_in_order(x, decoder), store, product.table, *tiling.tables)[:, : product.matrix.rows]
