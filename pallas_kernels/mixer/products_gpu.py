"""The mixer's two products in decode."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.matmul import small
from pallas_kernels.matmul.decoder import NO_TABLE
from pallas_kernels.matmul.decoders import DECODERS
from pallas_kernels.matmul.product import copy_table, summed_tokens, team_sum
from pallas_kernels.matmul.small import ROWS, load
from pallas_kernels.mixer.reference import Written
from pallas_kernels.quant import QuantMatrix
from pallas_kernels.simt import THREADS, WARPS, Operand, Registers

PASS_COLUMNS = 2 * THREADS  # that a block of `down` stages at once; every format's step divides this
MAX_PASSES = 5  # fewer give more blocks, and more parts for `up` to add


def fits(count: int, embed: int, up: QuantMatrix) -> bool:
    return 8 % count == 0 and embed % PASS_COLUMNS == 0 and up.columns % 2 == 0 and not DECODERS[up.format.name].table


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


def down(streams: Array, written: Written | None, norm: Array, matrices: Sequence[QuantMatrix]) -> simt.Job:
    """A block takes 16 rows, and a span of columns within one stream: so the stream's RMS can be divided out later.

    The matrices lie one below the other, and may differ in format. The output has a row for each span and token.
    """
    tokens, count, embed = streams.shape
    columns = max(n for n in PASS_COLUMNS * np.arange(1, MAX_PASSES + 1) if embed % n == 0).item()
    spans, offsets = count * embed // columns, np.arange(0, columns, PASS_COLUMNS)
    first_rows = np.cumsum([0, *(matrix.rows for matrix in matrices)]).tolist()
    first_tiles = np.cumsum([0, *(pl.cdiv(matrix.rows, ROWS) for matrix in matrices)]).tolist()
    decoders = [DECODERS[matrix.format.name] for matrix in matrices]
    tables = [decoder.table() if decoder.table else None for decoder in decoders]

    def body(block: Array, streams_gmem: jax.Ref, written: Written | None, matrices: Any, *refs: Any) -> None:
        tables_gmem, norm_gmem, parts_gmem, x_smem, sums_smem, table_smem = refs
        tile, span = lax.div(block, spans), lax.rem(block, spans)

        def run(index: int) -> None:
            me, matrix, steps = simt.thread(), matrices[index], columns // decoders[index].step_columns
            row = 2 * me.quad + (tile - first_tiles[index]) * ROWS
            own = [simt.minimum(me.warp + first, steps - 1) + span * steps for first in range(0, steps, WARPS)]
            if decoders[index].table:
                copy_table(tables_gmem[index], table_smem, me)
            fetched = small.fetch(matrix, row, own)
            column, stream = 2 * me.id + span * columns, lax.div(span, spans // count)
            gain = load(norm_gmem, 0, column, offsets, width=2)
            for group in small.token_groups(tokens):
                values = load_streams(streams_gmem, written, group, stream, (column, offsets, 2))
                simt.store(x_smem, group, 2 * me.id, values * gain, offsets)
            simt.await_copies()
            total = team_sum(small.multiply(matrix, fetched, x_smem, me.warp, WARPS, table_smem), WARPS, sums_smem)
            token = summed_tokens(tokens)
            mask = (token < tokens) & me.warp.equals(0) & (row < matrix.rows)
            simt.store(parts_gmem, token + span * tokens, row, total, first_rows[index], mask=mask)

        for index, (first, end) in enumerate(itertools.pairwise(first_tiles)):
            pl.when((tile >= first) & (tile < end))(functools.partial(run, index))

    operands = streams.reshape(tokens, -1), written, list(matrices), tables, norm[None]
    out = jax.ShapeDtypeStruct((spans * tokens, first_rows[-1] + first_rows[-1] % 2), jnp.float32)
    table_words = max(NO_TABLE.size if table is None else table.size for table in tables)
    scratch = simt.shared(WARPS, 32 * 4, jnp.float32), simt.shared(1, table_words, jnp.int32)
    blocks = first_tiles[-1] * spans
    weights = tuple(matrix.words for matrix in matrices)
    return simt.Job(
        "mixer_down", blocks, body, operands, (out,), (small.input_scratch(tokens, columns), *scratch), weights
    )


def up(streams: Array, factors: Array, norm: Array, parts: Array, matrix: QuantMatrix, dtype: DTypeLike) -> simt.Job:
    """A warp's 16 rows are the same few columns of every stream, so their mean needs no barrier.

    `factors` are the streams' inverse RMS, and `parts` is from `down`. The outputs are the input and the shares.
    """
    (tokens, count, embed), rank, step = streams.shape, matrix.columns, DECODERS[matrix.format.name].step_columns
    spans, bits = np.arange(len(parts) // tokens).reshape(count, -1, 1, 1), count.bit_length() - 1
    passes = np.arange(0, max(pl.cdiv(rank, step) * step, rank + count), THREADS)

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
            simt.store(low_smem, group, me.id, simt.where((places < rank)[:, None], low * gate, 0.0), passes)
            mask = (places >= rank) & (places < rank + count) & simt.full((), block).equals(0)
            simt.store(shares_gmem, group, simt.maximum(places - rank, 0), 2.0 * gate, mask=mask)
        simt.barrier()
        gates = simt.sigmoid(small.multiply(matrix, fetched, low_smem))
        x = simt.warp_reduce(jnp.add, gates * (values * factor * gain), (4, 8, 16)[:bits]) * (1 / count)
        simt.store(x_gmem, token, column, x, mask=(wanted < tokens) & stream.equals(0))

    operands = streams.reshape(tokens, -1), matrix, factors, norm[None], parts
    out = jax.ShapeDtypeStruct((tokens, embed), dtype), jax.ShapeDtypeStruct((tokens, count), jnp.float32)
    scratch = small.input_scratch(tokens, len(passes) * THREADS)
    return simt.Job("mixer_up", count * embed // (WARPS * ROWS), body, operands, out, (scratch,), (matrix.words,))
