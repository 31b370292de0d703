import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.matmul.one_pass import ONE_PASS
from pallas_kernels.quant import QuantMatrix


def matmul(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    tokens, groups, columns = x.shape
    if tokens == groups == 1 and x.dtype == jnp.float32 and matrix.format.name in ONE_PASS:
        return ONE_PASS[matrix.format.name](x[0, 0], matrix)[None, None].astype(dtype)
    weights = matrix.decode().astype(x.dtype).reshape(groups, -1, columns)
    return jnp.einsum("tgc,grc->tgr", x, weights, precision="highest", preferred_element_type=jnp.float32).astype(dtype)
