"""One block, with a thread for each choice."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.paging import board
from pallas_kernels.paging.board import CELL, ROUND
from pallas_kernels.paging.directory import CANDIDATES, NEVER, Guess
from pallas_kernels.simt import WARPS
from pallas_kernels.simt.remote import load_remote, store_remote


def pick_guesses(
    slots: Array, row: Array, guess: Guess, address: Array, after: Array, size: int, hints: bool
) -> tuple[Array, Array, Array]:
    experts, width, picks = slots.shape[1], board.words(slots.size), min(guess.experts.size, CANDIDATES)
    bits, out = experts.bit_length(), [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((1, size), (size, 2))]

    @simt.kernel("pick_guesses", blocks=1, out=out, scratch=[simt.shared(1, WARPS, jnp.int32)])
    def kernel(block: Array, slots_gmem: jax.Ref, row_gmem: jax.Ref, likely_gmem: jax.Ref, *refs: jax.Ref) -> None:
        valid_gmem, most_gmem, address_gmem, _, keys_gmem, sources_gmem, totals_smem = refs
        me, own = simt.thread(), (address_gmem[0], address_gmem[1])
        index, tokens = simt.minimum(me.id, picks - 1), len(guess.experts)
        choice = simt.apply(lax.div, index, tokens)
        real = (me.id < picks) & (simt.load(valid_gmem, 0, token := index - choice * tokens)[0] > 0)
        expert = simt.where(real, simt.load(likely_gmem, token, choice)[0], -1)
        key = simt.maximum(expert, 0) + row_gmem[0] * experts
        absent = (expert >= 0) & (simt.load(slots_gmem, 0, key)[0] < 0)
        cell = load_remote(own, width, 0, CELL * simt.where(absent, key, 0) + board.ADDRESSES, volatile=True)
        unreachable = (cell[0] | cell[1]).equals(0)
        if hints:
            hint = [simt.where(absent, key, -1), (absent & unreachable).astype(jnp.int32), *[simt.full((), 0)] * 2]
            store_remote(own, width, 0, CELL * me.id + board.HINTS, simt.stack(hint), mask=me.id < ROUND)
        rank = simt.where(unreachable, NEVER, simt.where(absent, (me.id << bits) | expert, NEVER))
        for place in range(size):
            best = simt.block_reduce(lax.min, rank, totals_smem)
            taken, writes = (best < NEVER) & (simt.full((), place) < most_gmem[0]), (best >> bits) & (CANDIDATES - 1)
            simt.store(keys_gmem, 0, place, simt.where(taken, key, -1)[None], mask=me.id.equals(writes))
            simt.store(sources_gmem, place, 0, simt.where(taken, cell[:2], 0), mask=me.id.equals(writes))
            rank = simt.where(expert.equals(best & (2**bits - 1)), NEVER, rank)

    slots_ref = jax.new_ref(slots.reshape(1, -1))
    likely = guess.experts, guess.valid[None].astype(jnp.int32), guess.most.reshape(1)
    keys, sources = kernel(slots_ref, row.reshape(1), *likely, address, after)
    return jax.freeze(slots_ref).reshape(slots.shape), keys[0], sources
