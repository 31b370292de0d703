"""The gated delta net: each head keeps a matrix from keys to values in place of a cache."""

import jax
from flax import nnx

from ds4jax.models.base import Batch, Compute, LayerCache, Weights
from ds4jax.models.layers import FusedLinear, Hidden, Linear, MergedLinear, Projected
from ds4jax.models.qwen.config import Config
from pallas_kernels.delta import Inputs, Parameters, gated_delta, recurrence_shapes


def cache_shapes(c: Config, batch: int) -> LayerCache:
    heads = {"heads": c.delta_heads, "key_heads": c.delta_key_heads}
    return LayerCache(recurrence_shapes(batch, **heads, width=c.delta_width, taps=c.delta_taps), ())


class DeltaNet(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, compute: Compute) -> None:
        matrices = (f"{block}.{name}" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"))
        arrays = (weights.array(f"{block}.ssm_{name}") for name in ("conv1d", "a", "dt.bias", "norm"))
        self.epsilon, self.compute = config.epsilon, compute
        self.inputs = MergedLinear(Linear(weights, compute, *matrices))
        self.parameters = nnx.Param(Parameters(*arrays))
        self.output = FusedLinear(weights, compute, f"{block}.ssm_out")

    @jax.named_scope("delta_net")
    def __call__(self, x: Hidden, cache: LayerCache, batch: Batch) -> tuple[Projected, LayerCache]:
        inputs, parameters, compute = Inputs(*self.inputs(x)), self.parameters.get_value(), self.compute
        operands = inputs, parameters, cache.recurrent, batch.starts, batch.lengths, batch.slots
        out, recurrent = gated_delta(*operands, epsilon=self.epsilon, dtype=compute.dtype, backend=compute.backend)
        return self.output(out), LayerCache(recurrent, ())
