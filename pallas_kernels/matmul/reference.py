import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.quant import QuantMatrix


def matmul(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    _, groups, columns = x.shape
    weights = matrix.decode().astype(x.dtype).reshape(groups, -1, columns)
    return jnp.einsum("tgc,grc->tgr", x, weights, precision="highest", preferred_element_type=jnp.float32).astype(dtype)
