"""One block, in which each thread looks after a few of the layer's experts. With no miss, it reads no other layer's."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.paging.board import EITHER, NOBODY
from pallas_kernels.paging.directory import EMPTY, NEVER, RESERVED, Directory, Split, slot_bits
from pallas_kernels.simt import THREADS, WARPS, Registers

RUN = 8  # loads that a thread has in flight
TURNS = 8  # slots that are taken after each scan of the pool


def _runs[T](size: int, fold: Callable[[Registers, T], T], start: T) -> T:
    """Folds over `range(size)`, a few numbers in each thread at a time. The last run goes past the end."""
    offsets = THREADS * np.arange(min(RUN, pl.cdiv(size, THREADS)))
    step = THREADS * len(offsets)
    return lax.fori_loop(0, pl.cdiv(size, step), lambda i, x: fold(simt.thread().id + offsets + i * step, x), start)


def _turns(marks: Registers, totals_smem: jax.Ref) -> tuple[Registers, Registers]:
    """How many experts are marked before each of a thread's; and up to its last, with that one."""
    before = simt.block_scan(marks.sum(0), totals_smem)
    return before + (marks * np.tri(marks.shape[0], k=-1, dtype=int)).sum(1), before + marks.sum(0)


def _for_link(readers: Registers, share: Array, missing: Registers, totals_smem: jax.Ref) -> Registers:
    """The misses that are fetched whatever they would replace."""
    either = missing * readers.equals(EITHER).astype(jnp.int32)
    quota = (simt.block_sum(either.sum(0), totals_smem) + 1).astype(jnp.float32) * share
    in_share = (_turns(either, totals_smem)[0] + 1).astype(jnp.float32) <= quota
    return readers.equals(NOBODY) | ((either > 0) & in_share)


