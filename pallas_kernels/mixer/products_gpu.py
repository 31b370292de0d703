"""The mixer's two products in decode.

Each matrix is too small to hide the memory's latency behind its bandwidth. So a thread asks for all its weights at
once, and the block prepares the input in shared memory while they are on their way.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.matmul.decoder import PIECE, Raw
from pallas_kernels.matmul.product import Product
from pallas_kernels.mixer.reference import Written
from pallas_kernels.quant import Part, QuantMatrix
from pallas_kernels.simt import THREADS, WARPS, Operand, Registers

ROWS, STEP_COLUMNS = 16, 64  # of one fragment of weights
MAX_STEPS = 5  # for each warp of `down`; fewer give more blocks, and more parts for `up` to add
TOKENS_AT_ONCE = 4  # more would not fit the registers beside the weights
SKEW = 32  # of a token's row in shared memory, so that neighbouring quads read different banks


def fits(count: int, embed: int) -> bool:
    return 8 % count == 0 and embed % (WARPS * STEP_COLUMNS) == 0


def load_streams(
    streams_gmem: jax.Ref, written: Written | None, token: Operand, stream: Array, place: tuple[Registers, Any, int]
) -> Registers:
    """`[..., width]` values of one stream at `(column, offset, width)`, with `written` added.

    The ref has a row for each token, and `column` counts from the row's start.
    """
    column, offset, width = place
    values = simt.load(streams_gmem, token, column, offset, width=width)
    if not written:
        return values
    output = written.output.load(token, column - stream * written.output.shape[-1], offset, width=width)
    return values + simt.load(written.shares, token, stream) * output  # type: ignore[arg-type]


def _groups(tokens: int) -> list[np.ndarray]:
    """Each is a column of token numbers."""
    return np.split(np.arange(tokens)[:, None], range(TOKENS_AT_ONCE, tokens, TOKENS_AT_ONCE))


def _multiply(product: Product, fetched: Sequence[Raw], x_smem: jax.Ref, first: Operand, stride: int) -> Registers:
    """Step i of the weights meets the columns of `x_smem` from `first + i · stride` on."""
    me, decoder, total = simt.thread(), product.decoder, simt.full((1, 2, 1, 2), 0.0)
    token, column = simt.minimum(me.quad, x_smem.shape[0] - 1), decoder.column(me.member, 0) + first
    for i, raw in enumerate(fetched):
        for piece, weights in enumerate(decoder.decode(*raw, me.member, None)):
            inputs = simt.load(x_smem, token, column, i * stride + decoder.column(0, piece), width=PIECE)
            total = simt.mma(total, weights, inputs[None])
    return total


def down(streams: Array, written: Written | None, norm: Array, matrix: QuantMatrix) -> simt.Job:
    """A block takes 16 rows, and a span of columns within one stream: so the stream's RMS can be divided out later.

    The output has a row for each span and token.
    """
    (tokens, count, embed), product = streams.shape, Product(Part(matrix.format, matrix.rows, matrix.columns))
    stride = WARPS * STEP_COLUMNS
    steps = max(n for n in range(1, MAX_STEPS + 1) if embed % (n * stride) == 0)
    spans, tiles, offsets = count * embed // (steps * stride), pl.cdiv(matrix.rows, ROWS), np.arange(steps) * stride

    def body(block: Array, streams_gmem: jax.Ref, written: Written | None, *refs: jax.Ref) -> None:
        norm_gmem, store_gmem, parts_gmem, x_smem, sums_smem = refs
        me, span = simt.thread(), lax.rem(block, spans)
        first_row = 2 * me.quad + lax.div(block, spans) * ROWS
        starts, first_step = product.row_starts(first_row, 1), me.warp + span * (steps * WARPS)
        fetched = [
            product.fetch(store_gmem, jnp.int32(0), starts, first_step + i * WARPS, me.member) for i in range(steps)
        ]
        column = 2 * me.id + span * (steps * stride)
        gain = simt.load(norm_gmem, 0, column, offsets, width=2)
        for group in _groups(tokens):
            values = load_streams(streams_gmem, written, group, lax.div(span, spans // count), (column, offsets, 2))
            simt.store(x_smem, group, 2 * me.id, values * gain, offsets)
        simt.barrier()
        total, lane = _multiply(product, fetched, x_smem, me.warp * STEP_COLUMNS, stride), 4 * (me.id & 31)
        simt.store(sums_smem, me.warp, lane, total.reshape(4))
        simt.barrier()
        total = simt.load(sums_smem, np.arange(WARPS), lane, width=4).sum(0).reshape(1, 2, 1, 2)
        token = 2 * me.member + np.arange(2)
        mask = (token < tokens) & me.warp.equals(0)
        simt.store(parts_gmem, token + span * tokens, first_row, product.finish(total), mask=mask)

    operands = streams.reshape(tokens, -1), written, norm[None], matrix.words.reshape(1, -1)
    out = jax.ShapeDtypeStruct((spans * tokens, tiles * ROWS), jnp.float32)
    scratch = simt.shared(tokens, steps * stride + SKEW, jnp.bfloat16), simt.shared(WARPS, 32 * 4, jnp.float32)
    return simt.Job("mixer_down", tiles * spans, body, operands, (out,), scratch)


def up(
    streams: Array, factors: Array, norm: Array, parts: Array, matrix: QuantMatrix, rank: int, dtype: DTypeLike
) -> simt.Job:
    """A warp's 16 rows are the same few columns of every stream, so their mean needs no barrier.

    `factors` are the streams' inverse RMS, and `parts` is from `down`. The outputs are the input and the shares.
    """
    (tokens, count, embed), product = streams.shape, Product(Part(matrix.format, matrix.rows, matrix.columns))
    spans, bits = np.arange(len(parts) // tokens).reshape(count, -1, 1, 1), count.bit_length() - 1
    passes = np.arange(0, max(matrix.columns, rank + count), THREADS)

    def body(block: Array, streams_gmem: jax.Ref, factors_gmem: jax.Ref, norm_gmem: jax.Ref, *refs: jax.Ref) -> None:
        parts_gmem, store_gmem, x_gmem, shares_gmem, low_smem = refs
        me = simt.thread()
        stream, column = me.quad & (count - 1), 2 * (me.id >> (2 + bits)) + block * (WARPS * ROWS // count)
        row, wanted = stream * embed + column, 2 * me.member + np.arange(2)
        starts, steps = product.row_starts(row, 1), range(matrix.columns // STEP_COLUMNS)
        fetched = [product.fetch(store_gmem, jnp.int32(0), starts, simt.full((), step), me.member) for step in steps]
        token = simt.minimum(wanted, tokens - 1)
        values, factor = simt.load(streams_gmem, token, row, width=2), simt.load(factors_gmem, token, stream)
        gain, places = simt.load(norm_gmem, 0, row, width=2), me.id + passes
        for group in _groups(tokens):
            own = simt.load(parts_gmem, spans * tokens + group, simt.minimum(places, parts.shape[1] - 1))
            scales = simt.load(factors_gmem, group, 0, np.arange(count)[:, None, None])
            low = (own.sum(1) * scales).sum(0) * (1 / count)
            gate = simt.sigmoid(low)
            simt.store(low_smem, group, me.id, low * gate, passes)
            mask = (places >= rank) & (places < rank + count) & simt.full((), block).equals(0)
            simt.store(shares_gmem, group, simt.maximum(places - rank, 0), 2.0 * gate, mask=mask)
        simt.barrier()
        gates = simt.sigmoid(product.finish(_multiply(product, fetched, low_smem, 0, STEP_COLUMNS))[0])
        x = simt.warp_reduce(jnp.add, gates * (values * factor * gain), (4, 8, 16)[:bits]) * (1 / count)
        simt.store(x_gmem, token, column, x, mask=(wanted < tokens) & stream.equals(0))

    operands = streams.reshape(tokens, -1), factors, norm[None], parts, matrix.words.reshape(1, -1)
    out = jax.ShapeDtypeStruct((tokens, embed), dtype), jax.ShapeDtypeStruct((tokens, count), jnp.float32)
    scratch = simt.shared(tokens, len(passes) * THREADS + SKEW, jnp.bfloat16)
    return simt.Job("mixer_up", count * embed // (WARPS * ROWS), body, operands, out, (scratch,))
