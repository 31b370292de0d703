"""A narrow shared expert's activation and down product, which need nothing from the router and so share its launch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.matmul import Partial, small
from pallas_kernels.matmul.decoders import DECODERS
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.matmul.product import summed_tokens
from pallas_kernels.quant import QuantMatrix
from pallas_kernels.simt import THREADS, WARPS

MAX_ROW_BYTES = 1280  # a quad holds two whole rows in its registers
MAX_INPUTS = 48 * 1024  # in bfloat16, they and their skew fit the 99 KiB of a block
BLOCK_ROWS = WARPS * small.ROWS


def fits_beside(tokens: int, down: QuantMatrix) -> bool:
    decoder, narrow = DECODERS.get(down.format.name), down.format.raw_bytes(down.columns) <= MAX_ROW_BYTES
    few = tokens <= min(MAX_TOKENS, MAX_INPUTS // down.columns)
    return few and narrow and down.columns % THREADS == 0 and decoder is not None and not decoder.table


def shared_expert(gate: Partial, up: Partial, down: QuantMatrix) -> simt.Job:
    tokens, passes = gate.tokens, np.arange(0, down.columns, THREADS)

    def body(block: Array, gate: Partial, up: Partial, down: QuantMatrix, out_gmem: jax.Ref, x_smem: jax.Ref) -> None:
        me = simt.thread()
        row, token = 2 * (me.id >> 2) + block * BLOCK_ROWS, summed_tokens(tokens)
        fetched = small.fetch(down, row)
        for group in small.token_groups(tokens):
            gates, ups = (y.load(group, me.id, passes, pinned=True) for y in (gate, up))
            simt.store(x_smem, group, me.id, gates * simt.sigmoid(gates) * ups, passes)
        simt.barrier()
        simt.store(out_gmem, token, row, small.multiply(down, fetched, x_smem), mask=token < tokens)

    blocks, scratch = pl.cdiv(down.rows, BLOCK_ROWS), small.input_scratch(tokens, down.columns)
    out = jax.ShapeDtypeStruct((tokens, blocks * BLOCK_ROWS), jnp.float32)
    return simt.Job("shared_expert", blocks, body, (gate, up, down), (out,), (scratch,), (down.words,))
