"""Prefill's parallel pass: all that does not depend on the memory. A block takes one span of one key head.

With `Γ[i, j]` the decay from token j to token i, and `L` the strict lower triangle of `K Kᵀ`, a span's updates are
`T · (V − decayed K S)`, where `T = Γ ⊙ (I + β L)⁻¹ β`. A warp finds one value head's `T` in float32, by substitution,
with a column in each thread.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.delta import vectors_gpu as vectors
from pallas_kernels.delta.operands import Inputs, Parameters
from pallas_kernels.delta.vectors_gpu import RUN, WIDTH
from pallas_kernels.simt import WARPS, Registers

SPAN = 32  # a token for each thread of a warp
TILE = SPAN * SPAN  # rows of 64 bytes, so that neighbouring quads read different banks
PIECES = WIDTH // SPAN  # tiles in a span's keys
OWN = SPAN // WARPS  # the tokens that a warp convolves


class Spans(NamedTuple):
    """What lies in spans past a sequence's length is undefined."""

    keys: Any  # a row for each span and key head: the tiles of K, then of Q
    systems: Any  # `WARPS` rows for each of those, the first for its value heads: the tiles T and Γ ⊙ Q Kᵀ
    decays: Any  # the same rows: from the span's start to each token, then from each token to its end
    values: Any  # a row for each token


def _solve(products_smem: jax.Ref, beta: Registers, lane: Registers) -> Registers:
    """Column `lane` of `(I + β L)⁻¹ β`. Each row of the solution is taken out of all the rows at once, by the symmetry
    of `K Kᵀ`. The assembler drops the half of that work which is never read.
    """
    rest, solved = simt.where(lane.equals(np.arange(SPAN)), 1.0, 0.0), []
    for row in range(SPAN):
        solved.append(beta[row] * rest[row])
        rest -= simt.load(products_smem, row, 0, np.arange(0, SPAN, RUN), width=RUN).reshape(SPAN) * solved[-1]
    return simt.stack(solved)


