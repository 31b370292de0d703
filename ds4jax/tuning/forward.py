"""The whole model as a pure function of whole sequences, with no cache to keep."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Int, Int32

from converters import Ds4jaxError
from ds4jax.checks import one_of, token_ids
from ds4jax.experts.mixture import mix_experts
from ds4jax.experts.pool import Layer, Pool
from ds4jax.models.base import Batch, Embeddings, LayerCache, Model, Routes, checked_model, tree_bytes
from ds4jax.runtime.steps import Carry, Pools, cache_of, layers_of, put_cache

CAPTURES = "hidden", "routes"
KEPT_BYTES = 2 << 30  # of blocks' inputs. Past this, a gradient keeps only some, and computes the others again
SOWN = nnx.Intermediate, nnx.Perturbation

# Running a block again then needs no expert.
_keeping_experts = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("experts"))


class Output(NamedTuple):
    logits: Float32[Array, "batch tokens vocab"]
    hidden: tuple[Carry, ...] | None  # after each layer
    routes: tuple[Routes, ...] | None


class Inputs(NamedTuple):
    tokens: Int32[Array, "batch tokens"]
    valid: Bool[Array, "batch tokens"]
    embeddings: Float32[Array, "batch tokens embed"] | None = None

    @property
    def batch(self) -> Batch:
        """Only the experts skip padding. Other operations leave its output undefined, and NaN would spoil gradients."""
        (count, width), values = self.tokens.shape, self.embeddings
        given = None if values is None else Embeddings(values, self.valid)
        tokens, starts = jnp.where(self.valid, self.tokens, 0), jnp.zeros(count, jnp.int32)
        return Batch(tokens, starts, starts + width, embeddings=given)


def _sown(module: nnx.Module) -> nnx.State:
    """A transformation works on a copy of the module, so what was sown in there must be handed out."""
    return nnx.state(module, nnx.Any(*SOWN))


def _keep(module: Any, sown: nnx.State) -> None:
    if sown:
        nnx.update(module, sown)


@jax.jit
def _embed(embed: Any, inputs: Inputs) -> tuple[Carry, nnx.State]:
    return embed(inputs.batch), _sown(embed)


@jax.jit
def _head(head: Any, carry: Carry) -> tuple[Array, nnx.State]:
    return head(carry), _sown(head)


@jax.jit
@_keeping_experts
def _block(
    block: Any, pool: Pool, layer: Layer, cache: LayerCache, carry: Carry, inputs: Inputs
) -> tuple[Carry, LayerCache, Routes, nnx.State]:
    """Layers of one kind share its trace; and outside `jax.jit`, its programs."""
    taken = []

    def experts(x: Array, routes: Routes, limit: float) -> Array:
        taken.append(Routes(jnp.where(inputs.valid[..., None], routes.experts, -1), routes.weights))
        out = mix_experts(limit, pool, layer, *(y.reshape(-1, y.shape[-1]) for y in (x, *taken[0])))
        return checkpoint_name(out.reshape(x.shape), "experts")

    carry, cache = block(carry, cache, inputs.batch, experts)
    return carry, cache, taken[0], _sown(block)


def _blocks(
    places: tuple[tuple[int, int, int], ...],
    capture: tuple[str, ...],
    blocks: list[Any],
    pools: Pools,
    caches: list[LayerCache],
    carry: Carry,
    inputs: Inputs,
) -> tuple[Carry, list[LayerCache], list[tuple[Carry, Routes | None, nnx.State]]]:
    captured, caches = [], list(caches)
    for block, (layer, index, owner) in zip(blocks, places, strict=True):
        cache = cache_of(caches, layer, owner)
        carry, cache, routes, sown = _block(block, pools[index], pools[index].layer(layer), cache, carry, inputs)
        put_cache(caches, layer, owner, cache)
        captured.append((carry if "hidden" in capture else None, routes if "routes" in capture else None, sown))
    return carry, caches, captured


_blocks_again = _keeping_experts(_blocks, static_argnums=(0, 1))


def group_size(layers: int, carry_bytes: int) -> int:
    """A gradient keeps the input of one block in so many."""
    return 1 if layers * carry_bytes <= KEPT_BYTES else math.isqrt(layers)


def run_blocks(
    model: Model, pools: Pools, inputs: Inputs, capture: tuple[str, ...] = ()
) -> tuple[Carry, tuple[Carry, ...] | None, tuple[Routes, ...] | None]:
    """All but the head. Returns the last layer's output, and what was captured."""
    compute = dataclasses.replace(model.blueprint.compute, kv=None)  # rounding to 8 bits has no gradient
    shapes = model.footprint(model.blueprint.keys, compute, *inputs.tokens.shape).state
    carry, sown = _embed(model.embed, inputs)
    _keep(model.embed, sown)
    places, blocks = layers_of(model, pools), list(model.blocks)
    caches, captured = [LayerCache((), ())] * len(blocks), list[Any]()
    size = group_size(len(blocks), tree_bytes(carry))
    for first in range(0, len(blocks), size):
        group = tuple(places[first : first + size])
        caches[first : first + size] = jax.tree.map(jnp.zeros_like, shapes[first : first + size])
        run = _blocks_again if size > 1 else _blocks
        carry, caches, more = run(group, capture, blocks[first : first + size], pools, caches, carry, inputs)
        shared = model.owners[first + size :]
        caches = [LayerCache((), cache.kv if layer in shared else ()) for layer, cache in enumerate(caches)]
        captured += more
    hidden, routes, sown_in_blocks = zip(*captured, strict=True)
    for block, sown in zip(blocks, sown_in_blocks, strict=True):
        _keep(block, sown)
    return carry, hidden if "hidden" in capture else None, routes if "routes" in capture else None


