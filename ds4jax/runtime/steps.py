"""The model's step, as pure functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.experts.batching import vmap_as_batch
from ds4jax.experts.pool import Layer, Pool
from ds4jax.models.base import Batch, LayerCache, Model, Routes

type Carry = Any  # what passes between layers: a pytree of [batch, tokens, ...]
type Pools = tuple[Pool, ...]
type Caches = tuple[LayerCache, ...]
PART_ENDS = (5, 11, 23)  # in layers. Each part takes the GPU about as long as the host needs to hand over the next


class State(NamedTuple):
    positions: Int32[Array, " batch"]
    layers: Caches


class Tap(NamedTuple):
    """What a drafter reads of a layer's output."""

    layer: int
    read: Callable[[Carry], Any] = lambda carry: carry


def carry_shapes(for_a_token: Any, shape: tuple[int, ...], **placing: Any) -> Carry:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*shape, *x.shape), x.dtype, **placing), for_a_token)


def layers_of(model: Model, pools: Sequence[Pool]) -> list[tuple[int, int, int]]:
    """For each of a stage's blocks: its layer, and the places of its pool and of its `kv` among the stage's."""
    pool_of = {layer: index for index, pool in enumerate(pools) for layer in pool.layers}
    owners = model.owners or range(max(pool_of) + 1)
    return [(layer, pool_of[layer], owners[layer] - min(pool_of)) for layer in sorted(pool_of)]


def cache_of(caches: Sequence[LayerCache], place: int, owner: int) -> LayerCache:
    return LayerCache(caches[place].recurrent, caches[owner].kv)


def put_cache(caches: list[LayerCache], place: int, owner: int, new: LayerCache) -> None:
    """The reverse of `cache_of`."""
    caches[owner] = LayerCache(caches[owner].recurrent, new.kv)
    caches[place] = LayerCache(new.recurrent, caches[place].kv)


def _chosen(routes: Routes, batch: Batch) -> Int32[Array, "tokens active"]:
    return jnp.where(batch.valid[..., None], routes.experts, -1).reshape(-1, routes.experts.shape[-1])


def run_block(
    block: Any, pool: Pool, cache: LayerCache, carry: Carry, batch: Batch, layer: Layer
) -> tuple[Pool | None, LayerCache, Carry, Float[Array, "batch tokens embed"]]:
    """Returns the pool only if it can change; and last, what the experts were given."""
    given = []

    def experts(x: Array, routes: Routes, limit: float) -> Array:
        nonlocal pool
        given.append(x)
        # Leaving a lone token out of a resident pool would save less than its launch costs.
        chosen = _chosen(routes, batch) if pool.cache or batch.tokens.size > 1 else routes.experts[0]
        pool, out = pool.run(layer, pool.rounded(x).reshape(len(chosen), -1), chosen, limit)
        out = out.reshape(*routes.experts.shape, -1)
        # Plain additions, unlike a reduction, fuse into whatever reads the result.
        total = sum(routes.weights[..., i, None] * out[:, :, i] for i in range(chosen.shape[1]))
        return jnp.where(batch.valid[..., None], total, 0)

    carry, cache = block(carry, cache, batch, experts)
    return pool if pool.cache else None, cache, carry, given[0]


def _prefetch(block: Any, pool: Pool, x: Array, batch: Batch, layer: Layer, tally: Array) -> Pool:
    """A layer's router, given the input of the one before, is a fair guess; and exact where routes go by token."""
    guess = jax.lax.collapse(block.route(x, batch.tokens).experts, 0, 2)
    return pool.prefetch(layer, guess, batch.valid.ravel(), tally)


def _end_part(x: Array) -> Array:
    """Ends a command buffer, as any callback does. A GPU starts on one only when the host has handed all of it over."""
    return buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(x.shape, x.dtype), input_output_aliases={0: 0})(x)


def run_model(
    model: Model,
    pools: Pools,
    caches: Caches,
    batch: Batch,
    handed: Carry | None = None,
    *,
    taps: Sequence[Tap] = (),
    prefetch: bool = False,
    in_parts: bool = False,
) -> tuple[Carry, list[Carry], Pools, Caches]:
    """All but the head. Returns the last layer's output, and then what the `taps` read.

    `handed` is the output of the stage before, if `model` holds only some later layers. Prefetching pays only in a
    program whose launches may overlap, and `in_parts` only in one that waits for the host in an early layer.
    """
    # Traced once for each kind of layer. JAX's caches would keep a lasting function's pools, and their RAM, alive.
    run, guess = (jax.jit(functools.partial(function)) for function in (run_block, _prefetch))
    carry, outputs = model.embed(batch) if handed is None else handed, {}
    new_pools, new_caches, x, before = list(pools), list(caches), None, None
    for place, (block, (layer, index, owner)) in enumerate(zip(model.blocks, layers_of(model, pools), strict=True)):
        pool = new_pools[index]
        if prefetch and x is not None and not pool.calls_back:
            assert before and before.cache
            pool = guess(block, pool, x, batch, pool.layer(layer), before.cache.tally)
        changed, cache, carry, x = run(block, pool, cache_of(new_caches, place, owner), carry, batch, pool.layer(layer))
        put_cache(new_caches, place, owner, cache)
        new_pools[index] = before = changed or pool
        outputs[layer] = carry
        if in_parts and len(outputs) in PART_ENDS:
            carry = jax.tree.map(_end_part, carry)
    return carry, [read(outputs[layer]) for layer, read in taps], tuple(new_pools), tuple(new_caches)


def _step(shared: tuple[Model, Pools], rows: tuple[State, Array, Array]) -> tuple[Pools, tuple[Array, State]]:
    (model, pools), (state, tokens, lengths) = shared, rows
    carry, _, pools, caches = run_model(model, pools, state.layers, Batch(tokens, state.positions, lengths))
    last = jax.tree.map(lambda x: x[jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0)][:, None], carry)
    return pools, (model.head(last)[:, 0], State(state.positions + lengths, caches))


def step(
    model: Model, pools: Pools, state: State, tokens: Int32[Array, "batch tokens"], lengths: Int32[Array, " batch"]
) -> tuple[Float32[Array, "batch vocab"], Pools, State]:
    """Appends the first `lengths` tokens to each sequence, and returns the logits after the last of them.

    One token is a decode step and more are a prefill step. Ids must be in the vocabulary, and a sequence must stay
    within the context. Donate a streaming pool, and go on with the one returned: otherwise it is copied.
    """
    run = vmap_as_batch(_step) if any(pool.cache for pool in pools) else _step
    pools, (logits, state) = run((model, pools), (state, tokens, lengths))
    return logits, pools, state
