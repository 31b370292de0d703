from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.matmul.few_tokens import MAX_TOKENS, PLANES, few_tokens
from pallas_kernels.matmul.partial import Partial
from pallas_kernels.matmul.product import Projection
from pallas_kernels.quant import QuantMatrix


def matmul(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    tokens, groups, columns = x.shape
    if tokens <= MAX_TOKENS and groups == 1 and x.dtype == jnp.float32 and matrix.format.name in PLANES:
        return few_tokens(x[:, 0], matrix)[:, None].astype(dtype)
    weights = matrix.decode().astype(x.dtype).reshape(groups, -1, columns)
    return jnp.einsum("tgc,grc->tgr", x, weights, precision="highest", preferred_element_type=jnp.float32).astype(dtype)


def swiglu(gate: Array, up: Array, limit: float) -> Array:
    return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


def project(x: Array, projections: Sequence[Projection], matmul: Callable[..., Array] = matmul) -> list[Partial]:
    def one(projection: Projection) -> Partial:
        out = matmul(x[:, None], projection.matrix, projection.dtype if projection.limit is None else jnp.float32)[:, 0]
        if projection.limit is not None:
            gate, up = jnp.split(out, 2, axis=1)
            out = swiglu(gate, up, projection.limit)
        return Partial.of(out.astype(projection.dtype))

    return [one(projection) for projection in projections]