def _forward(model: Model, pools: Pools, inputs: Inputs, capture: tuple[str, ...]) -> Output:
    carry, hidden, routes = run_blocks(model, pools, inputs, capture)
    logits, sown = _head(model.head, carry)
    _keep(model.head, sown)
    return Output(logits, hidden, routes)


@jax.jit(static_argnames=("capture", "sharding"))
def _on_mesh(
    model: Model, pools: Pools, inputs: Inputs, capture: tuple[str, ...], sharding: jax.NamedSharding
) -> tuple[Output, nnx.State]:
    """Each device runs the whole model on its own sequences."""

    def run(model: Model, pools: Pools, inputs: Inputs) -> tuple[Output, nnx.State]:
        return _forward(model, pools, inputs, capture), _sown(model)

    specs: Any = {"in_specs": (jax.P(), jax.P(), sharding.spec), "out_specs": sharding.spec}
    return jax.shard_map(run, mesh=sharding.mesh, check_vma=False, **specs)(model, pools, jax.reshard(inputs, sharding))


def _array(name: str, value: Any, kind: type, shape: tuple[int | None, ...], what: str) -> Any:
    """A NumPy array, unless it is JAX's."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    fits = array.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, array.shape, strict=True))
    if not (fits and array.size and jnp.issubdtype(array.dtype, kind)):
        raise Ds4jaxError(f"{name} must be {what}, not an array of {array.dtype} with the shape {array.shape}")
    return array


def _checked_inputs(model: Model, tokens: Any, lengths: Any, embeddings: Any) -> Inputs:
    keys = model.blueprint.keys
    tokens = _array("tokens", tokens, jnp.integer, (None, None), "whole numbers of the shape [batch, tokens]")
    count, width = tokens.shape
    if width > keys["context_length"]:
        raise Ds4jaxError(f"a sequence of {width:,} tokens is longer than the model's {keys['context_length']:,}")
    lengths = np.full(count, width) if lengths is None else lengths
    lengths = _array("lengths", lengths, jnp.integer, (count,), f"{count} whole numbers, one for each sequence")
    if isinstance(lengths, np.ndarray) and not 0 <= lengths.min() <= lengths.max() <= width:
        raise Ds4jaxError(f"lengths must be from 0 to {width:,}, not {lengths.tolist()}")
    valid = lengths[:, None] > np.arange(width)
    if isinstance(tokens, np.ndarray) and isinstance(valid, np.ndarray):
        token_ids((tokens * valid).ravel(), keys["vocab_size"])
    if embeddings is not None:
        shape = count, width, keys["embedding_length"]
        embeddings = _array("embeddings", embeddings, jnp.floating, shape, f"floats of the shape {shape}")
    return Inputs(tokens.astype(np.int32), valid, None if embeddings is None else embeddings.astype(np.float32))


def forward(
    model: Model,
    pools: Pools,
    tokens: Int[Array | np.ndarray, "batch tokens"],
    lengths: Int[Array | np.ndarray, " batch"] | None = None,
    *,
    embeddings: Float[Array, "batch tokens embed"] | None = None,
    capture: str | Sequence[str] = (),
) -> Output:
    """The logits after each token of whole sequences. It works under `jax.jit`, `grad` and `vmap`, and on a mesh.

    Args:
        lengths: The tokens past these are padding: they change no other token's results, and theirs mean nothing.
        embeddings: They stand in for the embedding table's rows. Some routers and tables still read the tokens.
        capture: "hidden" for each layer's output, and "routes" for its experts and their weights.
    """
    inputs = _checked_inputs(checked_model(model), tokens, lengths, embeddings)
    names = capture if isinstance(capture, list | tuple | set) else [capture]
    capture = tuple(sorted({one_of("capture", name, CAPTURES) for name in names}))
    is_pools = isinstance(pools, list | tuple) and all(isinstance(pool, Pool) for pool in pools)
    if not is_pools or sum(len(pool.layers) for pool in pools) != len(model.blocks):
        raise Ds4jaxError("pools must be those of the model's engine")
    if any(pool.lost for pool in pools if not isinstance(pool.words, jax.core.Tracer)):
        raise Ds4jaxError("the engine has replaced these pools, as it does whenever it runs: read engine.pools again")
    sharding = jax.typeof(inputs.tokens).sharding
    if not sharding.mesh.explicit_axes:
        return _forward(model, tuple(pools), inputs, capture)
    if not jax.typeof(pools[0].words).sharding.mesh.explicit_axes:
        raise Ds4jaxError("the tokens are on a mesh, so put the model and the pools there too, with jax.device_put")
    out, sown = _on_mesh(model, tuple(pools), inputs, capture, sharding.update(spec=jax.P(sharding.spec[0])))
    _keep(model, sown)
    return out
