"""Prefill: tiles of many tokens, bound by the tensor cores.

A block takes one tile of tokens and one of weight rows, and walks along the columns in chunks. Tokens are gathered
into shared memory, in the order in which the decoder yields columns; weights go straight into registers, and each
warp decodes its own. Both are fetched one chunk ahead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import WIDTH_MULTIPLE, simt
from pallas_kernels.matmul.decoders import PIECE, TABLE_WORDS, Raw
from pallas_kernels.matmul.product import Product, Tiling
from pallas_kernels.simt import THREADS, WARPS, Registers

TILE_TOKENS = (16, 32, 64)
FRAGMENTS = 2  # of 16 weight rows, in each warp
BANK_PADDING = 32  # columns; puts neighbouring tokens in different banks of shared memory


def tile_tokens(tokens: float) -> int:
    """The smallest tile that holds this many tokens, or else the largest."""
    return next((size for size in TILE_TOKENS if size >= tokens), TILE_TOKENS[-1])


def tiled(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> Array:
    decoder, rows_per_thread = product.decoder, product.rows_per_thread(FRAGMENTS)
    block_rows = WARPS * 8 * rows_per_thread
    row_tiles = pl.cdiv(product.matrix.rows, block_rows)
    chunk_columns = max(decoder.step_columns, WIDTH_MULTIPLE)
    chunks, steps = product.matrix.columns // chunk_columns, chunk_columns // decoder.step_columns
    copiers, pitch = chunk_columns // PIECE, chunk_columns + BANK_PADDING  # threads that copy a token; its room

    @simt.kernel(
        f"tiled_{product.matrix.format.name}_{product.matrix.rows}x{product.matrix.columns}",
        blocks=tiling.count * row_tiles,
        out=jax.ShapeDtypeStruct((tiling.outputs, row_tiles * block_rows), dtype),
        scratch=[simt.shared(1, TABLE_WORDS, jnp.int32), simt.shared(2, tiling.size * pitch, jnp.bfloat16)],
    )
    def kernel(block: Array, x_gmem: jax.Ref, store_gmem: jax.Ref, table_gmem: jax.Ref, *refs: jax.Ref) -> None:
        *tables, out_gmem, table_smem, x_smem = refs
        tile = tiling.locate(lax.div(block, row_tiles), *tables)

        @pl.when(tile.size > 0)
        def _() -> None:
            me = simt.thread()
            product.stage_table(table_gmem, table_smem, me)
            first_row = (8 * me.warp + me.quad) * rows_per_thread + lax.rem(block, row_tiles) * block_rows
            starts = product.row_starts(first_row, FRAGMENTS)

            token, place = me.id >> (copiers.bit_length() - 1), me.id & (copiers - 1)
            passes = np.arange(0, tiling.size, THREADS // copiers)
            sources, _ = tile.rows(simt.minimum(token + passes, tile.size - 1))
            step, piece = (place >> 2) >> (decoder.pieces.bit_length() - 1), (place >> 2) & (decoder.pieces - 1)
            column = step * decoder.step_columns + decoder.column(me.member, piece)

            def stage(chunk: Array | int) -> None:
                target = (chunk & 1, token * pitch + place * PIECE, passes * pitch)
                simt.copy_async(x_gmem, (sources, column + chunk * chunk_columns, 0), x_smem, target)

            def fetch(chunk: Array | int) -> list[Raw]:
                numbers = (simt.full((), chunk * steps + step) for step in range(steps))
                return [product.fetch(store_gmem, tile.slot, starts, number, me.member) for number in numbers]

            def run_chunk(chunk: Array, carry: tuple[Registers, list[Raw]]) -> tuple[Registers, list[Raw]]:
                total, fetched = carry
                simt.await_copies()  # also: everyone has finished with the buffer that is filled next
                pl.when(chunk + 1 < chunks)(lambda: stage(chunk + 1))
                ahead = fetch(jnp.minimum(chunk + 1, chunks - 1))
                mine, groups = me.quad * pitch + me.member * PIECE, np.arange(0, tiling.size, 8) * pitch
                pieces = (weights for raw in fetched for weights in decoder.decode(*raw, me.member, table_smem))
                for number, weights in enumerate(pieces):
                    inputs = simt.load(x_smem, chunk & 1, mine, groups + number * 4 * PIECE, width=PIECE)
                    total = simt.mma(total, weights, inputs)
                return total, ahead

            stage(0)
            zeros = simt.full((FRAGMENTS, 2, tiling.size // 8, 2), 0.0)
            total, _ = lax.fori_loop(0, chunks, run_chunk, (zeros, fetch(0)))
            places = 2 * me.member + np.add.outer(np.arange(0, tiling.size, 8), np.arange(2))
            _, targets = tile.rows(simt.minimum(places, tile.size - 1))
            width = min(rows_per_thread, 4)
            values = product.finish(total).reshape(*places.shape, -1, width)
            offsets, mask = np.arange(0, rows_per_thread, width), places[..., None] < tile.size
            simt.store(out_gmem, targets[..., None], first_row, values, offsets, mask=mask)

    return kernel(x, store, product.table, *tiling.tables)[:, : product.matrix.rows]
