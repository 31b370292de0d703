"""The best rows, by a tournament: each block keeps the best of one span, and the next round takes those kept.

A block holds its span in shared memory, finds the threshold by radix selection, and writes the rows that pass, in
order. Each thread has a stretch of adjacent rows. Blocks past the rows in use do nothing.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.simt import THREADS, WARPS, Registers

DIGIT_BITS = 8
BINS = 1 << DIGIT_BITS  # two for each thread
RUN = 8  # rows that a thread takes in a lap
LAP, SPAN = THREADS * RUN, 8192
WORST = -1  # keys are unsigned, and smallest for the best score
TIE = 1 << 16  # ties are counted in the high half of a word, and better rows in the low half


def _keys(scores: Registers) -> Registers:
    bits = simt.where(scores.equals(0.0), 0, scores.view(jnp.int32))
    return simt.where(bits < 0, bits, bits ^ 0x7FFFFFFF)


def _sums_before(x: Registers) -> Registers:
    """Of a power of two of values."""
    if x.shape == (1,):
        return simt.full((1,), 0)
    before = _sums_before(x[::2] + x[1::2])
    return simt.stack([before, before + x[::2]], axis=1).reshape(-1)


def _skewed(place: Registers) -> Registers:
    """Where it lies in shared memory, so that neighbouring threads' stretches start in different banks."""
    return place + (place >> 5 << 2)


def _choose(keys_smem: jax.Ref, laps: Array, chosen_smem: jax.Ref, scratch: Sequence[jax.Ref]) -> None:
    """Lists the places of the best keys, in order."""
    me, (bins_smem, totals_smem, found_smem) = simt.thread(), scratch

    def read(lap: Array) -> tuple[Registers, Registers]:
        first = (me.id * laps + lap) * RUN
        keys = simt.load(keys_smem, 0, _skewed(first), np.arange(0, RUN, 4), width=4)
        return first + np.arange(RUN), keys.reshape(RUN)

    def find_digit(index: Array, known: Registers) -> Registers:
        """`known`: the threshold's digits so far, and how many rows with those digits are still wanted."""
        prefix, wanted = known[0] << DIGIT_BITS, known[1]
        simt.store(bins_smem, 0, 2 * me.id, simt.full((2,), 0))
        simt.barrier()

        @pl.loop(0, laps)
        def _(lap: Array) -> None:
            """A mask would cost a branch for each key. So the others go to the last bin, where too many do no harm."""
            digits = read(lap)[1] >> (32 - DIGIT_BITS * (index + 1))
            simt.increment(bins_smem, 0, simt.unsigned_minimum(digits - prefix, BINS - 1), mask=1)

        simt.barrier()
        bins = simt.load(bins_smem, 0, 2 * me.id, width=2)
        left = wanted - simt.block_scan(bins.sum(0), totals_smem) - bins[0] * np.arange(2)
        found = simt.stack([prefix + 2 * me.id + np.arange(2), left], axis=1)
        simt.store(found_smem, 0, 0, found, mask=(left > 0) & (left <= bins))
        simt.barrier()
        return simt.load(found_smem, 0, 0, width=2)

    known = lax.fori_loop(0, 32 // DIGIT_BITS, find_digit, simt.full((2,), np.array([0, chosen_smem.shape[1]])))
    threshold, ties_wanted = known[0], known[1]

    def kinds_of(keys: Registers) -> Registers:
        better = (keys ^ 0x80000000) < (threshold ^ 0x80000000)
        return simt.where(keys.equals(threshold), TIE, better.astype(jnp.int32))

    def list_run(lap: Array, earlier: Registers) -> Registers:
        places, keys = read(lap)
        before = _sums_before(kinds := kinds_of(keys)) + earlier
        targets = (before & (TIE - 1)) + simt.minimum(before >> 16, ties_wanted)
        taken = kinds.equals(1) | (kinds.equals(TIE) & (before >> 16 < ties_wanted))
        simt.store(chosen_smem, 0, targets, places[:, None], mask=taken)
        return before[-1] + kinds[-1]

    own = lax.fori_loop(0, laps, lambda lap, total: total + kinds_of(read(lap)[1]).sum(0), simt.full((), 0))
    lax.fori_loop(0, laps, list_run, simt.block_scan(own, totals_smem))


def _run_round(entries: Sequence[Array], counts: Array, top: int, number: int) -> Sequence[Array]:
    """From the scores, or an earlier round's keys and rows, to keys and rows; in the last round, rows alone."""
    tokens, capacity = entries[0].shape
    spans = pl.cdiv(capacity, SPAN)

    def body(block: Array, entries_gmem: list[jax.Ref], counts_gmem: jax.Ref, *refs: jax.Ref) -> None:
        out_gmem, (keys_smem, chosen_smem, *scratch) = refs[:-5], refs[-5:]
        me, token, span = simt.thread(), lax.div(block, spans), lax.rem(block, spans)
        count = counts_gmem[token]
        for _ in range(number):
            count = lax.div(count, SPAN) * top + jnp.minimum(lax.rem(count, SPAN), top)
        count = jnp.minimum(count - span * SPAN, SPAN)

        def read(ref: jax.Ref, places: Registers) -> Registers:
            return simt.load(ref, token, simt.minimum(places, count - 1) + span * SPAN)[:, 0]

        def as_keys(values: Registers) -> Registers:
            return values if number else _keys(values)

        def stage(lap: Array, values: Registers) -> Registers:
            """Unused places come last, so they lose every tie."""
            places = me.id + np.arange(0, LAP, THREADS) + lap * LAP
            ahead = read(entries_gmem[0], places + LAP)
            simt.store(keys_smem, 0, _skewed(places), simt.where(places < count, as_keys(values), WORST)[:, None])
            return ahead

        def select() -> Registers:
            laps = lax.div(count + LAP - 1, LAP)
            lax.fori_loop(0, laps, stage, read(entries_gmem[0], me.id + np.arange(0, LAP, THREADS)))
            _choose(keys_smem, laps, chosen_smem, scratch)  # its first barrier publishes the keys
            simt.barrier()
            return simt.load(chosen_smem, 0, simt.minimum(ranks, top - 1))[:, 0]

        ranks = me.id + np.arange(0, top, THREADS)

        @pl.when(count > 0)
        def write() -> None:
            places = lax.cond(count > top, select, lambda: ranks)
            keys = [as_keys(read(entries_gmem[0], places))] if spans > 1 else []
            rows = read(entries_gmem[1], places) if number else places + span * SPAN
            for ref, values in zip(out_gmem, (*keys, rows), strict=True):
                simt.store(ref, token, ranks + span * top, values[:, None], mask=ranks < jnp.minimum(count, top))

    out = (jax.ShapeDtypeStruct((tokens, spans * top), jnp.int32),) * min(spans, 2)
    room = pl.cdiv(min(capacity, SPAN), LAP) * LAP * 9 // 8
    scratch = tuple(simt.shared(1, size, jnp.int32) for size in (room, top, BINS, WARPS, 2))
    job = simt.Job("top_rows", tokens * spans, body, (list(entries), counts), out, scratch)
    return simt.run(job._replace(overlaps=job.blocks == 1))[0]  # several that start early take twice as long


def top_rows(scores: Array, counts: Array, top: int) -> Array:
    if top > SPAN // 2:
        raise ValueError(f"indexer: cannot select more than {SPAN // 2} rows")
    entries, number = _run_round([scores.reshape(counts.size, -1)], counts.ravel(), top, 0), 1
    while len(entries) > 1:
        entries, number = _run_round(entries, counts.ravel(), top, number), number + 1
    return entries[0].reshape(*counts.shape, top)
