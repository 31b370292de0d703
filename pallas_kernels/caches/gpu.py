"""One launch, in which each token has a block for its latent, one for its key, and one for each compressor.

Rings and rows are written in place. No block reads what the launch writes: a row's members from this step come from
the projections, and the slack keeps their ring rows apart from those of the earlier members.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import require_widths, simt
from pallas_kernels.attention.softmax import NOTHING
from pallas_kernels.caches.operands import SLACK, Compression, Normed, Updated
from pallas_kernels.rotary import Frequencies
from pallas_kernels.rotary.gpu import load_turns, turn, turn_table
from pallas_kernels.rows import Slots, slot_of
from pallas_kernels.rows.gpu import store_runs
from pallas_kernels.simt import THREADS, WARPS, Operand, Registers

RUN = 4  # adjacent values in one thread
MEMBERS_AT_ONCE = SLACK  # so that all the members from this step are in the first round
_TOTALS = (simt.shared(1, WARPS, jnp.float32),)

Softmax = tuple[Registers, Registers, Registers]  # the best score, the sum of shares, the sum of values
_Places = tuple[Array, Slots]  # each token's position, and each sequence's slot


class _Vector:
    """How a block's threads share a vector, as `[runs, RUN]` each. Those past its end repeat the last run."""

    def __init__(self, width: int) -> None:
        require_widths("caches", width)
        wanted = RUN * simt.thread().id + np.arange(0, width, RUN * THREADS)
        self.width, self.columns, self.real = width, simt.minimum(wanted, width - RUN), wanted < width

    def load(self, ref: Any, row: Operand, offset: Any = 0) -> Registers:
        return simt.load(ref, row, self.columns, offset, width=RUN)

    def store(self, ref: Any, row: Operand, x: Registers, offset: Any = 0) -> None:
        simt.store(ref, row, self.columns, x, offset, mask=self.real)

    def turns(self, table_gmem: jax.Ref, token: Array) -> Registers:
        return load_turns(table_gmem, token, self.columns, run=RUN, width=self.width)

    def rms(self, x: Registers, epsilon: float, totals_smem: jax.Ref) -> Registers:
        squares = simt.block_sum(simt.where(self.real, (x * x).sum(1), 0.0).sum(0), totals_smem)
        return x * simt.apply(lax.rsqrt, squares * (1 / self.width) + epsilon)


def _norm_latent(latent: Normed, dtype: DTypeLike, epsilon: float) -> simt.Job:
    def body(token: Array, latent: Normed, out_gmem: jax.Ref, totals_smem: jax.Ref) -> None:
        vector = _Vector(latent.x.shape[-1])
        x, gain = latent.x.load(token, vector.columns, width=RUN), vector.load(latent.gain, 0)
        vector.store(out_gmem, token, gain * vector.rms(x, epsilon, totals_smem))

    out = jax.ShapeDtypeStruct((latent.x.tokens, latent.x.shape[-1]), dtype)
    return simt.Job("latent", latent.x.tokens, body, (latent._replace(gain=latent.gain[None]),), (out,), _TOTALS)


def _store_key(key: Normed, window: jax.Ref, size: int, where: _Places, table: Array, epsilon: float) -> simt.Job:
    def body(token: Array, key: Normed, window_gmem: jax.Ref, *refs: jax.Ref) -> None:
        positions_gmem, slots_gmem, table_gmem, totals_smem = refs
        vector, position = _Vector(key.x.shape[-1]), positions_gmem[token]
        slot = slot_of(slots_gmem, lax.div(token, key.x.shape[1]))
        x, gain = key.x.load(token, vector.columns, width=RUN), vector.load(key.gain, 0)
        turns = vector.turns(table_gmem, token)
        x = turn(gain * vector.rms(x, epsilon, totals_smem), turns)
        pl.when(position >= 0)(lambda: vector.store(window_gmem, slot * size + lax.rem(position, size), x))

    operands = key._replace(gain=key.gain[None]), window, *where, table
    return simt.Job("key", key.x.tokens, body, operands, scratch=_TOTALS)


