"""One block writes a report, and one reads each mask. Every thread waits for the flag by itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.mailbox import layout
from pallas_kernels.mailbox.layout import TILE_WORDS
from pallas_kernels.simt import THREADS
from pallas_kernels.simt.remote import await_remote, load_remote, store_remote


def post(address: Array, step: Array, report: Array, width: int) -> Array:
    report = jnp.pad(report, (0, -report.size % TILE_WORDS))[None]

    @simt.kernel("post", blocks=1, out=jax.ShapeDtypeStruct((1, 1), jnp.int32))
    def kernel(_: Array, address_gmem: jax.Ref, step_gmem: jax.Ref, report_gmem: jax.Ref, out_gmem: jax.Ref) -> None:
        me, box, step = simt.thread(), (address_gmem[0], address_gmem[1]), step_gmem[0]
        simt.store(out_gmem, 0, 0, simt.full((1,), step + 1), mask=me.id.equals(0))

        @pl.when(step >= 0)
        def write() -> None:
            row, columns = (step & (layout.RING - 1)) + layout.FIRST_REPORT, np.arange(0, report.size, TILE_WORDS)
            words = simt.load(report_gmem, 0, 4 * me.id, columns, width=4)
            store_remote(box, width, row, 4 * me.id + columns, words, mask=me.id < THREADS)
            posted = simt.full((4,), step + 1)
            store_remote(box, width, jnp.int32(0), layout.POSTED, posted, mask=me.id.equals(0), release=True)

    return kernel(address, step[None], report)[0, 0]


def receive(address: Array, step: Array, wanted: Array, after: Array, count: int, width: int) -> tuple[Array, ...]:
    out = jax.ShapeDtypeStruct((count, width), jnp.int32), jax.ShapeDtypeStruct((count, 2 * THREADS), jnp.int32)

    @simt.kernel("receive", blocks=count, out=out)
    def kernel(block: Array, address_gmem: jax.Ref, steps_gmem: jax.Ref, _: jax.Ref, *outputs: jax.Ref) -> None:
        (masks_gmem, flags_gmem), me, box = outputs, simt.thread(), (address_gmem[0], address_gmem[1])

        @pl.when((steps_gmem[0] >= 0) & ((block == 0) | (steps_gmem[1] > 0)))  # each read of the host's takes 4 µs
        def read() -> None:
            ready = await_remote(box, steps_gmem[1], layout.PATIENCE_SECONDS)
            limit = load_remote(box, width, jnp.int32(0), 0, volatile=True)[layout.LIMIT]
            simt.store(flags_gmem, block, 2 * me.id, simt.stack([ready, limit]))

            @pl.when(steps_gmem[1] > 0)
            def _() -> None:
                columns = 4 * me.id + np.arange(0, width, TILE_WORDS)
                mask = load_remote(box, width, block + layout.FIRST_MASK, columns, volatile=True)
                simt.store(masks_gmem, block, columns, mask)

    masks, flags = kernel(address, jnp.stack([step, wanted]), after.reshape(-1, after.shape[-1]))
    return masks, jnp.where(wanted > 0, flags[:, ::2].min(), flags[0, 0]), flags[0, 1]
