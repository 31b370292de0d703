"""Running a step a layer at a time."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from ds4jax.experts.pool import Layer, Pool
from ds4jax.experts.prefetcher import Prefetcher
from ds4jax.memory import plan
from ds4jax.models.base import Batch, LayerCache, Model, Routes, places
from ds4jax.runtime import programs, steps
from ds4jax.runtime.faults import raise_first_fault
from ds4jax.runtime.steps import Caches, Carry, Tap
from pallas_kernels.checker import Checker
from pallas_kernels.operation import checking


def shapes_of(*trees: Any) -> Any:
    """What tells one program of a function from another."""
    leaves, tree = jax.tree.flatten(trees)
    return tree, *map(np.shape, leaves)


_part = jax.jit(Batch.part, static_argnums=2)
# It reuses the last part's memory, if that has the size. New ones would leave no gap for a layer's scratch.
_take = jax.jit(lambda _, *where: places(*where), donate_argnums=0, static_argnums=3, keep_unused=True)


@jax.jit(donate_argnums=0)
def _put(carry: Carry, first: int, part: Carry) -> Carry:
    return jax.tree.map(lambda x, own: lax.dynamic_update_slice_in_dim(x, own, first, 1), carry, part)


def sub_chunks(batch: Batch) -> dict[int, Batch]:
    """By their first tokens' places, for a batch on the device. A short chunk is its own sub-chunk."""
    batch, size, step = batch._replace(embeddings=None), batch.tokens.shape[1], plan.SUB_CHUNK
    if size <= step:
        return {0: batch}
    return {first: _part(batch, first, min(step, size - first)) for first in range(0, size, step)}


def _run_block(
    block: Any, pool: Pool, cache: LayerCache, carry: Carry, batch: Batch, layer: Layer, *, tells: bool
) -> tuple[Pool | None, LayerCache, Carry, Int32[Array, " active"] | None]:
    """If it `tells`, it ends with the experts that the batch's first token chose."""
    chosen = []

    def watched(carry: Carry, cache: LayerCache, batch: Batch, experts: Any) -> Any:
        def noting(x: Array, routes: Routes, limit: float) -> Array:
            chosen.append(routes.experts[batch.valid[:, 0].argmax(), 0])
            return experts(x, routes, limit)

        return block(carry, cache, batch, noting)

    changed, cache, carry, _ = steps.run_block(watched if tells else block, pool, cache, carry, batch, layer)
    return changed, cache, carry, chosen[0] if tells else None


class Layers:
    """Those of one kind share a program, which is called for each in turn: that compiles several times faster than
    the whole model. Updates `pools` in place.
    """

    def __init__(self, model: Model, pools: list[Pool], carry: Any, checker: Checker | None) -> None:
        """`carry` has the shapes of one token's."""
        # A pool that streams counts its experts' uses itself, and on a GPU telling would cost each layer a launch.
        tells = all(not pool.cache and next(iter(pool.words.devices())).platform == "cpu" for pool in pools)
        self.chosen: dict[int, Int32[Array, " active"]] = {}  # by layer: a recent token's experts, if it tells
        self._pools, self._carry, self._checker = pools, carry, checker
        self._embed, *blocks = programs.flatten([model.embed, *model.blocks])
        self._layers = list(zip(blocks, steps.layers_of(model, pools), strict=True))
        self._numbers = [pools[index].layer(layer) for _, (layer, index, _) in self._layers]
        if tells:  # or every call would make an array of its own
            self._numbers = jax.device_put(self._numbers, *pools[0].words.devices())
        self._compiled: dict[Any, list[Future[jax.stages.Compiled]]] = {}
        # A function of its own, so that its programs go when this does.
        self._run_block = programs.program(
            lambda *args: _run_block(*args, tells=tells),
            donate_argnums=(1, 2, 3) if any(pool.cache for pool in pools) else (2, 3),
        )

    def compile(self, caches: Caches, batch: Batch) -> list[Future[jax.stages.Compiled]]:
        """Starts to, side by side. Returns each layer's program. `batch` is on the device."""
        if (key := shapes_of(batch, caches[0])) not in self._compiled:
            carry = steps.carry_shapes(self._carry, batch.tokens.shape, sharding=batch.tokens.sharding)
            kinds, by_layer = {}, []
            for place, (block, (_, index, owner)) in enumerate(self._layers):
                pool, cache = self._pools[index], steps.cache_of(caches, place, owner)
                if (kind := (index, shapes_of(block, cache, own := self._numbers[place]))) not in kinds:
                    operands = block, pool, cache, carry, batch, own
                    with checking(self._checker):
                        kinds[kind] = programs.start_compiling(self._run_block.lower(*operands).compile)
                by_layer.append(kinds[kind])
            self._compiled[key] = by_layer
        return self._compiled[key]

    def run(
        self, caches: Caches, batch: Batch, handed: Carry | None, taps: Sequence[Tap], *, depth: int, loads_ahead: bool
    ) -> tuple[Carry, list[Carry], Caches]:
        """As `run_model`, for the layers below `depth`.

        If it `loads_ahead`, each layer's experts are loaded while the layer before it runs. A layer takes all of a
        chunk's sub-chunks in turn, so they are loaded once for all of those.
        """
        parts, after, tapped, spare = sub_chunks(batch), list(caches), {}, dict[int, Carry]()
        if len(parts) > 1:  # a warm-up is all padding, and needs one of each size
            length, by_size = int(batch.lengths.max()), {part.tokens.shape: first for first, part in parts.items()}
            parts = {first: parts[first] for first in [x for x in parts if x < length] or by_size.values()}
        compiled = {first: [own.result() for own in self.compile(caches, part)] for first, part in parts.items()}
        loads_ahead = loads_ahead and Prefetcher.has_work(self._pools)
        loading: Any = contextlib.closing(Prefetcher(self._pools, depth)) if loads_ahead else contextlib.nullcontext()
        with loading as prefetcher:
            carry = programs.embed(self._embed, batch) if handed is None else handed
            if self._checker:
                raise_first_fault(self._checker, "the embedding", carry, batch)
            for place, (_, (layer, _, owner)) in enumerate(self._layers):
                if layer >= depth:
                    break
                if prefetcher:
                    prefetcher.deliver(layer)
                cache = steps.cache_of(after, place, owner)
                for first, part in parts.items():
                    whole = (size := part.tokens.shape[1]) == batch.tokens.shape[1]
                    own = carry if whole else _take(spare.pop(size, None), carry, first, size)
                    cache, own = self.run_one(compiled[first][place], place, cache, own, part)
                    carry, spare = (own, {}) if whole else (_put(carry, first, own), {size: own})
                steps.put_cache(after, place, owner, cache)
                for tap in (tap for tap in taps if tap.layer == layer):  # the next layer consumes its input
                    is_last = tap == Tap(layer) and place == len(self._layers) - 1
                    tapped[tap] = carry if is_last else programs.tapped(tap, carry)
            return carry, [tapped[tap] for tap in taps], tuple(after)

    def run_one(
        self, program: jax.stages.Compiled, place: int, cache: LayerCache, carry: Carry, batch: Batch
    ) -> tuple[LayerCache, Carry]:
        block, (layer, index, _) = self._layers[place]
        pool = self._pools[index]
        changed, cache, carry, chosen = program(block, pool, cache, carry, batch, self._numbers[place])
        if chosen is not None:
            self.chosen[layer] = chosen
        self._pools[index] = changed or pool
        if self._checker:
            raise_first_fault(self._checker, f"layer {layer}", carry, batch)
        return cache, carry
