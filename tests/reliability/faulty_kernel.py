"""Launches a kernel with a race, and a store one word past its output. A sanitizer that is silent on it is blind."""

import jax
import jax.numpy as jnp

from pallas_kernels import simt

ROW = jax.ShapeDtypeStruct((1, simt.THREADS), jnp.int32)


@simt.kernel("faulty", blocks=1, out=ROW, scratch=[simt.shared(*ROW.shape, ROW.dtype)])
def faulty(block, x_gmem, out_gmem, x_smem):
    me = simt.thread()
    simt.store(x_smem, 0, me.id, simt.load(x_gmem, 0, me.id))
    simt.store(out_gmem, 0, me.id + 1, simt.load(x_smem, 0, simt.THREADS - 1 - me.id))


if __name__ == "__main__":
    jax.jit(faulty)(jnp.ones(ROW.shape, ROW.dtype)).block_until_ready()
