"""Running a step a layer at a time."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future

import jax
import numpy as np

from ds4jax.experts.pool import Pool
from ds4jax.experts.prefetcher import Prefetcher
from ds4jax.models.base import Batch, LayerCache
from ds4jax.runtime import programs, steps
from ds4jax.runtime.faults import raise_first_fault
from ds4jax.runtime.steps import Hidden, State
from pallas_kernels.checker import Checker
from pallas_kernels.operation import checking

Shape = tuple[int, ...]  # of a step's tokens


class Layers:
    """Those of one kind share a program, which is called for each in turn: that compiles several times faster than
    the whole model. Updates `pools` in place.
    """

    def __init__(self, pools: list[Pool], device: jax.Device, token_shape: Shape) -> None:
        """`token_shape` is that of one token's hidden state."""
        self._pools, self._first, self._token_shape = pools, steps.first_layer(pools), token_shape
        self._like = functools.partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device))
        self.blocks: list[programs.Flat] = []
        # A function of its own, so that its programs go when this does.
        self._run_block = programs.program(
            lambda *args: steps.run_block(*args)[:3],
            donate_argnums=(1, 2, 3) if any(pool.cache for pool in pools) else (2, 3),
        )

    def start_afresh(self, checker: Checker | None) -> None:
        self._checker = checker
        self._compiled: dict[Shape, list[Future[jax.stages.Compiled]]] = {}

    def compile(self, state: State, shape: Shape) -> list[Future[jax.stages.Compiled]]:
        """Starts to, side by side. Returns each layer's program."""
        if shape not in self._compiled:
            hidden = self._like((*shape, *self._token_shape), np.float32)
            chunk = Batch(*(self._like(axes, np.int32) for axes in (shape, shape[:1], shape[:1])))  # type: ignore
            kinds, by_layer = {}, []
            for layer, (block, layer_state) in enumerate(zip(self.blocks, state.layers, strict=True), self._first):
                pool = self._pools[index := steps.pool_index(self._pools, layer)]
                if (kind := (index, block.structure, *(leaf.shape for leaf in block.leaves))) not in kinds:
                    with checking(self._checker):
                        lowered = self._run_block.lower(block, pool, layer_state, hidden, chunk, np.int32(layer))
                    kinds[kind] = programs.compilers.submit(lowered.compile)
                by_layer.append(kinds[kind])
            self._compiled[shape] = by_layer
        return self._compiled[shape]

    def run(
        self, state: State, shape: Shape, begin: Callable[[], tuple[Hidden, Batch, jax.Array]], *, loads_ahead: bool
    ) -> tuple[Hidden, State]:
        """If it `loads_ahead`, each layer's experts are loaded while the layer before it runs."""
        compiled = [program.result() for program in self.compile(state, shape)]
        loads_ahead = loads_ahead and Prefetcher.has_work(self._pools)
        with contextlib.closing(Prefetcher(self._pools)) if loads_ahead else contextlib.nullcontext() as prefetcher:
            (hidden, chunk, ends), layers = begin(), []
            if self._checker:
                raise_first_fault(self._checker, "the embedding", hidden, chunk)
            for layer, (program, layer_state) in enumerate(zip(compiled, state.layers, strict=True), self._first):
                if prefetcher:
                    prefetcher.deliver(layer)
                layer_state, hidden = self.run_one(program, layer, layer_state, hidden, chunk)
                layers.append(layer_state)
            return hidden, State(ends, tuple(layers))

    def run_one(
        self, program: jax.stages.Compiled, layer: int, state: LayerCache, hidden: Hidden, chunk: Batch
    ) -> tuple[LayerCache, Hidden]:
        pool = self._pools[index := steps.pool_index(self._pools, layer)]
        changed, state, hidden = program(self.blocks[layer - self._first], pool, state, hidden, chunk, np.int32(layer))
        self._pools[index] = changed or pool
        if self._checker:
            raise_first_fault(self._checker, f"layer {layer}", hidden, chunk)
        return state, hidden
