"""The weighted sum of a layer's experts as a pure function, with a gradient.

It only reads the pool. What that lacks passes through temporary slots: once for the sum, and once for its gradient.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from ds4jax.experts.batching import vmap_as_batch
from ds4jax.experts.pool import Layer, Pool
from pallas_kernels.moe import pull_back_pairs, run_experts
from pallas_kernels.paging.directory import EMPTY, Directory

PASSING_BYTES = 512 << 20  # of the temporary slots, which are no more than the pool has

type Chosen = Int32[Array, "tokens active"]
type Compute = Callable[[Int32[Array, "slots record"], Chosen], Any]  # from slots to arrays of [tokens, active, ...]


def _where(slots: Chosen, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(slots >= 0, range(2, a.ndim)), a, b), new, old)


def _each_pair(pool: Pool, layer: Layer, chosen: Chosen, compute: Compute) -> Any:
    """0 where the choice is −1, and NaN where an expert could not be read."""
    row = layer.row
    held = pool.directory.slots[row, chosen] if pool.cache else row * pool.experts + chosen
    held = jnp.where(chosen >= 0, held, -1)
    out = compute(pool.words, held)
    if pool.cache:
        waiting = jnp.where(held < 0, chosen, -1)
        size = min(pool.experts, chosen.size, len(pool.words), max(1, PASSING_BYTES // pool.slot_bytes))
        empty = Directory.of(np.full(size, EMPTY, np.int32), np.zeros(pool.directory.uses.shape, np.float32))
        passing = dataclasses.replace(pool.with_directory(empty), words=jnp.zeros((size, pool.words.shape[1]), "int32"))

        def wave(_: Array, carry: tuple[Pool, Chosen, Any]) -> tuple[Pool, Chosen, Any]:
            passing, waiting, out = carry
            passing, slots = passing.page_in(row, waiting)
            return passing, jnp.where(slots >= 0, -1, waiting), _where(slots, compute(passing.words, slots), out)

        missing = jnp.count_nonzero(jnp.bincount(waiting.ravel() + 1, length=pool.experts + 1)[1:])
        out = lax.fori_loop(0, -(-missing // size), wave, (passing, waiting, _where(held, out, _like(out, np.nan))))[2]
    return _where(chosen, out, _like(out, 0))


def _like(tree: Any, value: float) -> Any:
    return jax.tree.map(lambda _: value, tree)


def _by_token(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of a pool, a layer and arrays of tokens. However many sequences there are side by side, under
    `jax.vmap` or on the devices of a mesh, the host serves one call, which fetches an expert once.
    """

    @vmap_as_batch
    def call(shared: tuple[Pool, Layer], arrays: Any) -> tuple[None, Any]:
        if not (shared[0].needs_host and (axes := jax.sharding.get_abstract_mesh().manual_axes)):
            return None, function(*shared, *arrays)
        run = functools.partial(function, *shared, *lax.all_gather(arrays, axes, tiled=True))
        out = lax.cond(lax.axis_index(axes) == 0, run, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(run)))
        return None, lax.psum_scatter(out, axes, tiled=True)

    return lambda pool, layer, *arrays: call((pool, layer), arrays)[1]


def _forward(limit: float, pool: Pool, layer: Layer, x: Array, chosen: Chosen, weights: Array) -> Array:
    options: Any = {"layout": layer.layout, "limit": limit, "experts": pool.experts, "backend": pool.backend}
    out = _each_pair(pool, layer, chosen, functools.partial(run_experts, pool.rounded(x), **options))
    return (weights[..., None] * out).sum(1)


def _backward(
    limit: float, pool: Pool, layer: Layer, x: Array, chosen: Chosen, weights: Array, cotangent: Array
) -> tuple[Array, Array]:
    options: Any = {"layout": layer.layout, "limit": limit, "experts": pool.experts}
    pull = functools.partial(pull_back_pairs, cotangent[:, None], pool.rounded(x), on_gpu=pool.on_gpu, **options)
    of_x, of_weights = _each_pair(pool, layer, chosen, pull)
    return (weights[..., None] * of_x).sum(1).astype(x.dtype), of_weights


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix_experts(
    limit: float,
    pool: Pool,
    layer: Layer,
    x: Float[Array, "tokens embed"],
    chosen: Chosen,
    weights: Float32[Array, "tokens active"],
) -> Float32[Array, "tokens embed"]:
    """A choice of −1 adds nothing. An expert that could not be read gives NaN."""
    return _by_token(functools.partial(_forward, limit))(pool, layer, x, chosen, weights)


def _pull(limit: float, operands: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
    of_x, of_weights = _by_token(functools.partial(_backward, limit))(*operands, cotangent)
    return None, None, of_x, None, of_weights


mix_experts.defvjp(lambda limit, *operands: (mix_experts(limit, *operands), operands), _pull)
