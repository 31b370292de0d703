"""Prefill's sequential pass. A block takes some of one head's value columns through every span, with the next span's
operands in flight.

A warp keeps `Sᵀ` for its columns as float32 sums of the tensor cores. Everything else is transposed too, so that each
product, rounded to bfloat16, is the next one's left operand where it lies, and warps never exchange anything.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.delta import reference
from pallas_kernels.delta.operands import Inputs, Parameters, Recurrence
from pallas_kernels.delta.spans_gpu import PIECES, SPAN, TILE, Spans, prepare
from pallas_kernels.delta.vectors_gpu import WIDTH
from pallas_kernels.simt import THREADS, WARPS, Registers

FRAGMENTS = 1  # of 16 value columns, in each warp


def _pairs(x: Registers) -> Registers:
    return simt.pack_pair(x[..., 0], x[..., 1])


def _carry_through(prepared: Spans, memory: Array, lengths: Array, key_heads: int) -> tuple[Array, ...]:
    (batch, heads, *_), run = memory.shape, 2 * FRAGMENTS
    spans, columns = len(prepared.values) // (batch * SPAN), 8 * run * WARPS
    slices, copiers = WIDTH // columns, columns // 8  # the threads that copy one token's values
    eight, key_tiles, system_tiles = np.arange(8), np.arange(2 * PIECES) * TILE, np.arange(2) * TILE

    def body(block: Array, prepared: Spans, memory_gmem: jax.Ref, lengths_gmem: jax.Ref, *refs: jax.Ref) -> None:
        out_gmem, after_gmem, tiles_smem, values_smem, decays_smem = refs
        me, matrix = simt.thread(), lax.div(block, slices)
        sequence, head = lax.div(matrix, heads), lax.rem(matrix, heads)
        count = lax.div(lengths_gmem[sequence] + SPAN - 1, SPAN)
        # A thread has `run` adjacent values, and eight adjacent tokens or keys out of each 32.
        first, column, own = lax.rem(block, slices) * columns, (8 * me.warp + me.quad) * run, 8 * me.member
        tile_place = (8 * (me.quad >> 1) + (me.quad & 1)) * SPAN + own
        memory_place = own * WIDTH + column + first
        key_offsets = np.add.outer(np.arange(0, WIDTH, 32), eight).ravel() * WIDTH

        def as_sums(x: Registers) -> Registers:
            return x.transpose(1, 0).reshape(FRAGMENTS, 2, -1, 2)

        def as_rows(x: Registers) -> Registers:
            return x.reshape(run, -1).transpose(1, 0)

        def value_place(token: Registers, column: Registers) -> Registers:
            """The members of a quad read different banks."""
            return token * columns + (column ^ ((token >> 3) * 16))

        def stage(index: Array | int) -> None:
            span, buffer, place = sequence * spans + index, index & 1, 8 * me.id
            keys = span * key_heads + lax.rem(head, key_heads)
            system = keys * WARPS + lax.div(head, key_heads)
            simt.copy_async(prepared.keys, (keys, place, key_tiles), tiles_smem, (buffer, place, key_tiles))
            target = buffer, place, 2 * PIECES * TILE + system_tiles
            simt.copy_async(prepared.systems, (system, place, system_tiles), tiles_smem, target)
            simt.copy_async(prepared.decays, (system, 4 * (me.id & 15), 0), decays_smem, (buffer, 4 * me.id, 0))
            token = (me.id >> (copiers.bit_length() - 1)) + np.arange(0, SPAN, THREADS // copiers)
            part = place & (columns - 1)
            source = token + span * SPAN, part + head * WIDTH + first, 0
            simt.copy_async(prepared.values, source, values_smem, (buffer, value_place(token, part), 0))

        def run_span(index: Array, memory: Registers) -> Registers:
            simt.await_copies()  # also: everyone has finished with the buffer that is filled next
            pl.when(index + 1 < count)(lambda: stage(index + 1))
            values = simt.load(values_smem, index & 1, value_place(own, column), eight * columns, width=run)
            decays = simt.load(decays_smem, index & 1, own, np.add.outer([0, SPAN], [0, 4]), width=4).reshape(2, -1, 2)
            whole = simt.load(decays_smem, index & 1, SPAN - 1)

            def tiles(start: int, number: int) -> Registers:
                offsets = np.add.outer(eight[::2] * SPAN, np.arange(start, start + number) * TILE)
                return simt.load(tiles_smem, index & 1, tile_place, offsets, width=8).reshape(SPAN // 8, -1)

            zeros, rounded, keys = simt.full((FRAGMENTS, 2, SPAN // 8, 2), 0.0), _pairs(memory), tiles(0, PIECES)
            errors = as_sums(simt.unpack_pairs(values)) - decays[0] * simt.mma(zeros, rounded, keys)
            out = decays[0] * simt.mma(zeros, rounded, tiles(PIECES, PIECES))
            updates = simt.mma(zeros, _pairs(errors), tiles(2 * PIECES, 1))
            out = simt.mma(out, _pairs(updates), tiles(2 * PIECES + 1, 1))
            rows = own + (sequence * spans + index) * SPAN + eight
            simt.store(out_gmem, rows, column + head * WIDTH + first, as_rows(out))
            turned = simt.transpose_tiles(keys).transpose(1, 0)
            return simt.mma(memory * whole, _pairs(updates * decays[1]), turned)

        memory = as_sums(simt.load(memory_gmem, matrix, memory_place, key_offsets, width=run))
        pl.when(count > 0)(lambda: stage(0))
        memory = lax.fori_loop(0, count, run_span, memory)
        simt.store(after_gmem, matrix, memory_place, as_rows(memory), key_offsets)

    matrices = memory.reshape(batch * heads, -1)
    out = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (prepared.values, matrices))
    scratch = (
        simt.shared(2, (2 * PIECES + 2) * TILE, jnp.bfloat16),
        simt.shared(2, SPAN * columns, jnp.bfloat16),
        simt.shared(2, 4 * THREADS, jnp.float32),
    )
    job = simt.Job("delta_carry", batch * heads * slices, body, (prepared, matrices, lengths), out, scratch)
    return simt.run(job)[0]


def gated_delta(
    inputs: Inputs, p: Parameters, state: Recurrence, starts: Array, lengths: Array, epsilon: float, dtype: DTypeLike
) -> tuple[Array, Recurrence]:
    batch, tokens, heads = inputs.beta.shape
    prepared = prepare(inputs, p, reference.recall(state.history, starts), lengths)
    out, memory = _carry_through(prepared, reference.settle(state, starts, lengths), lengths, p.key_heads)
    out = out.reshape(batch, -1, heads, WIDTH)[:, :tokens]
    state = reference.moved_on(state, memory.reshape(state.memory.shape), inputs.mixed, starts, lengths)
    return reference.finish(out, inputs.gate, p.gain, lengths, epsilon, dtype), state
