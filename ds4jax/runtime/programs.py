"""The functions that a `Stage` compiles, and the options that it compiles them with."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ds4jax.models.base import Batch, Model, places
from ds4jax.runtime import steps
from ds4jax.runtime.steps import Caches, Carry, Pools
from pallas_kernels import binaries, host

# The few products left to XLA suit cuBLAS's defaults. Tuning them would take most of the compile time.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
STEPPING = OPTIONS | {
    # XLA leaves loops out of command buffers by default, and then waits for the host at every turn.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL",
    "xla_gpu_enable_cub_radix_sort": False,  # no command buffer can hold it
    "xla_gpu_graph_min_graph_size": 1,  # a whole loop counts as one launch
    # A step has few temporaries to save, and on a full card the first pass warns that it could not. The second moves
    # small copies to a stream of their own, and the third turns slices into copies. Either keeps a loop out of a
    # command buffer.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-copy-fusion-async-wrapper,dynamic-slice-annotator",
}
OVERLAPPING = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}  # launches wait only for what they read

program = functools.partial(jax.jit, compiler_options=OPTIONS)
_compilers = ThreadPoolExecutor(min(12, host.threads()), "ds4jax-compile")
_compiling: set[Future[Any]] = set()


def start_compiling(compile: Callable[[], jax.stages.Compiled]) -> Future[jax.stages.Compiled]:
    _compiling.add(future := _compilers.submit(compile))
    future.add_done_callback(_compiling.discard)
    return future


def unfinished() -> set[Future[Any]]:
    """The programs and the kernels that are being compiled, or wait to be."""
    return _compiling.copy() | binaries.pending()


@contextlib.contextmanager
def options_everywhere() -> Iterator[None]:
    """`OPTIONS`, for the programs that `jax.grad` makes too. XLA reads them once, so JAX must not have started."""
    flags, own = (f"--{name}={str(value).lower()}" for name, value in OPTIONS.items()), os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*flags, own]).strip()
    try:
        yield
    finally:
        os.environ["XLA_FLAGS"] = own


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
    """Equal structures become one object, which compares at once. A module that is flat already stays as it is."""
    known: dict[Any, Any] = {}

    def flat(module: Any) -> Flat:
        leaves, tree = jax.tree.flatten(module)
        return Flat(leaves, known.setdefault(tree, tree))

    return [module if isinstance(module, Flat) else flat(module) for module in modules]


class FlatModel:
    """A model and each of its parts, flattened. New values go into the same objects, and so to all who hold them."""

    def __init__(self, model: Model) -> None:
        self.parts, self.owners = flatten([model, model.embed, model.head, *model.blocks]), model.owners
        self.whole, self.embed, self.head, *self.blocks = self.parts

    def is_like(self, other: "FlatModel") -> bool:
        """Whether the same programs run both."""
        own, others = (list(map(jax.typeof, flat.whole.leaves)) for flat in (self, other))
        return self.whole.structure == other.whole.structure and own == others

    def take_values(self, other: "FlatModel") -> None:
        for own, new in zip(self.parts, other.parts, strict=True):
            own.leaves[:] = new.leaves


embed = program(lambda embedder, batch: embedder(batch))
tapped = jax.jit(lambda tap, carry: jax.tree.map(jnp.copy, tap.read(carry)), static_argnums=0)


@program(static_argnames="count")
def logits(head: Flat, carry: Carry, first: int, count: int) -> Array:
    return head(places(carry, first, count))


def few_tokens(
    fixed: tuple[Flat, Pools, None], carried: tuple[Pools, Caches, None], inputs: tuple[Batch, Carry], **manner: Any
) -> tuple[tuple[Pools, Caches, None], tuple[Carry, list[Carry]]]:
    """A stage's part of one step. The last stage's output is the logits."""
    model, resident, (changing, caches, _) = fixed[0].module, fixed[1], carried
    carry, taps, pools, caches = steps.run_model(model, changing or resident, caches, *inputs, **manner)
    return (pools if changing else (), caches, None), (carry if model.head is None else model.head(carry), taps)
