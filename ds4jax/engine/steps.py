"""The model's step as a pure function, and the programs that are compiled from it."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from ds4jax.experts.pager import Contents
from ds4jax.experts.pool import Pool
from ds4jax.models.base import Chunk, LayerState, Model, Routes

Hidden = Float32[Array, "batch tokens ..."]
Logits = Float32[Array, "batch vocab"]
Pools = tuple[Pool, ...]

# The few products left to XLA suit cuBLAS's defaults. Tuning them would take most of the compile time.
_program = functools.partial(
    jax.jit, compiler_options={"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
)


class State(NamedTuple):
    positions: Int32[Array, " batch"]
    layers: tuple[LayerState, ...]


def _begin(embed: Any, tokens: Array, starts: Array, lengths: Array) -> tuple[Hidden, Chunk, Array]:
    return embed(tokens), Chunk(tokens, starts, lengths), starts + lengths


def _run_block(
    block: Any, pool: Pool, state: LayerState, hidden: Hidden, chunk: Chunk, layer: Array
) -> tuple[Pool | None, LayerState, Hidden]:
    """Returns the pool only if it can change."""

    def experts(x: Array, routes: Routes, limit: float) -> Array:
        nonlocal pool
        valid, active = chunk.valid[..., None], routes.experts.shape[-1]
        chosen = jnp.where(valid, routes.experts, -1).reshape(-1, active)
        x = x.astype(jnp.bfloat16) if pool.backend == "gpu" else x
        pool, out = pool.run(layer, x.reshape(len(chosen), -1), chosen, limit)
        out = out.reshape(*routes.experts.shape, -1)
        # Plain additions, unlike a reduction, fuse into whatever reads the result.
        return jnp.where(valid, sum(routes.weights[..., i, None] * out[:, :, i] for i in range(active)), 0)

    hidden, state = block(hidden, state, chunk, experts)
    return pool if pool.pager else None, state, hidden


_traced_once = jax.jit(_run_block)  # for each kind of layer


def _run_blocks(
    run_block: Callable[..., Any],
    blocks: Sequence[Any],
    pools: list[Pool],
    layers: Sequence[LayerState],
    hidden: Hidden,
    chunk: Chunk,
) -> tuple[Hidden, tuple[LayerState, ...]]:
    """Updates `pools` as it goes."""
    states = []
    for layer, (block, state) in enumerate(zip(blocks, layers, strict=True)):
        index = next(i for i, pool in enumerate(pools) if layer in pool.layers)
        pool, state, hidden = run_block(block, pools[index], state, hidden, chunk, np.int32(layer))
        pools[index] = pool or pools[index]
        states.append(state)
    return hidden, tuple(states)


def _last_logits(head: Any, hidden: Hidden, lengths: Array) -> Logits:
    return head(hidden[jnp.arange(len(lengths)), jnp.maximum(lengths - 1, 0)][:, None])[:, 0]


def step(
    model: Model, pools: Pools, state: State, tokens: Int32[Array, "batch tokens"], lengths: Int32[Array, " batch"]
) -> tuple[Logits, Pools, State]:
    """Appends the first `lengths` tokens to each sequence, and returns the logits after the last of them.

    One token is a decode step and more are a prefill step. Ids must be in the vocabulary, and a sequence must stay
    within the context. Donate a streaming pool, and go on with the one returned: an outdated copy starts empty.
    """
    hidden, chunk, ends = _begin(model.embed, tokens, state.positions, lengths)
    updated = list(pools)
    hidden, layers = _run_blocks(_traced_once, model.blocks, updated, state.layers, hidden, chunk)
    return _last_logits(model.head, hidden, lengths), tuple(updated), State(ends, layers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Flat:
    """A module flattened once: walking it on every call would take longer than a decode step."""

    leaves: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @property
    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def __call__(self, *args: Any) -> Any:
        return self.module(*args)


def _flatten(modules: Sequence[Any]) -> list[_Flat]:
    """Equal structures become one object, which compares at once."""
    known: dict[Any, Any] = {}
    return [_Flat(leaves, known.setdefault(tree, tree)) for leaves, tree in map(jax.tree.flatten, modules)]


class Runner:
    """Owns the pools, and runs one step at a time.

    Layers of one kind share a program, which is called for each in turn: that compiles several times faster than
    the whole model. Only resident decode on a GPU, where every launch counts, is a single program.
    """

    def __init__(self, model: Model, pools: Pools, device: jax.Device) -> None:
        self.pools, self._device, self._lock = list(pools), device, threading.Lock()
        self.streaming = any(pool.pager for pool in pools)
        self._model, self._embed, self._head, *self._blocks = _flatten([model, model.embed, model.head, *model.blocks])
        # A function of its own, so that its programs, and the pagers they hold, go when this runner does.
        self._run_block = _program(
            functools.partial(_run_block), donate_argnums=(1, 2, 3) if self.streaming else (2, 3)
        )

    def prefill(self, state: State, tokens: Any, lengths: Any) -> tuple[Hidden, State]:
        """Consumes `state`."""
        tokens, lengths = self._place(tokens, lengths)
        with self._lock:
            hidden, chunk, ends = _begin_program(self._embed, tokens, state.positions, lengths)
            try:
                hidden, layers = _run_blocks(self._run_block, self._blocks, self.pools, state.layers, hidden, chunk)
            finally:
                if self.streaming:
                    self._settle()
            return hidden, State(ends, layers)

    def decode(self, state: State, tokens: Any, lengths: Any) -> tuple[Logits, State]:
        """Consumes `state`."""
        if self.streaming or self._device.platform != "gpu":
            hidden, state = self.prefill(state, tokens, lengths)
            return self.last_logits(hidden, lengths), state
        return _decode_program(self._model, tuple(self.pools), state, *self._place(tokens, lengths))

    def last_logits(self, hidden: Hidden, lengths: Any) -> Logits:
        return _last_logits_program(self._head, hidden, lengths)

    def logits(self, hidden: Hidden, first: int, count: int) -> Float32[Array, "batch count vocab"]:
        return _logits_program(self._head, hidden, first, count)

    def _place(self, *arrays: Any) -> tuple[Array, ...]:
        """A program is compiled anew if an argument comes now from the host and now from the device."""
        return jax.device_put(arrays, self._device)

    def _settle(self) -> None:
        """Waits for the callbacks, and raises what went wrong in them."""
        errors = []
        for index, pool in enumerate(self.pools):
            assert pool.pager
            if pool.words.is_deleted():  # an interrupt came between donating it and getting it back
                self.pools[index] = dataclasses.replace(pool, contents=Contents.blank(pool.words.shape, self._device))
            self.pools[index].words.block_until_ready()
            errors.append(pool.pager.take_error())
        if error := next(filter(None, errors), None):
            raise error


_begin_program = _program(_begin)
_last_logits_program = _program(_last_logits)


@_program(static_argnames="count")
def _logits_program(head: _Flat, hidden: Hidden, first: int, count: int) -> Array:
    return head(jnp.take(hidden, first + jnp.arange(count), axis=1, mode="clip"))


@_program(donate_argnames="state")
def _decode_program(model: _Flat, pools: Pools, state: State, tokens: Array, lengths: Array) -> tuple[Logits, State]:
    logits, _, state = step(model.module, pools, state, tokens, lengths)
    return logits, state
