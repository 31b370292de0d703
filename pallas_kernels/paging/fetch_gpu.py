"""Blocks take turns along a record, and read it over the bus with ordinary loads."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.paging.directory import FETCH_BLOCKS, WAITED, Landed
from pallas_kernels.simt import THREADS, Operand, Registers
from pallas_kernels.simt.remote import load_remote, microseconds

RUN = 8  # loads that a thread has in flight
TILE_WORDS = RUN * THREADS * 4
AHEAD_BLOCKS = 16  # enough to keep the bus full


def _copy(
    read: Callable[[Registers], Registers], target_gmem: jax.Ref, slot: Array | int, block: Array, blocks: int
) -> None:
    words = target_gmem.shape[1]

    @pl.loop(0, lax.div(pl.cdiv(words, TILE_WORDS) - block + blocks - 1, blocks))
    def _(turn: Array) -> None:
        columns = 4 * (simt.thread().id + THREADS * np.arange(RUN)) + (block + turn * blocks) * TILE_WORDS
        simt.store(target_gmem, slot, columns, read(simt.minimum(columns, words - 4)), mask=columns < words)


def _from_host(address: tuple[Operand, Operand], record_words: int) -> Callable[[Registers], Registers]:
    """The host puts other records in the same places."""
    return functools.partial(load_remote, address, record_words, 0, volatile=True)


def fetch_ahead(keys: Array, addresses: Array, after: Array, record_words: int) -> Array:
    blocks = min(AHEAD_BLOCKS, pl.cdiv(record_words, TILE_WORDS))

    @simt.kernel("fetch_ahead", blocks=blocks, out=jax.ShapeDtypeStruct((keys.size, record_words), jnp.int32))
    def kernel(block: Array, keys_gmem: jax.Ref, addresses_gmem: jax.Ref, _: jax.Ref, out_gmem: jax.Ref) -> None:
        @pl.loop(0, keys.size)
        def each(guess: Array) -> None:
            read = _from_host((addresses_gmem[guess, 0], addresses_gmem[guess, 1]), record_words)
            pl.when(keys_gmem[guess] >= 0)(lambda: _copy(read, out_gmem, guess, block, blocks))

    return kernel(keys, addresses, after)


def fetch(pool: Array, tally: Array, moves: Array, sources: Array, landed: Landed | None) -> tuple[Array, Array]:
    record_words = pool.shape[1]
    blocks = min(FETCH_BLOCKS, pl.cdiv(record_words, TILE_WORDS))

    @simt.kernel("fetch", blocks=blocks, out=())
    def kernel(block: Array, pool_gmem: jax.Ref, tally_gmem: jax.Ref, moves_gmem: jax.Ref, *refs: jax.Ref) -> None:
        sources_gmem, *landed_gmem = refs
        me, start, count = simt.thread(), microseconds(), moves_gmem[0, 0]
        guesses = [landed_gmem[0][index] for index in range(landed.keys.size if landed else 0)]

        def keeps() -> Registers:
            """Block 0 keeps the counts, a thread for each; the thread after those keeps its block's time."""
            return me.id.equals(WAITED) | ((me.id < WAITED) & simt.full((), block).equals(0))

        column = simt.where(me.id < WAITED, me.id, block + WAITED)
        earlier, found = simt.load(tally_gmem, 0, column, used=keeps), moves_gmem[0, 1]

        def move(index: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
            (key, slot), source = ((ref[1 + index, 0], ref[1 + index, 1]) for ref in (moves_gmem, sources_gmem))
            copy = functools.partial(_copy, target_gmem=pool_gmem, slot=slot, block=block, blocks=blocks)
            known = (source[0] | source[1]) != 0
            row = sum((place * (key == own).astype(jnp.int32) for place, own in enumerate(guesses, 1)), jnp.int32(-1))
            pl.when(known & (row < 0))(lambda: copy(_from_host(source, record_words)))
            if landed_gmem:
                pl.when(known & (row >= 0))(lambda: copy(functools.partial(simt.load, landed_gmem[1], row, width=4)))
            return counts[0] + known.astype(jnp.int32), counts[1] + (known & (row >= 0)).astype(jnp.int32)

        made, right = lax.fori_loop(0, count, move, (jnp.int32(0), jnp.int32(0)))
        gain = (microseconds() - start) * jnp.minimum(made, 1)
        guessed = sum(((own >= 0).astype(jnp.int32) for own in guesses), jnp.int32(0))
        for index, number in enumerate((found, made, guessed, right)):
            gain = simt.where(me.id.equals(index), number, gain)
        simt.store(tally_gmem, 0, column, mask=keeps(), values=earlier + gain)

    pool_ref, tally_ref = jax.new_ref(pool), jax.new_ref(tally[None])
    kernel(pool_ref, tally_ref, moves, sources, *(landed or ()))
    return jax.freeze(pool_ref), jax.freeze(tally_ref)[0]
