"""The gated delta net: each head keeps a matrix from keys to values in place of a cache."""

import jax
from flax import nnx

from ds4jax.models.base import Batch, Compute, LayerCache, Weights
from ds4jax.models.layers import Linear, together
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.streams import Hidden
from pallas_kernels.delta import Inputs, Parameters, gated_delta, recurrence_shapes
from pallas_kernels.matmul import Partial


def state_shapes(c: Config, batch: int) -> LayerCache:
    return LayerCache(
        recurrence_shapes(
            batch, heads=c.delta_heads, key_heads=c.delta_key_heads, width=c.delta_width, taps=c.delta_taps
        ),
        (),
    )


class DeltaNet(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, compute: Compute) -> None:
        matrices = (f"{block}.{name}" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"))
        arrays = (weights.array(f"{block}.ssm_{name}") for name in ("conv1d", "a", "dt.bias", "norm"))
        self.epsilon, self.compute = config.epsilon, compute
        self.inputs = Linear(weights, compute, *matrices)
        self.parameters = nnx.Param(Parameters(*arrays))
        self.output = Linear(weights, compute, f"{block}.ssm_out")

    @jax.named_scope("delta_net")
    def __call__(self, x: Hidden, state: LayerCache, chunk: Batch) -> tuple[Partial, LayerCache]:
        operands = Inputs(*together(x, self.inputs)), self.parameters.get_value(), state.recurrent
        out, recent = gated_delta(
            *operands,
            chunk.starts,
            chunk.lengths,
            chunk.slots,
            epsilon=self.epsilon,
            dtype=self.compute.dtype,
            backend=self.compute.backend,
        )
        return together(out, self.output)[0], LayerCache(recent, ())
