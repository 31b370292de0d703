"""The model's step, as pure functions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.experts.pool import Pool
from ds4jax.models.base import Batch, LayerCache, Model, Routes
from pallas_kernels import turned_off

Hidden = Float32[Array, "batch tokens ..."]
Logits = Float32[Array, "batch vocab"]
Pools = tuple[Pool, ...]

PART_ENDS = (5, 11, 23)  # in layers. Each part takes the GPU about as long as the host needs to hand over the next


class State(NamedTuple):
    positions: Int32[Array, " batch"]
    layers: tuple[LayerCache, ...]


def begin(embed: Any, tokens: Array, starts: Array, lengths: Array) -> tuple[Hidden, Batch, Array]:
    return embed(batch := Batch(tokens, starts, lengths)), batch, starts + lengths


def resume(tokens: Array, starts: Array, lengths: Array) -> tuple[Batch, Array]:
    """In place of `begin`, on a card that is handed its hidden state."""
    return Batch(tokens, starts, lengths), starts + lengths


def first_layer(pools: Pools | list[Pool]) -> int:
    """Not 0, if they are those of a later card."""
    return min(pool.layers[0] for pool in pools)


def pool_index(pools: Pools | list[Pool], layer: int) -> int:
    return next(index for index, pool in enumerate(pools) if layer in pool.layers)


def _chosen(routes: Routes, chunk: Batch) -> Int32[Array, "tokens active"]:
    return jnp.where(chunk.valid[..., None], routes.experts, -1).reshape(-1, routes.experts.shape[-1])


def run_block(
    block: Any, pool: Pool, state: LayerCache, hidden: Hidden, chunk: Batch, layer: Array
) -> tuple[Pool | None, LayerCache, Hidden, Float[Array, "batch tokens embed"]]:
    """Returns the pool only if it can change; and last, what the experts were given."""
    given = []

    def experts(x: Array, routes: Routes, limit: float) -> Array:
        nonlocal pool
        given.append(x)
        chosen = _chosen(routes, chunk)
        x = x if "moe" in turned_off(pool.backend) else x.astype(jnp.bfloat16)
        pool, out = pool.run(layer, x.reshape(len(chosen), -1), chosen, limit)
        out = out.reshape(*routes.experts.shape, -1)
        # Plain additions, unlike a reduction, fuse into whatever reads the result.
        total = sum(routes.weights[..., i, None] * out[:, :, i] for i in range(chosen.shape[1]))
        return jnp.where(chunk.valid[..., None], total, 0)

    hidden, state = block(hidden, state, chunk, experts)
    return pool if pool.cache else None, state, hidden, given[0]


def _prefetch(block: Any, pool: Pool, x: Array, chunk: Batch, layer: Array) -> Pool:
    """A layer's router, given the input of the one before, is a fair guess; and exact where routes go by token."""
    return pool.prefetch(layer, _chosen(block.route(x, chunk.tokens), chunk))


def _end_part(hidden: Hidden) -> Hidden:
    """Ends a command buffer, as any callback does. A GPU starts on one only when the host has handed all of it over."""
    like = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
    return buffer_callback(lambda *_: None, like, input_output_aliases={0: 0})(hidden)


def run_model(
    model: Model,
    pools: Pools,
    state: State,
    tokens: Array,
    lengths: Array,
    handed: Hidden | None = None,
    *,
    prefetch: bool = False,
    in_parts: bool = False,
) -> tuple[Hidden, Pools, State]:
    """All but the head. Prefetching pays only in a program whose launches may overlap, and `in_parts` only in one that
    waits for the host in an early layer.

    `handed` is the output of the card before, if `model` holds only some later layers.
    """
    # Traced once for each kind of layer. JAX's caches would keep a lasting function's pools, and their RAM, alive.
    run, guess = (jax.jit(functools.partial(function)) for function in (run_block, _prefetch))
    hidden, chunk, ends = begin(model.embed if handed is None else lambda _: handed, tokens, state.positions, lengths)
    updated, layers, x = list(pools), [], None
    for layer, (block, layer_state) in enumerate(zip(model.blocks, state.layers, strict=True), first_layer(pools)):
        pool = updated[index := pool_index(pools, layer)]
        if prefetch and x is not None and not pool.calls_back:
            pool = guess(block, pool, x, chunk, np.int32(layer))
        changed, layer_state, hidden, x = run(block, pool, layer_state, hidden, chunk, np.int32(layer))
        updated[index] = changed or pool
        layers.append(layer_state)
        if in_parts and len(layers) in PART_ENDS:
            hidden = _end_part(hidden)
    return hidden, tuple(updated), State(ends, tuple(layers))


def last_logits(head: Any, hidden: Hidden, lengths: Array) -> Logits:
    return head(hidden[jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0)][:, None])[:, 0]


def step(
    model: Model, pools: Pools, state: State, tokens: Int32[Array, "batch tokens"], lengths: Int32[Array, " batch"]
) -> tuple[Logits, Pools, State]:
    """Appends the first `lengths` tokens to each sequence, and returns the logits after the last of them.

    One token is a decode step and more are a prefill step. Ids must be in the vocabulary, and a sequence must stay
    within the context. Donate a streaming pool, and go on with the one returned: otherwise it is copied.
    """
    hidden, pools, state = run_model(model, pools, state, tokens, lengths)
    return last_logits(model.head, hidden, lengths), pools, state
