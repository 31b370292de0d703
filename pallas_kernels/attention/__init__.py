"""Windowed compressed attention: one key per token, shared by all heads, which is also the value."""

import jax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import Backend
from pallas_kernels.attention import gpu, reference


@jax.jit(static_argnames="backend")
def windowed_attention(
    queries: Float[Array, "batch tokens heads width"],
    sinks: Float32[Array, " heads"],
    recent: Float[Array, "batch window_and_tokens width"],
    recent_counts: Int32[Array, "batch tokens"],
    rows: Float[Array, "batch rows width"],
    row_counts: Int32[Array, "batch tokens"],
    selected: Int32[Array, "batch tokens top"] | None = None,
    *,
    backend: Backend,
) -> Float[Array, "batch tokens heads width"]:
    """Returns `Σ a·key / (exp(sink) + Σ a)`, with `a = exp(query · key / √width)`, over each token's keys.

    `recent` is the window before the chunk, then the chunk's own keys. A token sees the last `recent_counts` of them
    up to its own, at most a window's worth. It also sees its first `row_counts` rows, or those that its first
    `row_counts` entries of `selected` name. Nothing else affects its result, even if NaN.
    """
    run = {"reference": reference.windowed_attention, "gpu": gpu.windowed_attention}[backend]
    return run(queries, sinks, recent, recent_counts, rows, row_counts, selected)
