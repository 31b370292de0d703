"""The mixer's two products in decode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.matmul import small
from pallas_kernels.matmul.product import summed_tokens, team_sum
from pallas_kernels.matmul.small import ROWS, load
from pallas_kernels.mixer.reference import Written
from pallas_kernels.quant import QuantMatrix
from pallas_kernels.simt import THREADS, WARPS, Operand, Registers

STEP_COLUMNS = 64
MAX_STEPS = 5  # for each warp of `down`; fewer give more blocks, and more parts for `up` to add


def fits(count: int, embed: int) -> bool:
    return 8 % count == 0 and embed % (WARPS * STEP_COLUMNS) == 0


def load_streams(
    streams_gmem: jax.Ref, written: Written | None, token: Operand, stream: Array, place: tuple[Registers, Any, int]
) -> Registers:
    """`[..., width]` values of one stream at `(column, offset, width)`, with `written` added.

    The ref has a row for each token, and `column` counts from the row's start.
    """
    column, offset, width = place
    values = load(streams_gmem, token, column, offset, width=width)
    if not written:
        return values
    output = written.output.load(token, column - stream * written.output.shape[-1], offset, width=width, pinned=True)
    return values + load(written.shares, token, stream) * output


def down(streams: Array, written: Written | None, norm: Array, matrix: QuantMatrix) -> simt.Job:
    """A block takes 16 rows, and a span of columns within one stream: so the stream's RMS can be divided out later.

    The output has a row for each span and token.
    """
    (tokens, count, embed), stride = streams.shape, WARPS * STEP_COLUMNS
    steps = max(n for n in range(1, MAX_STEPS + 1) if embed % (n * stride) == 0)
    spans, tiles, offsets = count * embed // (steps * stride), pl.cdiv(matrix.rows, ROWS), np.arange(steps) * stride

    def body(block: Array, streams_gmem: jax.Ref, written: Written | None, matrix: QuantMatrix, *refs: jax.Ref) -> None:
        norm_gmem, parts_gmem, x_smem, sums_smem = refs
        me, span = simt.thread(), lax.rem(block, spans)
        first_row = 2 * me.quad + lax.div(block, spans) * ROWS
        first_step = me.warp + span * (steps * WARPS)
        fetched = small.fetch(matrix, first_row, [first_step + i * WARPS for i in range(steps)])
        column = 2 * me.id + span * (steps * stride)
        gain = load(norm_gmem, 0, column, offsets, width=2)
        for group in small.token_groups(tokens):
            values = load_streams(streams_gmem, written, group, lax.div(span, spans // count), (column, offsets, 2))
            simt.store(x_smem, group, 2 * me.id, values * gain, offsets)
        simt.barrier()
        total = team_sum(small.multiply(matrix, fetched, x_smem, me.warp, WARPS), WARPS, sums_smem)
        token = summed_tokens(tokens)
        mask = (token < tokens) & me.warp.equals(0)
        simt.store(parts_gmem, token + span * tokens, first_row, total, mask=mask)

    operands = streams.reshape(tokens, -1), written, matrix, norm[None]
    out = jax.ShapeDtypeStruct((spans * tokens, tiles * ROWS), jnp.float32)
    scratch = small.input_scratch(tokens, steps * stride), simt.shared(WARPS, 32 * 4, jnp.float32)
    return simt.Job("mixer_down", tiles * spans, body, operands, (out,), scratch)


def up(
    streams: Array, factors: Array, norm: Array, parts: Array, matrix: QuantMatrix, rank: int, dtype: DTypeLike
) -> simt.Job:
    """A warp's 16 rows are the same few columns of every stream, so their mean needs no barrier.

    `factors` are the streams' inverse RMS, and `parts` is from `down`. The outputs are the input and the shares.
    """
    tokens, count, embed = streams.shape
    spans, bits = np.arange(len(parts) // tokens).reshape(count, -1, 1, 1), count.bit_length() - 1
    passes = np.arange(0, max(matrix.columns, rank + count), THREADS)

    def body(block: Array, streams_gmem: jax.Ref, matrix: QuantMatrix, *refs: jax.Ref) -> None:
        factors_gmem, norm_gmem, parts_gmem, x_gmem, shares_gmem, low_smem = refs
        me = simt.thread()
        stream, column = me.quad & (count - 1), 2 * (me.id >> (2 + bits)) + block * (WARPS * ROWS // count)
        row, wanted = stream * embed + column, summed_tokens(tokens)
        token = simt.minimum(wanted, tokens - 1)
        values = load(streams_gmem, token, row, width=2)
        factor = load(factors_gmem, token, stream)
        gain, places = load(norm_gmem, 0, row, width=2), me.id + passes
        fetched = small.fetch(matrix, row)
        for group in small.token_groups(tokens):
            own = load(parts_gmem, spans * tokens + group, simt.minimum(places, parts.shape[1] - 1))
            scales = load(factors_gmem, group, 0, np.arange(count)[:, None, None])
            low = (own.sum(1) * scales).sum(0) * (1 / count)
            gate = simt.sigmoid(low)
            simt.store(low_smem, group, me.id, low * gate, passes)
            mask = (places >= rank) & (places < rank + count) & simt.full((), block).equals(0)
            simt.store(shares_gmem, group, simt.maximum(places - rank, 0), 2.0 * gate, mask=mask)
        simt.barrier()
        gates = simt.sigmoid(small.multiply(matrix, fetched, low_smem))
        x = simt.warp_reduce(jnp.add, gates * (values * factor * gain), (4, 8, 16)[:bits]) * (1 / count)
        simt.store(x_gmem, token, column, x, mask=(wanted < tokens) & stream.equals(0))

    operands = streams.reshape(tokens, -1), matrix, factors, norm[None], parts
    out = jax.ShapeDtypeStruct((tokens, embed), dtype), jax.ShapeDtypeStruct((tokens, count), jnp.float32)
    scratch = small.input_scratch(tokens, len(passes) * THREADS)
    return simt.Job("mixer_up", count * embed // (WARPS * ROWS), body, operands, out, (scratch,))
