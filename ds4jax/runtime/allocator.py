"""Calling a program again and again with every buffer at the same address. Only this leans on how XLA allocates.

XLA records a program's launches, addresses included, in a command buffer. If an input moves, so must every launch that
reads it; and if the temporaries move, all of them must, which takes longer than a decode step. Nothing else is
lost: `Replay.moves` counts such calls for `/metrics`, and `doctor` tries `holds_its_place`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ds4jax.runtime.compiles import compiles
from ds4jax.runtime.programs import start_compiling
from pallas_kernels.binaries import launching
from pallas_kernels.binaries.overlap import overlapping

MAX_FENCED_BYTES, MAX_TRIES = 32 << 20, 24


def _strong(tree: Any) -> Any:
    """A Python number has a weak type, and `jit` would compile the program again when that changed."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), tree)


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, _strong(tree)))
_copy_into = jax.jit(lambda _, tree: _copy(tree), donate_argnums=0, keep_unused=True)


def fenced(allocate: Callable[[], Any], size_bytes: int) -> tuple[Any, list[Any]]:
    """Returns a buffer, and its two neighbours if they can be had.

    XLA takes the smallest gap that fits. While the neighbours live, the buffer's own gap is that one, whatever else is
    freed.
    """
    step, held = -(-size_bytes // 256) * 256, {}
    for _ in range(MAX_TRIES):
        buffer = allocate()
        held[buffer.unsafe_buffer_pointer()] = buffer
        for address in held:
            if address - step in held and address + step in held:
                return held[address], [held[address - step], held[address + step]]
    return buffer, []


def holds_its_place(device: jax.Device) -> bool:
    """Whether a buffer can be fenced in, and is given the same place again after another has been freed."""

    def allocate() -> jax.Array:
        return jnp.zeros(1 << 20, jnp.uint8, device=device).block_until_ready()

    other, (buffer, fences) = jnp.zeros(3 << 20, jnp.uint8, device=device), fenced(allocate, 1 << 20)
    address = buffer.unsafe_buffer_pointer()
    del buffer, other
    return bool(fences) and allocate().unsafe_buffer_pointer() == address


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    compiled = lowered.compile()
    if launching.works():
        launching.allow_overlap(compiled.as_text() or "")
    return compiled


class _Buffers(NamedTuple):
    inputs: Any
    outputs: Any
    placeholder: jax.Array  # keeps others out of the temporaries' place between calls


class Replay:
    """For `function(fixed, carried, inputs) -> (carried, outputs)`, at one shape. `carried` is donated."""

    def __init__(self, function: Callable[..., Any], example: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        """Starts compiling."""

        @jax.jit  # so that it is traced once
        def step(*operands: Any) -> Any:
            with overlapping(True):
                return function(*operands)

        example = *example[:2], _copy(example[2])
        self._sharding, self._outputs = jax.tree.leaves(example)[0].sharding, step.trace(*example).out_info[1]

        def replayed(fixed: Any, carried: Any, inputs: Any, _outputs: Any) -> Any:
            return _strong(step(fixed, carried, inputs))

        # Calls go through `jit`, which finds the program. If that has a callback, a `Compiled` would check every
        # argument in Python, for 25 µs each.
        self._run = jax.jit(
            replayed, in_shardings=self._sharding, donate_argnums=(1, 3), keep_unused=True, compiler_options=options
        )
        self._program = start_compiling(functools.partial(_compile, self._run.lower(*example, self._new_outputs())))
        self._buffers: _Buffers | None = None  # None after a call that did not return
        self._fences: list[jax.Array] = []
        self._programs: int | None = None  # how many had been compiled at the last call
        self._on_gpu, self._address, self.moves = next(iter(self._sharding.device_set)).platform == "gpu", 0, 0

    @property
    def is_recorded(self) -> bool:
        """XLA drops every command buffer when it loads another program. It then makes all the launches of the next
        call from the host, and records them again only in the call after that.
        """
        return self._programs == compiles().programs

    @functools.cached_property
    def _placeholder(self) -> Callable[[], jax.Array]:
        size = self._program.result().memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        return jax.jit(lambda: lax.empty((size,), jnp.uint8), out_shardings=self._sharding)

    def _first_placeholder(self) -> jax.Array:
        self._fences.clear()
        size_bytes = (placeholder := self._placeholder()).size
        if self._on_gpu and 0 < size_bytes <= MAX_FENCED_BYTES:
            placeholder, self._fences = fenced(self._placeholder, size_bytes)
        return placeholder

    def _new_outputs(self) -> Any:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=self._sharding), self._outputs)

    def __call__(self, fixed: Any, carried: Any, inputs: Any) -> tuple[Any, Any]:
        self._program.result()
        inputs, buffers, self._buffers = jax.device_put(inputs, self._sharding), self._buffers, None
        settled = buffers is not None  # a first call allocates much else
        buffers = buffers or _Buffers(_copy(inputs), self._new_outputs(), self._first_placeholder())
        inputs = _copy_into(buffers.inputs, inputs)
        if self._on_gpu and settled:
            address = buffers.placeholder.unsafe_buffer_pointer()
            self._address, self.moves = address, self.moves + (self._address not in (0, address))
        buffers.placeholder.delete()
        self._programs = compiles().programs
        carried, outputs = self._run(fixed, carried, inputs, buffers.outputs)
        self._buffers = _Buffers(inputs, outputs, self._placeholder())
        return carried, _copy(outputs)
