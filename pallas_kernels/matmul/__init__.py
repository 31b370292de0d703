"""Products with a quantised matrix."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import Backend
from pallas_kernels.matmul import gpu, reference
from pallas_kernels.quant import QuantMatrix


@jax.jit(static_argnames=("groups", "dtype", "backend"))
def matmul(
    x: Float[Array, "*tokens inputs"],
    matrix: QuantMatrix,
    *,
    groups: int = 1,
    dtype: DTypeLike = jnp.float32,
    backend: Backend,
) -> Float[Array, "*tokens rows"]:
    """Returns `x · matrixᵀ`, summed in float32. Weights are rounded to the type of `x`; on the GPU, both to bfloat16.

    With `groups`, the inputs and the rows are each cut into that many runs, and run g meets only run g.
    """
    run = {"reference": reference.matmul, "gpu": gpu.matmul}[backend]
    return run(x.reshape(-1, groups, matrix.columns), matrix, dtype).reshape(*x.shape[:-1], matrix.rows)
