"""The functions that a `Runner` compiles, and the options that it compiles them with."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ds4jax.runtime import steps
from ds4jax.runtime.bursts import Burst, run_burst
from ds4jax.runtime.steps import Hidden, Pools, State

# The few products left to XLA suit cuBLAS's defaults. Tuning them would take most of the compile time.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
STEPPING = OPTIONS | {
    # XLA leaves loops out of command buffers by default, and then waits for the host at every turn.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE",
    # A step has few temporaries to save, and on a full card this pass warns that it could not.
    "xla_disable_hlo_passes": "rematerialization",
}
OVERLAPPING = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}  # launches wait only for what they read

program = functools.partial(jax.jit, compiler_options=OPTIONS)
compilers = ThreadPoolExecutor(min(6, os.cpu_count() or 1), "ds4jax-compile")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A module flattened once: walking it on every call would take longer than a decode step."""

    leaves: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @property
    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def __call__(self, *args: Any) -> Any:
        return self.module(*args)


def flatten(modules: Sequence[Any]) -> list[Flat]:
    """Equal structures become one object, which compares at once."""
    known: dict[Any, Any] = {}
    return [Flat(leaves, known.setdefault(tree, tree)) for leaves, tree in map(jax.tree.flatten, modules)]


begin = program(steps.begin)
resume = program(steps.resume)
last_logits = program(steps.last_logits)
first_position = jax.jit(lambda logits: logits[:, 0])


@program(static_argnames="count")
def logits(head: Flat, hidden: Hidden, first: int, count: int) -> Array:
    return head(jnp.take(hidden, first + jnp.arange(count), axis=1, mode="clip"))


def few_tokens(
    fixed: tuple[Flat, Pools], carried: tuple[Pools, State], inputs: tuple[Array, ...], **manner: Any
) -> tuple[tuple[Pools, State], tuple[Array | None, Hidden]]:
    model, resident, (changing, state) = fixed[0].module, fixed[1], carried
    hidden, pools, state = steps.run_model(model, changing or resident, state, *inputs, **manner)
    return (pools if changing else (), state), (None if model.head is None else model.head(hidden), hidden)


def burst(
    fixed: tuple[Flat, Pools], carried: tuple[Pools, State], inputs: tuple[Burst, Array], **manner: Any
) -> tuple[tuple[Pools, State], Burst]:
    (model, resident), (changing, state) = fixed, carried
    pools, state, after = run_burst(model.module, changing or resident, state, *inputs, **manner)
    return (pools if changing else (), state), after
