"""The router, and the shared expert beside the routed ones."""

import jax
from flax import nnx
from jaxtyping import Array, Int32

from ds4jax.models.base import Compute, Experts, Routes, Weights
from ds4jax.models.deepseek.config import Config
from ds4jax.models.layers import Hidden, Linear, MergedLinear, Projected, SwiGLU
from pallas_kernels.router import route_by_score, route_by_token


class Moe(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, layer: int, compute: Compute) -> None:
        self.active, self.scale, self.hashed = config.active, config.route_scale, layer < config.hash_layers
        self.limit, self.backend = config.limits[layer], compute.backend
        if self.hashed:
            self.table = nnx.Variable(weights.array(f"{block}.ffn_gate_tid2eid"))
        else:
            self.bias = nnx.Param(weights.array(f"{block}.exp_probs_b.bias"))
        gate, up = f"{block}.ffn_gate_shexp", f"{block}.ffn_up_shexp"
        router = Linear(weights, compute, f"{block}.ffn_gate_inp")
        self.inputs = MergedLinear(router, SwiGLU(weights, compute, gate, up, config.shared_limits[layer]))
        self.shared_out = Linear(weights, compute, f"{block}.ffn_down_shexp")

    def route(self, x: Hidden, tokens: Int32[Array, "batch tokens"]) -> Routes:
        return self._choose(self.inputs(x, layers=1)[0], tokens)

    @jax.named_scope("router")
    def _choose(self, logits: Projected, tokens: Int32[Array, "batch tokens"]) -> Routes:
        if self.hashed:
            return Routes(*route_by_token(logits, self.table[...], tokens, scale=self.scale, backend=self.backend))
        return Routes(
            *route_by_score(logits, self.bias[...], active=self.active, scale=self.scale, backend=self.backend)
        )

    @jax.named_scope("moe")
    def __call__(self, x: Hidden, tokens: Int32[Array, "batch tokens"], experts: Experts) -> Hidden:
        logits, hidden = self.inputs(x, apart=True)
        return self.shared_out(hidden) + experts(x, self._choose(logits, tokens), self.limit)
