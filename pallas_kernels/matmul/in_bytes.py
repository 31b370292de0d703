"""Decode for weights of a few bits, which are bound by the instructions that decode them, and not by memory.

The tensor cores also multiply bytes, and an unscaled byte takes half as many instructions to make as a scaled
bfloat16. So one token's input is rounded to 16-bit integers, with a scale for each 64, and cut into two bytes. That is
closer to the exact product than bfloat16 weights are. The eight columns of a product are those two bytes for each of a
quad's members, with zeros for the other three: so a thread gets the sums of its own weights, and can scale them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.matmul.byte_decoders import BYTE_DECODERS
from pallas_kernels.matmul.decoder import PIECE, Raw
from pallas_kernels.matmul.pairs import merge_last
from pallas_kernels.matmul.product import Product, Tiling, copy_table
from pallas_kernels.simt import THREADS, WARPS, Registers

STEP_COLUMNS = 256  # of which a member has four runs of two pieces
LARGEST = 127 * 256
ROUNDER = 1.5 * 2**23 + 128  # added to a float, it leaves the nearest integer, plus 128, in the low bits


def _stage(pairs: Registers, order: np.ndarray, bytes_smem: jax.Ref, scales_smem: jax.Ref, me: simt.Thread) -> None:
    """From each thread's `[passes, 8]` pairs. A step's row of bytes is `[run, member, high or low, 4 words]`."""
    values, passes = simt.unpack_pairs(pairs), np.arange(pairs.shape[0])
    # As integers, so that NaN is the largest.
    sizes = simt.warp_reduce(lax.max, (values.view(jnp.int32) & 0x7FFFFFFF).reduce(lax.max, 1), (1, 2))
    sizes = simt.maximum(sizes, 1 << 28).view(jnp.float32)
    rounded = (values * (LARGEST * simt.reciprocal(sizes))[:, None] + ROUNDER).view(jnp.int32)
    rounded = rounded.reshape(-1, 2 * PIECE)[..., order].reshape(-1, 4, 2, 2)
    both = simt.permute_bytes(rounded[..., 0], rounded[..., 1], 0x4051)
    high, low = (simt.permute_bytes(both[..., 0], both[..., 1], selector) for selector in (0x5410, 0x7632))
    step, place = (me.id >> 4) + THREADS // 16 * passes, 32 * me.member + 8 * (me.quad & 3)
    simt.store(bytes_smem, step, place, simt.stack([high, low ^ 0x80808080]), np.array([[0], [4]]))
    simt.store(scales_smem, step, me.quad & 3, (sizes * (1 / LARGEST))[:, None], mask=me.member.equals(0))
    simt.store(bytes_smem, bytes_smem.shape[0] - 1, me.id, simt.full((1,), 0))


def in_bytes(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> simt.Job:
    """`matvec` for tiles of one token."""
    decoder, rows_per_thread = BYTE_DECODERS[product.matrix.format.name], product.rows_per_thread(1)
    block_rows, steps = WARPS * 8 * rows_per_thread, product.matrix.columns // STEP_COLUMNS
    row_tiles, passes = pl.cdiv(product.matrix.rows, block_rows), np.arange(0, steps, THREADS // 16)
    zeros_row = THREADS // 16 * passes.size
    round_steps, table = math.gcd(steps, decoder.round_steps), decoder.table
    turns, fetch_half = range(round_steps), None if round_steps % 2 else decoder.fetch_half

    def kernel(block: Array, x_gmem: jax.Ref, store_gmem: jax.Ref, table_gmem: jax.Ref, *refs: jax.Ref) -> None:
        *tables, out_gmem, table_smem, bytes_smem, scales_smem = refs
        me, tile = simt.thread(), tiling.locate(lax.div(block, row_tiles), *tables)
        source, target = tile.rows(simt.full((), 0))
        column = simt.minimum((me.id >> 4) + passes, steps - 1) * STEP_COLUMNS
        column += product.decoder.column(me.quad & 3, 2 * me.member)
        pairs = merge_last(
            simt.load(x_gmem, source, column[:, None], product.decoder.column(0, np.arange(2)), width=PIECE)
        )

        @pl.when(tile.size > 0)
        def _() -> None:
            first_row = (8 * me.warp + me.quad) * rows_per_thread + lax.rem(block, row_tiles) * block_rows
            starts, mine = product.row_starts(first_row, 1), (me.quad >> 1).equals(me.member)

            def share(index: Array | int, i: int) -> tuple[Registers, Registers]:
                """The step, and the quarter of it, that this thread takes in turn `i` of a round."""
                if fetch_half:
                    return (me.member >> 1) + (index * round_steps + (i & ~1)), 2 * (me.member & 1) + (i & 1)
                return simt.full((), index * round_steps + i), me.member

            def fetch(index: Array | int) -> list[Raw]:
                read, shares = product.reader(store_gmem, tile.slot, starts), [share(index, i) for i in turns]
                if fetch_half:
                    return [raw for step, _ in shares[::2] for raw in fetch_half(read, step, me.member & 1)]
                return [product.decoder.fetch(read, *own) for own in shares]

            def multiply(index: Array | int, total: Registers, raws: list[Raw]) -> Registers:
                for i, raw in enumerate(raws):
                    step, quarter = share(index, i)
                    bank = 2 * (me.quad & 2) + 2 * (i & 1) + (me.quad & 1) if fetch_half else me.quad
                    # The zeros come from other banks than a neighbour's bytes.
                    row, place = simt.where(mine, step, zeros_row), 4 * simt.where(mine, bank, bank ^ 2)
                    inputs = simt.load(bytes_smem, row, place, 32 * np.arange(4), width=4)
                    scale = simt.load(scales_smem, step, quarter)[0]
                    for factor, groups in decoder.decode(*raw, me._replace(member=quarter), table_smem):
                        sums = zeros = simt.full((1, 2, 1, 2), 0)
                        for group, (multiple, weights) in enumerate(groups):
                            own = inputs.reshape(len(groups), 1, -1)[group]
                            sums += multiple[..., None, None] * simt.mma(zeros, weights, own)
                        total += (factor * scale)[..., None, None] * sums.astype(jnp.float32)
                return total

            def run_round(index: Array, carry: tuple[Registers, list[Raw]]) -> tuple[Registers, list[Raw]]:
                ahead = fetch(index + 1)
                return multiply(index, *carry), ahead

            carry, rounds = (simt.full((1, 2, 1, 2), 0.0), fetch(0)), steps // round_steps
            if decoder.codebook:
                copy_table(table_gmem, table_smem, me)
            _stage(pairs, decoder.order, bytes_smem, scales_smem, me)
            simt.await_copies()
            if rounds > 1:
                carry = lax.fori_loop(0, rounds - 1, run_round, carry)
            total = multiply(rounds - 1, *carry)
            total = simt.warp_reduce(jnp.add, 256.0 * total[..., :1] + total[..., 1:], (1, 2))
            simt.store(out_gmem, target, first_row, product.finish(total), mask=me.member.equals(0))

    return simt.Job(
        f"in_bytes_{product.matrix.format.name}_{product.matrix.rows}x{product.matrix.columns}",
        tiling.tiles * row_tiles,
        kernel,
        (x, store, table, *tiling.tables),
        out=(jax.ShapeDtypeStruct((tiling.outputs, row_tiles * block_rows), dtype),),
        scratch=(
            simt.shared(1, table.size, jnp.int32),
            simt.shared(zeros_row + 1, THREADS, jnp.int32),
            simt.shared(zeros_row, 4, jnp.float32),
        ),
        weights=() if tiling.tables else (store,),
    )