def _compress(c: Compression, count: int, where: _Places, table: Array, epsilon: float) -> simt.Job:
    """The tail and rows are refs, with their `count` slots one after another."""
    (batch, tokens, _), ratio, reach, width = c.values.shape, c.ratio, c.reach, c.width
    size, capacity, scores_start = c.tail.shape[0] // count, c.rows.shape[0] // count, c.place_bias.shape[1]

    def body(token: Array, c: Compression, positions_gmem: jax.Ref, slots_gmem: jax.Ref, *refs: jax.Ref) -> None:
        table_gmem, totals_smem = refs
        vector, slot, position = _Vector(width), slot_of(slots_gmem, lax.div(token, tokens)), positions_gmem[token]
        newest, place, step = lax.rem(position, size), lax.rem(position, ratio), lax.rem(token, tokens)

        def projected(token: Operand, place: Operand, halves: np.ndarray) -> tuple[Registers, Registers]:
            values, scores = (x.load(token, vector.columns, halves, width=RUN) for x in (c.values, c.scores))
            return values, scores + vector.load(c.place_bias, place, halves)

        def remembered(back: Registers, halves: Any) -> tuple[Registers, Registers]:
            """The members that lie this far back. They must be from earlier steps."""
            row = simt.where(back > newest, size, 0) + newest - back + slot * size
            return vector.load(c.tail, row, halves), vector.load(c.tail, row, halves + scores_start)

        def pool(softmax: Softmax, values: Registers, scores: Registers, back: Registers) -> Softmax:
            best, shares_sum, total = softmax
            scores = simt.where(((back < reach) & (back <= position))[..., None], scores, NOTHING)
            new_best = simt.maximum(best, scores.reduce(lax.max, 0))
            shares, decay = simt.apply(jnp.exp, scores - new_best), simt.apply(jnp.exp, best - new_best)
            return new_best, shares_sum * decay + shares.sum(0), total * decay + (shares * values).sum(0)

        def finish_row() -> None:
            gain, turns = vector.load(c.gain, 0), vector.turns(table_gmem, token)
            steps = np.arange(MEMBERS_AT_ONCE)[:, None]
            back, halves = simt.full(steps.shape, steps), np.where(steps < ratio, scores_start - width, 0)
            old = remembered(simt.maximum(simt.minimum(back, reach - 1), step + 1), halves)
            own = simt.minimum(back[:tokens], step)
            new = projected(token - own, simt.full((), ratio - 1) - steps[:tokens] % ratio, halves[:tokens])
            values, scores = (
                simt.stack([simt.where(back[i, 0] <= step, n[i], o[i]) if i < tokens else o[i] for i in steps[:, 0]])
                for n, o in zip(new, old, strict=True)
            )
            zeros = simt.full(gain.shape, 0.0)
            softmax = pool((zeros + NOTHING, zeros, zeros), values, scores, back)

            def pool_earlier(index: Array, softmax: Softmax) -> Softmax:
                further = back + index * MEMBERS_AT_ONCE
                return pool(softmax, *remembered(simt.minimum(further, reach - 1), 0), further)

            if reach > MEMBERS_AT_ONCE:
                softmax = lax.fori_loop(1, pl.cdiv(reach, MEMBERS_AT_ONCE), pool_earlier, softmax)
            _, shares_sum, total = softmax
            row = gain * vector.rms(total * simt.reciprocal(shares_sum), epsilon, totals_smem)
            index = slot * capacity + lax.div(position, ratio)
            store_runs(c.rows, index, vector.columns, turn(row, turns), mask=vector.real)

        halves = np.arange(0, scores_start, width)[:, None]
        values, scores = projected(token, jnp.maximum(place, 0), halves)
        pl.when((position >= 0) & (place == ratio - 1) & (position < capacity * ratio))(finish_row)

        @pl.when(position >= 0)
        def _() -> None:
            vector.store(c.tail, slot * size + newest, values, halves)
            vector.store(c.tail, slot * size + newest, scores, halves + scores_start)

    if reach > max(ratio, MEMBERS_AT_ONCE):
        raise ValueError(f"caches: overlapping groups of {ratio} tokens are too long")
    operands = c._replace(gain=c.gain[None]), *where, table
    return simt.Job(f"compress_{width}", batch * tokens, body, operands, scratch=_TOTALS)


def update_caches(
    latent: Normed,
    key: Normed,
    window: Array,
    compressions: Sequence[Compression],
    positions: Array,
    slots: Slots,
    rope_positions: Array | None,
    frequencies: Frequencies,
    epsilon: float,
) -> Updated:
    def opened(arrays: Any) -> Any:
        return jax.tree.map(lambda x: jax.new_ref(x.reshape(-1, x.shape[-1])), arrays)

    def closed(refs: Any) -> Any:
        return jax.tree.map(lambda ref: jax.freeze(ref).reshape(len(window), -1, ref.shape[-1]), refs)

    window_ref, refs = opened(window), [c._replace(tail=opened(c.tail), rows=opened(c.rows)) for c in compressions]
    where, at = (positions.ravel(), slots), positions if rope_positions is None else rope_positions
    (normed,), *_ = simt.run(
        _norm_latent(latent, window.dtype, epsilon),
        _store_key(key, window_ref, window.shape[1], where, turn_table(at, frequencies), epsilon),
        *(_compress(c, len(window), where, turn_table(at + 1 - c.ratio, frequencies), epsilon) for c in refs),
    )
    window, compressed = closed(window_ref), [(closed(c.tail), closed(c.rows)) for c in refs]
    return Updated(normed.reshape(latent.x.shape), window, window, slots, compressed)