def prepare(inputs: Inputs, p: Parameters, past: Array, lengths: Array) -> Spans:
    (batch, tokens, heads), key_heads, reach = inputs.beta.shape, p.key_heads, past.shape[1]
    spans, group, own, pieces = pl.cdiv(tokens, SPAN), heads // key_heads, np.arange(OWN), np.arange(PIECES) * TILE
    blocks = batch * spans * key_heads

    def run_span(
        block: Array, length: Array, inputs: Inputs, p: Parameters, past_gmem: jax.Ref, *refs: jax.Ref
    ) -> None:
        keys_gmem, systems_gmem, decays_gmem, values_gmem, keys_smem, gates_smem, products_smem = refs
        me, span, key_head = simt.thread(), lax.div(block, key_heads), lax.rem(block, key_heads)
        lane, sequence, first = me.id & 31, lax.div(span, spans), lax.rem(span, spans) * SPAN
        before, mine = (me.warp * OWN + first + offsets for offsets in (np.arange(-reach, 0), own))

        def row_of(token: Registers) -> Registers:
            return simt.minimum(simt.maximum(token, 0), tokens - 1) + sequence * tokens

        def convolved(vector: Array) -> Registers:
            channel = RUN * lane + vector * WIDTH
            earlier, new = (inputs.mixed.load(row_of(token), channel, width=RUN) for token in (before, mine))
            past = simt.load(past_gmem, simt.minimum(before, -1) + (sequence + 1) * reach, channel, width=RUN)
            x = vectors.convolve(vectors.load_taps(p, channel), simt.where((before < 0)[:, None], past, earlier), new)
            return simt.where((mine < length)[:, None], x, 0.0)

        head = simt.minimum(me.warp, group - 1) * key_heads + key_head
        gates = simt.where(lane + first < length, vectors.load_gates(inputs, p, row_of(lane + first), head), 0.0)
        simt.store(gates_smem, np.arange(2), me.id, gates[:, None])
        k, q = convolved(key_head + key_heads), convolved(key_head)
        both = simt.stack([k * vectors.inverse_length(k), q * (vectors.inverse_length(q) * WIDTH**-0.5)])
        place = (lane >> 3) * TILE + me.warp * (OWN * SPAN) + (lane & 7) * RUN
        offsets = np.add.outer([0, PIECES * TILE], own * SPAN)
        simt.store(keys_gmem, block, place, both, offsets)
        # Where decay is fast, an output is one q·k times a vector, and the norm would magnify that product's rounding.
        remainder = both - simt.unpack_pairs(simt.pack_pair(both[..., ::2], both[..., 1::2]))
        simt.store(keys_smem, np.arange(2)[:, None, None], place, simt.stack([both, remainder]), offsets)

        def store_values(index: Array, _: None) -> None:
            head = index * key_heads + key_head
            rows = me.warp * OWN + span * SPAN + own
            simt.store(values_gmem, rows, RUN * lane + head * WIDTH, convolved(head + 2 * key_heads))

        lax.fori_loop(0, group, store_values, None)
        simt.barrier()

        def fragments(part: int, first: Registers, rows: np.ndarray) -> Registers:
            place, offsets = first + me.quad * SPAN + me.member * 8, np.add.outer(rows * SPAN, pieces)
            return simt.load(keys_smem, part, place, offsets, width=8).reshape(len(rows), -1)

        # Each warp has 16 rows of [K; Q] Kᵀ.
        halves, groups, top = np.array([0, 8]), np.arange(0, SPAN, 8), (me.warp >> 1) * (PIECES * TILE)
        left = [fragments(part, top + (me.warp & 1) * (16 * SPAN), halves)[None] for part in (0, 1)]
        products = simt.full((1, 2, len(groups), 2), 0.0)
        for part in (0, 1):
            right = fragments(part, simt.full((), 0), groups)
            for operand in left[: 2 - part]:
                products = simt.mma(products, operand, right)
        simt.store(products_smem, me.warp * 16 + me.quad + halves[:, None], 2 * me.member, products[0], groups)
        simt.barrier()

        def gate(row: int) -> Registers:
            return simt.load(gates_smem, row, me.warp * SPAN, np.arange(0, SPAN, RUN), width=RUN).reshape(SPAN)

        rows, target = np.arange(SPAN), me.warp + block * WARPS
        solution, g = _solve(products_smem, gate(1), lane), gate(0)
        after = simt.where(lane < rows, g, 0.0)
        sums = list(itertools.accumulate(after[row] for row in rows))
        between = simt.where(lane <= rows, simt.apply(jnp.exp, simt.stack(sums)), 0.0)
        matches = simt.load(products_smem, SPAN + rows, lane)[:, 0]
        systems = (simt.stack([solution, matches]) * between)[..., None]
        simt.store(systems_gmem, target, lane, systems, np.add.outer([0, TILE], rows * SPAN))
        decays = simt.stack([simt.apply(jnp.exp, simt.where(lane >= rows, g, 0.0).sum(0)), between[-1]])
        simt.store(decays_gmem, target, lane, decays[:, None], np.array([0, SPAN]))

    def body(block: Array, lengths_gmem: jax.Ref, *refs: Any) -> None:
        span = lax.div(block, key_heads)
        length = lengths_gmem[lax.div(span, spans)]
        pl.when(lax.rem(span, spans) * SPAN < length)(lambda: run_span(block, length, *refs))

    out = (
        jax.ShapeDtypeStruct((blocks, 2 * PIECES * TILE), jnp.bfloat16),
        jax.ShapeDtypeStruct((blocks * WARPS, 2 * TILE), jnp.bfloat16),
        jax.ShapeDtypeStruct((blocks * WARPS, 2 * SPAN), jnp.float32),
        jax.ShapeDtypeStruct((batch * spans * SPAN, heads * WIDTH), jnp.bfloat16),
    )
    scratch = (
        simt.shared(2, 2 * PIECES * TILE, jnp.bfloat16),
        simt.shared(2, WARPS * SPAN, jnp.float32),
        simt.shared(2 * SPAN, SPAN + 8, jnp.float32),  # padded, so that quads write to different banks
    )
    operands = lengths, inputs, vectors.as_matrices(p), past.reshape(batch * reach, -1)
    return Spans(*simt.run(simt.Job("delta_spans", blocks, body, operands, out, scratch))[0])
