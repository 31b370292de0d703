"""The residual streams, and the hyper-connections through which sublayers read and write them."""

import dataclasses
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, Float32

from ds4jax.models.base import Compute, Weights
from ds4jax.models.layers import Linear, RMSNorm
from pallas_kernels.matmul import Partial
from pallas_kernels.mixer import Written, mix_streams, write
from pallas_kernels.norm import inverse_rms

Streams = Float32[Array, "batch tokens streams embed"]
Hidden = Float[Array, "batch tokens embed"]
Output = Float32[Array, "batch tokens embed"] | Partial


class StreamNorm(RMSNorm):
    """Each stream is normed alone, and has weights of its own."""

    def __call__(self, x: Streams) -> Streams:
        return self.weight[...].reshape(x.shape[2:]) * (x * inverse_rms(x, self.epsilon))


class Write(NamedTuple):
    """Takes a sublayer's output into the streams."""

    streams: Streams
    shares: Float32[Array, "batch_by_tokens streams"] | None

    def of(self, y: Output) -> Written:
        assert self.shares is not None
        y = y if isinstance(y, Partial) else Partial.of(y)
        return Written(dataclasses.replace(y, shape=(y.tokens, y.shape[-1])), self.shares)

    def __call__(self, y: Output) -> Streams:
        return write(self.streams.reshape(-1, *self.streams.shape[2:]), self.of(y)).reshape(self.streams.shape)


class HyperConnection(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float, compute: Compute, *, writes: bool = True) -> None:
        self.norm, self.epsilon, self.compute = nnx.Param(weights.array(f"{name}_norm")), epsilon, compute
        self.down = Linear(weights, compute, f"{name}_down", *[f"{name}_inject"] * writes)
        self.up = Linear(weights, compute, f"{name}_up")

    @jax.named_scope("hyper_connection")
    def __call__(self, streams: Streams, written: Written | None = None) -> tuple[Hidden, Write]:
        """Returns a sublayer's input, and its way back. `written` is added first, in the same pass."""
        flat, compute = streams.reshape(-1, *streams.shape[2:]), self.compute
        weights = self.norm[...], self.down.matrices.get_value(), self.up.matrices.get_value()[0]
        flat, x, shares = mix_streams(
            flat, written, *weights, epsilon=self.epsilon, dtype=compute.dtype, backend=compute.backend
        )
        return x.reshape(*streams.shape[:2], -1), Write(flat.reshape(streams.shape), shares)
