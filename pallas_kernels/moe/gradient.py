"""Gradients with respect to the experts' input: a few tiles of pairs at a time, so that few experts are decoded."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gradients import dot
from pallas_kernels.moe.activation import activate, padded
from pallas_kernels.moe.grouping import group, rows_of
from pallas_kernels.quant import ExpertLayout, Part, decode

TILES = (8, 16, 32, 64, 128, 256)  # the first that holds an expert's mean share of the pairs
DECODED_BYTES = 256 << 20  # at once, on a GPU. A launch for each tile would take longer than its work


def pull_back_pairs(
    cotangent: Float[Array, "tokens #active embed"],
    x: Float[Array, "tokens embed"],
    pool: Int32[Array, "slots record"],
    slots: Int32[Array, "tokens active"],
    *,
    layout: ExpertLayout,
    limit: float,
    experts: int,
    on_gpu: bool,
) -> tuple[Float[Array, "tokens active embed"], Float32[Array, "tokens active"]]:
    """For each pair of `run_experts`: the cotangent of its input, and the product of its output with `cotangent`,
    which is the gradient of a weight on that output. Both are 0 where the slot is −1.
    """
    tokens, active = slots.shape
    tile = next((size for size in TILES if size * experts >= slots.size), TILES[-1])
    groups, places = group(slots.reshape(-1), tile=tile, experts=experts), jnp.arange(tile)
    used, expert_bytes = (groups.sizes > 0).sum(), x.itemsize * sum(part.rows * part.columns for part in layout.parts)
    at_once = min(groups.sizes.size, max(1, on_gpu * DECODED_BYTES // expert_bytes))

    def decoded(slot: Array, part: Part) -> Array:
        words = lax.dynamic_slice(pool, (slot, part.offset_words), (1, part.rows * part.row_words))
        return decode(words.reshape(part.rows, -1), part.format, part.columns).astype(x.dtype)

    def pull_tile(index: Array) -> tuple[Array, Array, Array]:
        slot, size = jnp.maximum(groups.slots[index], 0), jnp.where(index < used, groups.sizes[index], 0)
        pairs = jnp.where(places < size, groups.order[groups.starts[index] + places], slots.size)
        token, (gate, up, down) = jnp.minimum(pairs // active, tokens - 1), (decoded(slot, p) for p in layout.parts)
        hidden, pull = jax.vjp(
            lambda gated, raised: padded(activate(gated, raised, pool, slot[None], layout, limit), layout),
            dot("pe,he->ph", x[token], gate),
            dot("pe,he->ph", x[token], up),
        )
        of_hidden = dot("pe,eh->ph", cotangent[token, pairs % cotangent.shape[1]], down)
        of_gate, of_up = pull(of_hidden)
        of_x = (dot("ph,he->pe", of_gate, gate) + dot("ph,he->pe", of_up, up)).astype(x.dtype)
        return pairs, of_x, (of_hidden * hidden).sum(1)

    def run_tiles(turn: Array, done: tuple[Array, ...]) -> tuple[Array, ...]:
        pairs, *pulled = jax.vmap(pull_tile)(turn * at_once + jnp.arange(at_once)) if at_once > 1 else pull_tile(turn)
        return tuple(old.at[pairs].set(new, mode="drop") for old, new in zip(done, pulled, strict=True))

    zeros = jnp.zeros((slots.size, x.shape[1]), x.dtype), jnp.zeros(slots.size, jnp.float32)
    of_x, products = lax.fori_loop(0, -(-used // at_once), run_tiles, zeros)
    return of_x.reshape(tokens, active, -1), products.reshape(slots.shape)


def run_experts(
    cotangent: Array, result: Array, *, x: Array, first: Array | None, backend: str, **arguments: Any
) -> dict[str, Any]:
    on_gpu, arguments["slots"] = backend == "gpu", rows_of(arguments["slots"], first)
    of_x, _ = pull_back_pairs(cotangent, x.astype(jnp.bfloat16) if on_gpu else x, on_gpu=on_gpu, **arguments)
    return {"x": of_x.sum(1, dtype=jnp.float32).astype(x.dtype)}
