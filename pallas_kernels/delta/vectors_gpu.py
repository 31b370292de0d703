"""From the projections to the rule's operands. A warp holds one head's vector, with `RUN` channels in each thread."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import simt
from pallas_kernels.delta.operands import UNIT_EPSILON, Inputs, Parameters
from pallas_kernels.simt import WARPS, Operand, Registers

RUN = 4
WIDTH = 32 * RUN


def fits(inputs: Inputs, p: Parameters) -> bool:
    aligned = all(x.start % RUN == x.parts.shape[1] % RUN == 0 for x in (inputs.mixed, inputs.gate))
    return aligned and len(p.gain) == WIDTH and len(p.rates) <= WARPS * p.key_heads


def as_matrices(p: Parameters) -> Parameters:
    return Parameters(p.taps.reshape(len(p.taps) // RUN, -1), p.rates[None], p.bias[None], p.gain[None])


def load_taps(p: Parameters, column: Registers) -> Registers:
    """`[taps, RUN]`."""
    taps = simt.load(p.taps, column >> 2, 0, np.arange(0, p.taps.shape[1], RUN), width=RUN)  # type: ignore[arg-type]
    return taps.reshape(RUN, -1).transpose(1, 0)


def convolve(taps: Registers, past: Registers, new: Registers) -> Registers:
    """With its SiLU. All are `[rows, RUN]`."""
    joined = simt.stack([rows[i] for rows in (past, new) for i in range(rows.shape[0])])
    total = (joined[np.add.outer(np.arange(taps.shape[0]), np.arange(new.shape[0]))] * taps[:, None]).sum(0)
    return total * simt.sigmoid(total)


def squares(x: Registers) -> Registers:
    """Summed over each of `[rows, RUN]` vectors."""
    return simt.warp_reduce(operator.add, (x * x).sum(1), (1, 2, 4, 8, 16))[:, None]


def inverse_length(x: Registers) -> Registers:
    return simt.apply(lax.rsqrt, squares(x) + UNIT_EPSILON)


def load_gates(inputs: Inputs, p: Parameters, token: Operand, head: Operand) -> Registers:
    """`g` and `β`."""
    rate, bias = (simt.load(ref, 0, head)[0] for ref in (p.rates, p.bias))  # type: ignore[arg-type]
    beta, x = inputs.beta.load(token, head)[0], inputs.alpha.load(token, head)[0] + bias
    softplus = simt.apply(lambda x: jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x))), x)
    return simt.stack([rate * softplus, simt.sigmoid(beta)])
