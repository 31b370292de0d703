"""One block reads the board, a few records' addresses for each thread. With no move, nothing crosses the bus.

Reads of one word of the host's take turns, so the blocks that copy must not each wait for its answer.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.paging import board
from pallas_kernels.paging.board import CELL, RING, ROUND
from pallas_kernels.simt import THREADS
from pallas_kernels.simt.remote import await_remote, load_remote, store_remote


def locate(moves: Array, address: Array, after: Array, keys: int, logs: bool, passing: bool, in_ram: bool) -> Array:
    width = board.words(keys)

    @simt.kernel("locate", blocks=1, out=jax.ShapeDtypeStruct(moves.shape, jnp.int32))
    def kernel(_: Array, moves_gmem: jax.Ref, address_gmem: jax.Ref, __: jax.Ref, out_gmem: jax.Ref) -> None:
        count, own = moves_gmem[0, 0], (address_gmem[0], address_gmem[1])

        @pl.when(count > 0)
        def look_up() -> None:
            me = simt.thread()
            index = me.id + np.arange(0, len(moves) - 1, THREADS)
            key = simt.load(moves_gmem, simt.minimum(index + 1, count), 0)[:, 0]
            cells = load_remote(own, width, 0, CELL * key + board.ADDRESSES, volatile=True)
            if logs:
                posted = load_remote(own, width, 0, board.POSTED, volatile=True)[0]
                absent = (cells[0, 0] | cells[0, 1]).equals(0).astype(jnp.int32)
                cell = [simt.where(me.id < count, key[0], -1), absent, *[simt.full((), int(passing))] * 2]
                entry = CELL * ROUND * (posted & (RING - 1)) + board.LOG
                store_remote(own, width, 0, CELL * me.id + entry, simt.stack(cell), mask=me.id < ROUND)
                number = (posted + 1).broadcast_to((CELL,))
                store_remote(own, width, 0, board.POSTED, number, mask=me.id.equals(0), release=True)
                simt.store(out_gmem, 0, 0, number[:2], mask=me.id.equals(0))
            simt.store(out_gmem, index + 1, 0, cells[:, 2:] if in_ram else cells[:, :2], mask=index < count)

    return kernel(moves, address, after)


def await_answers(moves: Array, sources: Array, address: Array, after: Array) -> tuple[Array, Array]:
    out = jax.ShapeDtypeStruct(moves.shape, jnp.int32), jax.ShapeDtypeStruct((1, THREADS), jnp.int32)

    @simt.kernel("await_answers", blocks=1, out=out)
    def kernel(_: Array, moves_gmem: jax.Ref, sources_gmem: jax.Ref, address_gmem: jax.Ref, *refs: jax.Ref) -> None:
        (out_gmem, made_gmem), me = refs[1:], simt.thread()
        count, own = moves_gmem[0, 0], (address_gmem[0], address_gmem[1])
        simt.store(out_gmem, me.id, 0, simt.full((2,), 0), mask=me.id < len(moves))
        simt.store(made_gmem, 0, me.id, simt.full((1,), 1))

        def absent(row: Array, total: Array) -> Array:
            return total + ((sources_gmem[row, 0] | sources_gmem[row, 1]) == 0).astype(jnp.int32)

        @pl.when(lax.fori_loop(1, count + 1, absent, jnp.int32(0)) > 0)
        def wait() -> None:
            number, row = sources_gmem[0, 0], simt.maximum(simt.minimum(me.id, count), 1)
            in_time = await_remote(own, number, board.PATIENCE_SECONDS) - number >= 0
            columns = simt.stack([simt.full((), 0), CELL * (row - 1) + board.ANSWERS])
            cells, source = (
                load_remote(own, board.HINTS, 0, columns, volatile=True),
                simt.load(sources_gmem, row, 0, width=2),
            )
            made = in_time & cells[0, board.FAILED].equals(0)
            simt.store(made_gmem, 0, me.id, made.astype(jnp.int32)[None])
            simt.store(
                out_gmem, me.id, 0, cells[1, :2], mask=made & me.id.equals(row) & (source[0] | source[1]).equals(0)
            )

    answers, made = kernel(moves, sources, address, after)
    return answers, made.all()
