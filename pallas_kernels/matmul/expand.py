"""A long prefill on a dense matrix: it is decoded once, and cuBLAS multiplies it half as fast again as `tiled`."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.matmul.product import Product
from pallas_kernels.quant import Part, QuantMatrix
from pallas_kernels.simt import THREADS

BLOCK_ROWS = THREADS // 2  # two for each quad


def expand(matrix: QuantMatrix) -> Array:
    """Its values, in bfloat16. A block takes one step of its rows."""
    product = Product(Part(matrix.format, matrix.rows, matrix.columns))
    decoder, steps = product.decoder, matrix.columns // product.decoder.step_columns

    @simt.kernel(
        f"expand_{matrix.format.name}_{matrix.rows}x{matrix.columns}",
        blocks=pl.cdiv(matrix.rows, BLOCK_ROWS) * steps,
        out=jax.ShapeDtypeStruct((matrix.rows, matrix.columns), jnp.bfloat16),
        scratch=[simt.shared(1, product.table.size, jnp.int32)],
    )
    def kernel(block: Array, words_gmem: jax.Ref, table_gmem: jax.Ref, out_gmem: jax.Ref, table_smem: jax.Ref) -> None:
        me, step = simt.thread(), simt.full((), lax.rem(block, steps))
        first = 2 * (me.id >> 2) + lax.div(block, steps) * BLOCK_ROWS
        product.stage_table(table_gmem, table_smem, me)
        raw = product.fetch(words_gmem, jnp.int32(0), product.row_starts(first, 1), step, me.member)
        simt.await_copies()
        rows, column = simt.stack([first, first + 1]), step * decoder.step_columns + decoder.column(me.member, 0)
        for piece, pairs in enumerate(decoder.decode(*raw, me.member, table_smem)):
            values = simt.unpack_pairs(pairs[0])
            simt.store(out_gmem, rows, column, values, decoder.column(0, piece), mask=rows < matrix.rows)

    return kernel(matrix.words.reshape(1, -1), product.table)
