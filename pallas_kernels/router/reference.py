import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.matmul import Partial, matmul
from pallas_kernels.quant import QuantMatrix


def _scores(logits: Partial) -> Array:
    return jnp.sqrt(jax.nn.softplus(logits.total()))


def _weigh(scores: Array, chosen: Array, scale: float) -> tuple[Array, Array]:
    weights = jnp.take_along_axis(scores, chosen, axis=-1, mode="clip")
    return chosen, scale * weights / (weights.sum(-1, keepdims=True) + 1e-20)


def by_score(logits: Partial, bias: Array, active: int, scale: float) -> tuple[Array, Array]:
    scores = _scores(logits)
    return _weigh(scores, lax.top_k(scores + bias, active)[1], scale)


def by_token(logits: Partial, table: Array, tokens: Array, scale: float) -> tuple[Array, Array]:
    return _weigh(_scores(logits), table[tokens], scale)


def by_softmax(logits: Partial, active: int) -> tuple[Array, Array]:
    best, chosen = lax.top_k(logits.total(), active)
    return chosen, jax.nn.softmax(best)


def shared_expert(gate: Partial, up: Partial, down: QuantMatrix, dtype: DTypeLike) -> Array:
    return matmul((jax.nn.silu(gate.total()) * up.total()).astype(dtype), down, backend="reference")
