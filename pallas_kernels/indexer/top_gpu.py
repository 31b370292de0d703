"""The best rows, by a tournament: each block keeps the best of one span, and the next round takes those kept.

A block holds its span in registers, finds the threshold by radix selection, and writes the rows that pass, in order.
Blocks past the rows in use do nothing.
"""

import functools
import math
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
RUNS = (8, 16, 32, 64)  # adjacent rows in one thread: the first that covers a span's rows in use
SPAN = THREADS * RUNS[-1]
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


def _choose(keys: Registers, top: int, scratch: Sequence[jax.Ref]) -> tuple[Registers, Registers]:
    """Whether each key is among the block's best, and its place among those."""
    me, (bins_smem, totals_smem, found_smem) = simt.thread(), scratch

    def find_digit(index: Array, known: Registers) -> Registers:
        """`known`: the threshold's digits so far, and how many rows with those digits are still wanted."""
        prefix, wanted, digits = known[0], known[1], keys >> (32 - DIGIT_BITS * (index + 1))
        simt.store(bins_smem, 0, 2 * me.id, simt.full((2,), 0))
        simt.barrier()
        # Keys with other digits go to a spare bin, since a mask costs a branch for each key.
        simt.increment(bins_smem, 0, simt.unsigned_minimum(digits - (prefix << DIGIT_BITS), BINS), mask=1)
        simt.barrier()
        bins = simt.load(bins_smem, 0, 2 * me.id, width=2)
        left = wanted - simt.block_scan(bins.sum(0), totals_smem) - bins[0] * np.arange(2)
        found = simt.stack([(prefix << DIGIT_BITS) + 2 * me.id + np.arange(2), left], axis=1)
        simt.store(found_smem, 0, 0, found, mask=(left > 0) & (left <= bins))
        simt.barrier()
        return simt.load(found_smem, 0, 0, width=2)

    known = lax.fori_loop(0, 32 // DIGIT_BITS, find_digit, simt.full((2,), np.array([0, top])))
    threshold, ties_wanted = known[0], known[1]
    better, tie = (keys ^ 0x80000000) < (threshold ^ 0x80000000), keys.equals(threshold)
    kinds = simt.where(tie, TIE, better.astype(jnp.int32))
    before = _sums_before(kinds) + simt.block_scan(kinds.sum(0), totals_smem)
    ties_before = before >> 16
    return better | (tie & (ties_before < ties_wanted)), (before & (TIE - 1)) + simt.minimum(ties_before, ties_wanted)


def _run_round(entries: Sequence[Array], counts: Array, top: int, number: int) -> Sequence[Array]:
    """From the scores, or an earlier round's keys and rows, to keys and rows; in the last round, rows alone."""
    tokens, capacity = entries[0].shape
    spans, width = pl.cdiv(capacity, SPAN), math.gcd(capacity, 4)

    def body(block: Array, entries_gmem: list[jax.Ref], counts_gmem: jax.Ref, *refs: jax.Ref) -> None:
        out_gmem, scratch = refs[:-3], refs[-3:]
        me, token, span = simt.thread(), lax.div(block, spans), lax.rem(block, spans)
        count = counts_gmem[token]
        for _ in range(number):
            count = lax.div(count, SPAN) * top + jnp.minimum(lax.rem(count, SPAN), top)
        count = jnp.minimum(count - span * SPAN, SPAN)

        def read(starts: Registers, width: int) -> tuple[Registers, Registers, Registers]:
            """Places in the span, with their keys and rows. Past the count these mean nothing."""
            columns = simt.minimum(starts + span * SPAN, capacity - width)
            loaded = [simt.load(ref, token, columns, width=width).reshape(-1) for ref in entries_gmem]
            places = (starts[:, None] + np.arange(width)).reshape(-1)
            return (places, loaded[0], loaded[1]) if number else (places, _keys(loaded[0]), places + span * SPAN)

        def write(places: Registers, keys: Registers, rows: Registers, mask: Registers) -> None:
            for ref, values in zip(out_gmem, (keys, rows)[-len(out_gmem) :], strict=True):
                simt.store(ref, token, places + span * top, values[:, None], mask=mask)

        def select(run: int) -> None:
            places, keys, rows = read(run * me.id + np.arange(0, run, width), width)
            # Unused places come last, so they lose every tie.
            taken, targets = _choose(simt.where(places < count, keys, WORST), top, scratch)
            write(targets, keys, rows, taken)

        @pl.when((count > 0) & (count <= top))
        def keep_all() -> None:
            places, keys, rows = read(me.id + np.arange(0, top, THREADS), 1)
            write(places, keys, rows, places < count)

        least = top
        for run in RUNS:
            if least < min(capacity, THREADS * run):
                pl.when((count > least) & (count <= THREADS * run))(functools.partial(select, run))
                least = THREADS * run

    out = (jax.ShapeDtypeStruct((tokens, spans * top), jnp.int32),) * min(spans, 2)
    scratch = tuple(simt.shared(1, size, jnp.int32) for size in (BINS + 1, WARPS, 2))
    return simt.run(simt.Job("top_rows", tokens * spans, body, (list(entries), counts), out, scratch))[0]


def top_rows(scores: Array, counts: Array, top: int) -> Array:
    if top > SPAN // 2:
        raise ValueError(f"indexer: cannot select more than {SPAN // 2} rows")
    entries, number = _run_round([scores.reshape(counts.size, -1)], counts.ravel(), top, 0), 1
    while len(entries) > 1:
        entries, number = _run_round(entries, counts.ravel(), top, number), number + 1
    return entries[0].reshape(*counts.shape, top)
