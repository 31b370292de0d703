"""One launch in place of some ninety. A token has two blocks: one mixes and norms, the other runs Sinkhorn."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import require_widths, simt
from pallas_kernels.hyper.reference import HyperConfig
from pallas_kernels.matmul import Partial
from pallas_kernels.simt import THREADS, WARPS, Registers


def _sinkhorn(logits: Registers, config: HyperConfig) -> Registers:
    def balance(mix: Registers, axis: int, epsilon: float = config.epsilon) -> Registers:
        factor = simt.reciprocal(mix.sum(axis) + epsilon)
        return mix * (factor[:, None] if axis else factor)

    mix = balance(simt.apply(jnp.exp, logits - logits.reduce(lax.max, 1)[:, None]), 1, 0.0) + config.epsilon
    return lax.fori_loop(1, config.sinkhorn_iterations, lambda _, mix: balance(balance(mix, 1), 0), balance(mix, 0))


def read_streams(
    streams: Array, projected: Partial, scale: Array, base: Array, norm: Array, config: HyperConfig, dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    tokens, n, embed = streams.shape
    require_widths("hyper", embed)
    if projected.shape[-1] > THREADS:
        raise ValueError(f"hyper-connection: {n} streams are too many")
    width = np.gcd(embed // THREADS, 4).item()
    offsets = np.arange(0, embed, THREADS * width)

    def body(block: Array, streams_gmem: jax.Ref, projected: Partial, *refs: jax.Ref) -> None:
        scale_gmem, base_gmem, norm_gmem, x_gmem, weights_gmem, totals_smem, projected_smem = refs
        me, token = simt.thread(), lax.div(block, 2)

        def inverse_rms(x: Registers, size: int) -> Registers:
            squares = simt.block_sum((x * x).reshape(-1).sum(0), totals_smem)
            return simt.apply(lax.rsqrt, squares * (1 / size) + config.norm_epsilon)

        def start(mixes: np.ndarray) -> tuple[Registers, Registers]:
            """The streams, and the logits of these mixes."""
            mine = projected.load(token, simt.minimum(me.id, projected.shape[-1] - 1))
            scales, bias = simt.load(scale_gmem, 0, 0, np.minimum(mixes // n, 2)), simt.load(base_gmem, 0, 0, mixes)
            values = simt.load(streams_gmem, token, me.id * width, np.arange(n)[:, None] * embed + offsets, width=width)
            simt.store(projected_smem, 0, me.id, mine)
            factor = inverse_rms(values, n * embed)  # its barriers also publish that store
            return values, (simt.load(projected_smem, 0, 0, mixes) * scales * factor + bias)[:, 0]

        @pl.when(lax.rem(block, 2) == 0)
        def _() -> None:
            gain = simt.load(norm_gmem, 0, me.id * width, offsets, width=width)
            values, logits = start(np.arange(n))
            x = ((simt.sigmoid(logits) + config.epsilon)[:, None, None] * values).sum(0)
            simt.store(x_gmem, token, me.id * width, x * gain * inverse_rms(x, embed), offsets)

        @pl.when(lax.rem(block, 2) == 1)
        def _() -> None:
            _, logits = start(np.arange(n, 2 * n + n * n))
            post, mix = 2.0 * simt.sigmoid(logits[:n]), _sinkhorn(logits[n:].reshape(n, n), config)
            simt.store(weights_gmem, token, 0, post[:, None], np.arange(n), mask=me.id.equals(0))
            simt.store(weights_gmem, token, n, mix.reshape(-1, 1), np.arange(n * n), mask=me.id.equals(0))

    operands = streams.reshape(tokens, -1), projected, scale[None], base[None], norm[None]
    out = jax.ShapeDtypeStruct((tokens, embed), dtype), jax.ShapeDtypeStruct((tokens, n + n * n), jnp.float32)
    scratch = simt.shared(1, WARPS, jnp.float32), simt.shared(1, THREADS, jnp.float32)
    ((x, weights),) = simt.run(simt.Job("read_streams", 2 * tokens, body, operands, out, scratch))
    return x, weights[:, :n], weights[:, n:].reshape(tokens, n, n)
