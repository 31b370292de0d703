"""A matrix times one vector without writing the decoded matrix out, which is most of a CPU's decode step.

XLA's CPU back end hands a dot or a plain sum to a library, decoded operand and all. A reduction of several operands
it compiles itself, fused with whatever produces them. So each value of a word is an operand of its own.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.quant import QuantMatrix

RUN_WORDS = 8  # summed in one go; short runs are independent, so they overlap


def _sum_runs(terms: Sequence[Array]) -> Array:
    runs = tuple(term.reshape(len(term), -1, math.gcd(term.shape[1], RUN_WORDS)) for term in terms)
    sums = lax.reduce(runs, (0.0,) * len(runs), lambda a, b: tuple(map(jnp.add, a, b)), (2,))
    return sum(sums[1:], sums[0])


def _bf16(x: Array, matrix: QuantMatrix) -> Array:
    first, second = lax.optimization_barrier(jnp.pad(x, (0, 2 * matrix.words.shape[1] - x.size)).reshape(-1, 2).T)
    low, high = (lax.bitcast_convert_type(half, jnp.float32) for half in (matrix.words << 16, matrix.words & -65536))
    return _sum_runs([low * first, high * second]).sum(1)


def _q8_0(x: Array, matrix: QuantMatrix) -> Array:
    quants, scales = jnp.split(matrix.words, [x.size // 4], axis=1)
    scales = lax.bitcast_convert_type(scales, jnp.float16).reshape(matrix.rows, -1)[:, : x.size // 32]
    inputs = lax.optimization_barrier(x.reshape(-1, 4).T)
    return (_sum_runs([(quants << 24 - 8 * i >> 24) * inputs[i] for i in range(4)]) * scales).sum(1)


ONE_PASS = {"BF16": _bf16, "Q8_0": _q8_0}
