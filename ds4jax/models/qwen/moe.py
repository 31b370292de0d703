"""A softmax router, and a gated shared expert beside the routed ones."""

import math

import jax
from flax import nnx
from jaxtyping import Array, Float32

from ds4jax.models.base import Compute, Experts, Routes, Weights
from ds4jax.models.layers import Linear, together
from ds4jax.models.qwen.streams import Hidden
from pallas_kernels.matmul import Partial
from pallas_kernels.router import fits_beside, route_beside_shared, route_by_softmax


class Moe(nnx.Module):
    def __init__(self, weights: Weights, block: str, active: int, compute: Compute) -> None:
        self.active, self.compute = active, compute
        self.gates = Linear(weights, compute, f"{block}.ffn_gate_inp", f"{block}.ffn_gate_inp_shexp")
        self.shared_in = Linear(weights, compute, f"{block}.ffn_gate_shexp", f"{block}.ffn_up_shexp")
        self.shared_out = Linear(weights, compute, f"{block}.ffn_down_shexp")

    def route(self, x: Hidden) -> Routes:
        return self._choose(together(x, self.gates)[0])

    @jax.named_scope("router")
    def _choose(self, logits: Partial) -> Routes:
        return Routes(*route_by_softmax(logits, active=self.active, backend=self.compute.backend))

    @jax.named_scope("moe")
    def __call__(self, x: Hidden, experts: Experts) -> Float32[Array, "batch tokens embed"]:
        logits, share, gate, up = together(x, self.gates, self.shared_in)
        (down,), compute = self.shared_out.matrices.get_value(), self.compute
        if fits_beside(logits.tokens, down):
            chosen, weights, shared = route_beside_shared(
                logits, gate, up, down, active=self.active, dtype=compute.dtype, backend=compute.backend
            )
        else:
            (chosen, weights), shared = self._choose(logits), self.shared_out(jax.nn.silu(gate.total()) * up.total())
        return jax.nn.sigmoid(share.total()) * shared + experts(x, Routes(chosen, weights), math.inf)
