"""Launches a kernel with a race, and a store one word past its output. A sanitizer that is silent on it is blind."""

import importlib

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.operation import operation

ROW = jax.ShapeDtypeStruct((1, simt.THREADS), jnp.int32)


@operation()
def faulty(x, *, backend):
    """An operation, so that it is built and launched as the others are."""

    @simt.kernel("faulty", blocks=1, out=ROW, scratch=[simt.shared(*ROW.shape, ROW.dtype)])
    def kernel(block, x_gmem, out_gmem, x_smem):
        me = simt.thread()
        simt.store(x_smem, 0, me.id, simt.load(x_gmem, 0, me.id))
        simt.store(out_gmem, 0, me.id + 1, simt.load(x_smem, 0, simt.THREADS - 1 - me.id))

    return kernel(x)


def main():
    faulty(jnp.ones(ROW.shape, ROW.dtype), backend="gpu").block_until_ready()


if __name__ == "__main__":
    importlib.import_module(__spec__.name).main()  # a builder cannot import this process's `__main__`