def place(
    directory: Directory, row: Array, chosen: Array, split: Split | None, decays: tuple[float, ...]
) -> tuple[Directory, Array, Array]:
    experts, capacity, picks = directory.slots.shape[1], directory.owners.size, chosen.size
    most, bits, each = min(experts, picks, capacity), slot_bits(capacity), pl.cdiv(experts, THREADS)

    @simt.kernel(
        "place",
        blocks=1,
        out=(jax.ShapeDtypeStruct((1, picks), jnp.int32), jax.ShapeDtypeStruct((1 + most, 2), jnp.int32)),
        scratch=[simt.shared(1, size, jnp.int32) for size in (each * THREADS, each * THREADS, WARPS, 1)],
    )
    def kernel(block: Array, chosen_gmem: jax.Ref, row_gmem: jax.Ref, slots_gmem: jax.Ref, *refs: jax.Ref) -> None:
        owners_gmem, uses_gmem, *split_gmem, out_gmem, moves_gmem = refs[:-4]
        counts_smem, table_smem, totals_smem, misses_smem = refs[-4:]
        me, first = simt.thread(), row_gmem[0] * experts
        mine, horizons = me.id * each + np.arange(each), np.arange(len(decays))[:, None]
        keys = simt.minimum(mine, experts - 1) + first
        slots, uses = simt.load(slots_gmem, 0, keys)[..., 0], simt.load(uses_gmem, horizons, keys)[..., 0]

        def choices(index: Registers) -> Registers:
            return simt.where(index < picks, simt.load(chosen_gmem, 0, simt.minimum(index, picks - 1))[:, 0], -1)

        def count(index: Registers, _: None) -> None:
            expert = choices(index)
            simt.increment(counts_smem, 0, simt.maximum(expert, 0), mask=expert >= 0)

        simt.store(counts_smem, 0, mine, simt.full((1,), 0))
        simt.barrier()
        _runs(picks, count, None)
        simt.barrier()
        counts = simt.load(counts_smem, 0, mine)[:, 0]
        missing = ((counts > 0) & (slots < 0)).astype(jnp.int32)
        turns, so_far = _turns(missing, totals_smem)
        simt.store(misses_smem, 0, 0, so_far[None], mask=me.id.equals(THREADS - 1))
        if split:
            readers = simt.load(split_gmem[0], 0, keys - first)[..., 0]
            fetched, lead = _for_link(readers, split_gmem[1][0], missing, totals_smem), uses[0] - split_gmem[1][1]
        simt.barrier()

        def ranks(slot: Registers) -> Registers:
            owner = simt.load(owners_gmem, 0, slot)[:, 0]
            worth = (simt.load(uses_gmem, 0, simt.maximum(owner, 0))[:, 0].view(jnp.int32) >> bits) + 1
            expert = simt.minimum(simt.maximum(owner - first, 0), experts - 1)
            wanted = expert.equals(owner - first) & (simt.load(counts_smem, 0, expert)[:, 0] > 0)
            rank = (simt.where(owner.equals(EMPTY), 0, worth) << bits) | slot
            return simt.where(wanted | owner.equals(RESERVED), NEVER, rank)

        def lowest_ranks(passed: Registers) -> Registers:
            """This thread's next few, in order: enough for as many turns."""

            def insert(slot: Registers, lows: Registers) -> Registers:
                rank = ranks(simt.minimum(slot, capacity - 1))
                rank = simt.where((rank > passed) & (slot < capacity), rank, NEVER)
                for index in range(rank.shape[0]):
                    before = simt.where(np.arange(TURNS) > simt.full((), 0), lows[np.arange(TURNS) - 1], -1)
                    lows = simt.minimum(lows, simt.maximum(before, rank[index]))
                return lows

            return _runs(capacity, insert, simt.full((TURNS,), NEVER))

        def take_next(lows: Registers, turn: Array, carry: tuple[Registers, Registers]) -> tuple[Registers, Registers]:
            """The directory is written only afterwards, so a slot that is taken is one whose rank has been passed."""
            passed, slots = carry
            best = simt.block_reduce(lax.min, simt.where(lows > passed, lows, NEVER).reduce(lax.min, 0), totals_smem)
            takes, worth = (missing > 0) & turns.equals(turn) & (best < NEVER), best >> bits
            if split:
                takes = takes & (fetched | worth.equals(0) | (lead > ((worth - 1) << bits).view(jnp.float32)))
            return best, simt.where(takes, best & (2**bits - 1), slots)

        def take_few(scan: Array, carry: tuple[Registers, Registers]) -> tuple[Registers, Registers]:
            take = functools.partial(take_next, lowest_ranks(carry[0]))
            return lax.fori_loop(scan * TURNS, jnp.minimum(needed, (scan + 1) * TURNS), take, carry)

        needed = jnp.minimum(misses_smem[0, 0], most)
        _, slots = lax.fori_loop(0, lax.div(needed + TURNS - 1, TURNS), take_few, (simt.full((), -1), slots))
        moved = (missing > 0) & (slots >= 0)
        places = _turns(moved.astype(jnp.int32), totals_smem)[0] if split else turns

        @pl.when(misses_smem[0, 0] > 0)
        def write_moves() -> None:
            evicted = simt.load(owners_gmem, 0, simt.maximum(slots, 0), used=lambda: moved)[:, 0]
            simt.store(slots_gmem, 0, simt.maximum(evicted, 0), simt.full((1,), -1), mask=moved & (evicted >= 0))
            simt.store(slots_gmem, 0, keys, slots[:, None], mask=moved)
            simt.store(owners_gmem, 0, simt.maximum(slots, 0), keys[:, None], mask=moved)
            simt.store(moves_gmem, places + 1, 0, simt.stack([keys, slots], axis=1), mask=moved)

        def answer(index: Registers, _: None) -> None:
            expert = choices(index)
            slot = simt.where(expert >= 0, simt.load(table_smem, 0, simt.maximum(expert, 0))[:, 0], -1)
            simt.store(out_gmem, 0, index, slot[:, None], mask=index < picks)

        simt.store(table_smem, 0, mine, slots[:, None])
        found = (counts > 0) & missing.equals(0)
        both = simt.block_sum((moved.astype(jnp.int32) + (found.astype(jnp.int32) << 16)).sum(0), totals_smem)
        simt.store(moves_gmem, 0, 0, simt.stack([both & 0xFFFF, both >> 16]), mask=me.id.equals(0))
        _runs(picks, answer, None)
        total = simt.maximum(simt.block_sum(counts.sum(0), totals_smem), 1).astype(jnp.float32)
        gain = counts.astype(jnp.float32) * (simt.reciprocal(total) * float(chosen.shape[1]))
        simt.store(uses_gmem, horizons, keys, (uses * np.array(decays)[:, None] + gain)[..., None], mask=mine < experts)

    refs = [jax.new_ref(x.reshape(rows, -1)) for x, rows in zip(directory, (1, 1, len(decays)), strict=True)]
    slots, moves = kernel(
        chosen.reshape(1, -1), row.reshape(1), *refs, *((split.readers[None], split.terms) if split else ())
    )
    updated = (jax.freeze(ref).reshape(x.shape) for ref, x in zip(refs, directory, strict=True))
    return Directory(*updated), slots.reshape(chosen.shape), moves
