"""A few tokens, in one launch and in float32. A block keeps one head's memory in registers, a quarter of the keys in
each warp.

The state is written in place. The history's spare rows keep what a step writes apart from what it reads, and a key
head's channels are written only by the first value head that meets it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import simt
from pallas_kernels.delta import vectors_gpu as vectors
from pallas_kernels.delta.operands import FEW_TOKENS, Inputs, Parameters, Recurrence
from pallas_kernels.delta.vectors_gpu import RUN, WIDTH
from pallas_kernels.rows import Slots, slot_of
from pallas_kernels.simt import THREADS, WARPS, Operand, Registers

KEYS = WIDTH // WARPS  # in a warp


def gated_delta(
    inputs: Inputs,
    p: Parameters,
    state: Recurrence,
    starts: Array,
    lengths: Array,
    slots: Slots,
    epsilon: float,
    dtype: DTypeLike,
) -> tuple[Array, Recurrence]:
    (batch, tokens, heads), key_heads = inputs.beta.shape, p.key_heads
    (count, size, _), entry = state.history.shape, state.pending.shape[-1]
    copies, steps = np.arange(0, (FEW_TOKENS - 1) * entry, RUN * THREADS), np.arange(tokens)

    def body(block: Array, inputs: Inputs, p: Any, state: tuple[jax.Ref, ...], *refs: jax.Ref) -> None:
        memory_gmem, pending_gmem, settled_gmem, history_gmem = state
        starts_gmem, lengths_gmem, slots_gmem, out_gmem, *scratch = refs
        vectors_smem, gates_smem, pending_smem, recalled_smem, out_smem = scratch
        me, sequence, head = simt.thread(), lax.div(block, heads), lax.rem(block, heads)
        slot = slot_of(slots_gmem, sequence)
        matrix = block if slots is None else slot * heads + head
        start, length, settled = starts_gmem[sequence], lengths_gmem[sequence], settled_gmem[0, matrix]
        column, first = RUN * (me.id & 31), sequence * tokens
        quarter, key_offsets = me.warp + matrix * WARPS, np.arange(KEYS) * WIDTH
        memory = simt.load(memory_gmem, quarter, column, key_offsets, width=RUN)
        wanted = me.warp + steps[::WARPS]  # the tokens that this warp finishes
        mine, gain = simt.minimum(wanted, tokens - 1), simt.load(p.gain, 0, column, width=RUN)
        gate = inputs.gate.load(mine + first, column + head * WIDTH, width=RUN)
        kept = jnp.minimum(start - settled, FEW_TOKENS - 1)

        # The branch also keeps the assembler from starting the memory's loads only after all this.
        @pl.when(length > 0)
        def _() -> None:
            """Three warps prepare the queries, keys and values. The fourth repeats the third."""

            def ring(offsets: np.ndarray) -> Registers:
                rows = simt.full((), lax.rem(start, size)) + offsets
                return simt.where(rows >= size, rows - size, rows) + slot * size

            @pl.when(kept > 0)
            def _() -> None:
                source = simt.minimum(RUN * me.id + copies, pending_gmem.shape[1] - RUN)
                simt.copy_async(pending_gmem, (matrix, source, 0), pending_smem, (0, RUN * me.id, copies))

            is_value = me.warp >= 2
            vector = simt.where(is_value, head + 2 * key_heads, me.warp * key_heads + lax.rem(head, key_heads))
            channel = vector * WIDTH + column
            new = inputs.mixed.load(simt.full((), first) + steps, channel, width=RUN)
            past = simt.load(history_gmem, ring(np.arange(FEW_TOKENS, size)), channel, width=RUN)
            gates = vectors.load_gates(inputs, p, simt.minimum(me.id, tokens - 1) + first, head)
            x = vectors.convolve(vectors.load_taps(p, channel), past, new)
            x *= simt.where(is_value, 1.0, vectors.inverse_length(x) * simt.where(me.warp < 1, WIDTH**-0.5, 1.0))
            simt.store(vectors_smem, steps, RUN * me.id, x)
            simt.store(gates_smem, me.id, 0, gates)
            writes = me.warp.equals(2) | ((me.warp < 2) & (simt.full((), head) < key_heads))
            simt.store(history_gmem, ring(steps), channel, new, mask=writes & (simt.full((), length) > steps))

        simt.await_copies()

        def by_key(ref: jax.Ref, row: Operand, first: Operand) -> Registers:
            return simt.load(ref, row, me.warp * KEYS + first, np.arange(0, KEYS, RUN), width=RUN).reshape(KEYS, 1)

        def settle(index: Array, memory: Registers) -> Registers:
            update = simt.load(pending_smem, 0, column + index * entry, WIDTH, width=RUN)
            decay = simt.apply(jnp.exp, simt.load(pending_smem, 0, index * entry, 2 * WIDTH))
            return by_key(pending_smem, 0, index * entry) * update + memory * decay

        def over_warps(ref: jax.Ref, token: Operand) -> Registers:
            return simt.load(ref, token, column, np.arange(WARPS) * WIDTH, width=RUN).sum(-2)

        def run_token(token: Array, memory: Registers) -> Registers:
            gates, k = simt.load(gates_smem, token, 0, width=2), by_key(vectors_smem, token, WIDTH)
            memory *= simt.apply(jnp.exp, gates[0])
            simt.store(recalled_smem, token, RUN * me.id, (k * memory).sum(0))
            simt.barrier()
            v = simt.load(vectors_smem, token, column, 2 * WIDTH, width=RUN)
            update = gates[1] * (v - over_warps(recalled_smem, token))
            memory = k * update + memory

            @pl.when(token == 0)
            def _() -> None:
                simt.store(memory_gmem, quarter, column, memory, key_offsets)
                simt.store(settled_gmem, 0, matrix, simt.full((1,), start + 1), mask=me.id.equals(0))

            @pl.when(token > 0)
            def _() -> None:
                key = simt.load(vectors_smem, token, column, WIDTH, width=RUN)
                values = simt.where(me.warp < 1, key, simt.where(me.warp < 2, update, gates[0]))
                simt.store(pending_gmem, matrix, RUN * me.id + (token - 1) * entry, values, mask=RUN * me.id < entry)

            simt.store(out_smem, token, RUN * me.id, (by_key(vectors_smem, token, 0) * memory).sum(0))
            return memory

        lax.fori_loop(0, length, run_token, lax.fori_loop(0, kept, settle, memory))
        simt.barrier()
        out = over_warps(out_smem, mine[:, None])
        out *= simt.apply(lax.rsqrt, vectors.squares(out) * (1 / WIDTH) + epsilon) * gain * simt.sigmoid(gate)
        out = simt.where((mine < length)[:, None], out, 0.0)
        simt.store(out_gmem, mine + first, column + head * WIDTH, out, mask=wanted < tokens)

    heights = count * heads * WARPS, count * heads, 1, count * size
    refs = tuple(jax.new_ref(x.reshape(height, -1)) for x, height in zip(state, heights, strict=True))
    by_token = simt.shared(tokens, RUN * THREADS, jnp.float32)
    gates, pending = simt.shared(THREADS, 2, jnp.float32), simt.shared(1, len(copies) * RUN * THREADS, jnp.float32)
    operands = inputs, vectors.as_matrices(p), refs, starts, lengths, slots
    out = jax.ShapeDtypeStruct((batch * tokens, heads * WIDTH), dtype)
    scratch = by_token, gates, pending, by_token, by_token
    ((result,),) = simt.run(simt.Job("delta_decode", batch * heads, body, operands, (out,), scratch))
    after = (jax.freeze(ref).reshape(x.shape) for ref, x in zip(refs, state, strict=True))
    return result.reshape(inputs.gate.shape), Recurrence(*after)
