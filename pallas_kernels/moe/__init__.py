"""MoE dispatch: each token through the experts that it chose, read from their slots in a pool."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels import Backend
from pallas_kernels.gradients import differentiable
from pallas_kernels.moe import cpu, gpu, gradient, reference
from pallas_kernels.moe.gradient import pull_back_pairs
from pallas_kernels.moe.grouping import rows_of
from pallas_kernels.operation import operation
from pallas_kernels.quant import ExpertLayout


@differentiable(gradient.run_experts)
@operation("layout", "limit", "experts")
def run_experts(
    x: Float[Array, "tokens embed"],
    pool: Int32[Array, "slots record"],
    slots: Int32[Array, "tokens active"],
    first: Int32[Array, ""] | None = None,  # the pool's row that is slot 0
    *,
    layout: ExpertLayout,
    limit: float,
    experts: int,
    backend: Backend,
) -> Float[Array, "tokens active embed"]:
    """Returns `down · (silu(min(gate · x, limit)) ⊙ clip(up · x, −limit, limit))` for each token and slot.

    Each matrix is multiplied by its scale, if the layout has them.

    `slots` has at most `experts` different entries, besides −1. A pair with −1 is skipped and its output is
    undefined. Beyond rounding, a pair's output does not depend on the other pairs. No other slot is read.
    """
    if backend == "gpu":  # which in decode saves the launch that adds
        out = gpu.run_experts(x, pool, slots, jnp.int32(0) if first is None else first, layout, limit, experts)
    else:
        run = (cpu if backend == "cpu" else reference).run_experts
        out = run(x, pool, rows_of(slots, first), layout, limit, experts)
    return out.reshape(*slots.shape, -1)
