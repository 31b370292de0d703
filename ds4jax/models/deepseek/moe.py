"""The router, and the shared expert beside the routed ones."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.models.base import Compute, Experts, Routes, Weights
from ds4jax.models.deepseek.config import Config
from ds4jax.models.layers import Linear, best
from pallas_kernels.moe import swiglu


class Moe(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, layer: int, compute: Compute) -> None:
        self.active, self.scale, self.hashed = config.active, config.route_scale, layer < config.hash_layers
        self.limit, self.shared_limit = config.limits[layer], config.shared_limits[layer]
        self.router = Linear(weights, compute, f"{block}.ffn_gate_inp")
        if self.hashed:
            self.table = nnx.Variable(weights.array(f"{block}.ffn_gate_tid2eid"))
        else:
            self.bias = nnx.Param(weights.array(f"{block}.exp_probs_b.bias"))
        self.shared_in = Linear(weights, compute, f"{block}.ffn_gate_shexp", f"{block}.ffn_up_shexp")
        self.shared_out = Linear(weights, compute, f"{block}.ffn_down_shexp")

    @jax.named_scope("router")
    def route(self, x: Float[Array, "batch tokens embed"], tokens: Int32[Array, "batch tokens"]) -> Routes:
        scores = jnp.sqrt(jax.nn.softplus(self.router(x)))
        chosen = self.table[...][tokens] if self.hashed else best(scores + self.bias[...], self.active)
        weights = jnp.take_along_axis(scores, chosen, axis=-1, mode="clip")
        return Routes(chosen, self.scale * weights / (weights.sum(-1, keepdims=True) + 1e-20))

    @jax.named_scope("moe")
    def __call__(
        self, x: Float[Array, "batch tokens embed"], tokens: Int32[Array, "batch tokens"], experts: Experts
    ) -> Float32[Array, "batch tokens embed"]:
        gate, up = self.shared_in.each(x)
        return self.shared_out(swiglu(gate, up, self.shared_limit)) + experts(x, self.route(x, tokens), self.limit)
