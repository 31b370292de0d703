"""Windowed compressed attention: one key per token, shared by all heads, which is also the value."""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import Backend
from pallas_kernels.attention import gpu, reference
from pallas_kernels.operation import operation
from pallas_kernels.rotary import Frequencies
from pallas_kernels.rows import Rows, Slots


@operation("window", "frequencies", "epsilon")
def windowed_attention(
    queries: Float[Array, "batch tokens heads width"],
    sinks: Float32[Array, " heads"],
    recent: Float[Array, "rings size width"],
    positions: Int32[Array, "batch tokens"],
    rows: Rows,  # [slots, rows, width]
    row_counts: Int32[Array, "batch tokens"],
    selected: Int32[Array, "batch tokens top"] | None = None,
    recent_slots: Slots = None,
    row_slots: Slots = None,
    rope_positions: Int32[Array, "batch tokens"] | None = None,  # p, if that is not `positions`
    *,
    window: int,
    frequencies: Frequencies,
    epsilon: float,
    backend: Backend,
) -> Float[Array, "batch tokens heads width"]:
    """Returns `rope(Σ a·key / (exp(sink) + Σ a), −p)`, with `a = exp(rope(rms(query), p) · key / √width)`.

    `recent` is a ring: position p has row `p mod size`. A token sees the last `window` positions up to its own; at
    position −1, none. It also sees its first `row_counts` rows, or those that its first `row_counts` entries of
    `selected` name. Nothing else affects its result, even if NaN.
    """
    run = (gpu if backend == "gpu" else reference).windowed_attention
    operands = queries, sinks, recent, positions, rows, row_counts, selected, recent_slots, row_slots
    return run(*operands, positions if rope_positions is None else rope_positions, window, frequencies, epsilon)
