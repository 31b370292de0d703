"""One device's layers: compiling their programs, and running them."""

import contextlib
import functools
import operator
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float32

from converters.limits import MAX_LAYERS
from ds4jax.experts.link import link_to
from ds4jax.experts.loading import settling
from ds4jax.experts.prefetcher import Prefetcher
from ds4jax.models.base import Batch, Model
from ds4jax.runtime import programs
from ds4jax.runtime.allocator import Replay
from ds4jax.runtime.faults import StateLost, raise_first_fault
from ds4jax.runtime.layers import Layers, shapes_of, sub_chunks
from ds4jax.runtime.steps import Caches, Carry, Pools, Tap
from ds4jax.runtime.tables import DiskTable, answering
from ds4jax.runtime.watch import Watch
from pallas_kernels import fallback
from pallas_kernels.checker import Checker
from pallas_kernels.operation import checking, lowering_for


class Call(NamedTuple):
    """Of one program for all the layers: `function((model, pools, fixed), (pools, caches, carried), inputs)`."""

    function: Callable[..., Any]
    options: dict[str, Any]  # static
    inputs: Any
    fixed: Any = None
    carried: Any = None
    asks: bool = False  # for the rows of tables, through their mailboxes


class Stage:
    """Owns the pools, and runs one program at a time. Every step consumes the caches that it is given.

    A decode step is a single program on a GPU, where every launch counts, and wherever it prefetches. If the model has
    no embedding, each step is `handed` the output of the stage before.
    """

    def __init__(
        self,
        model: Model,
        pools: Pools,
        device: jax.Device,
        *,
        carry: Any,
        long_chunk: int,
        prefetch: bool,
        check: bool,
        tables: Sequence[DiskTable],
    ) -> None:
        """From `long_chunk` tokens on, each layer's experts are loaded while the layer before it runs."""
        self.model, self.pools, self.device, self.carry = model, list(pools), device, carry
        self.streaming, self.tables, self._lock = any(pool.cache for pool in pools), tables, threading.Lock()
        self._long_chunk, self._prefetch = long_chunk, prefetch and not all(pool.calls_back for pool in pools)
        self.link, self.awaited = link_to(device), set[int]()  # by these threads
        self.original, self.flat = model, programs.FlatModel(model)
        self.revision = ""  # names the module, once it is not as it was loaded
        self.watch: Watch | None = None  # once the user has the module
        self.start_afresh(Checker() if check else None)

    def adopt(self, model: Model, flat: programs.FlatModel, *, alike: bool) -> None:
        """Between steps. A module that is `alike` differs at most in its values."""
        with self.stepping():
            self.model = model
            if alike and all(map(operator.is_, flat.whole.leaves, self.flat.whole.leaves)):
                return
            if alike:
                self.flat.take_values(flat)
            else:
                self.flat = flat
                self.start_afresh(self.checker)
            self.revision = secrets.token_hex(16)

    def start_afresh(self, checker: Checker | None) -> None:
        """Drops every program. With a checker, all steps go a layer at a time, so that a fault has a layer's number."""
        self.checker, self.whole = checker, not checker and (self.device.platform == "gpu" or self._prefetch)
        self.layers = Layers(self.flat, self.pools, self.carry, checker)  # type: ignore[arg-type]
        self.replays: dict[Any, Replay] = {}
        self._proven: set[Any] = set()  # the programs that have run

    def _attempt[Result](self, program: Any, consumed: Any, run: Callable[[], Result]) -> Result:
        """A kernel that cannot be compiled or loaded shows at a program's first run, and gives way to its reference."""
        while program not in self._proven:
            try:
                result = jax.block_until_ready(run())
                self._proven.add(program)
                return result
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not fallback.blame(error):
                    raise
            self.start_afresh(self.checker)
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(consumed)):
                with self.stepping():  # which replaces them: they may hold the error
                    for pool in filter(lambda pool: pool.pager, self.pools):
                        pool.words.delete()
                raise StateLost("a kernel failed in mid-step, and is now off: try again")
        return run()

    def _operands(self, caches: Caches, call: Call) -> tuple[Any, Any, Any]:
        """What a program only reads, what it changes, and its inputs."""
        resident, changing = ((), tuple(self.pools)) if self.streaming else (tuple(self.pools), ())
        return (self.flat.whole, resident, call.fixed), (changing, caches, call.carried), call.inputs

    def _key(self, caches: Caches, call: Call) -> Any:
        return call.function, *call.options.values(), shapes_of(caches[0], call.inputs, call.carried)

    def prepare_call(self, caches: Caches, call: Call) -> Replay:
        """Starts compiling."""
        if (key := self._key(caches, call)) not in self.replays:
            manner = {"prefetch": self._prefetch, "in_parts": bool(self.tables) and not call.asks} | call.options
            function = functools.partial(call.function, **manner)
            example = self._operands(caches, call._replace(inputs=jax.device_put(call.inputs, self.device)))
            # The host takes longer to hand over a command buffer with branches, and hands parts over in every step.
            options = programs.STEPPING | (programs.OVERLAPPING if self._prefetch or not manner["in_parts"] else {})
            self.replays[key] = Replay(function, example, options)
        return self.replays[key]

    def is_recorded(self, caches: Caches, call: Call) -> bool:
        """Whether this call will run as a command buffer."""
        replay = self.replays.get(self._key(caches, call))
        return replay is not None and replay.is_recorded

    def call(self, caches: Caches, call: Call) -> tuple[Caches, Any, Any]:
        """Returns the caches, what else is carried, and the outputs."""

        def run() -> tuple[Caches, Any, Any]:
            served = answering(self.tables, spins=self.link.overlaps) if call.asks else contextlib.nullcontext()
            with self.stepping(), served:
                (changed, after, carried), outputs = self.prepare_call(caches, call)(*self._operands(caches, call))
                self.pools[:] = changed or self.pools
                return self._settled(after), carried, outputs

        return self._attempt(self._key(caches, call), caches, run)

    def prepare(
        self, caches: Caches, batch: Batch, handed: Carry | None, taps: tuple[Tap, ...], *, decode: bool
    ) -> None:
        """Starts compiling `decode`, or `prefill`."""
        with self.stepping():
            if decode and self.whole:
                self.prepare_call(caches, Call(programs.few_tokens, {"taps": taps}, (batch, handed)))
                return
            for part in sub_chunks(jax.device_put(batch, self.device)).values():
                self.layers.compile(caches, part)
            if self.streaming and batch.tokens.size >= self._long_chunk:
                Prefetcher.compile(self.pools)

    def prefill(
        self, caches: Caches, batch: Batch, handed: Carry | None, taps: tuple[Tap, ...], depth: int = MAX_LAYERS
    ) -> tuple[Carry, list[Carry], Caches]:
        """A layer at a time, for those below `depth`."""
        ahead = self.streaming and batch.tokens.size >= self._long_chunk and np.sum(batch.lengths) >= self._long_chunk

        def run() -> tuple[Carry, list[Carry], Caches]:
            with self.stepping():
                carry, tapped, after = self.layers.run(
                    caches, self._placed(batch), handed, taps, depth=depth, loads_ahead=bool(ahead)
                )
                return carry, tapped, self._settled(after)

        return self._attempt(shapes_of(caches[0], batch), caches, run)

    def decode(
        self, caches: Caches, batch: Batch, handed: Carry | None, taps: tuple[Tap, ...]
    ) -> tuple[Carry, list[Carry], Caches]:
        """As `prefill`, for a few tokens. The stage with the head gives the logits."""
        if self.whole:
            caches, _, (output, tapped) = self.call(caches, Call(programs.few_tokens, {"taps": taps}, (batch, handed)))
            return output, tapped, caches
        carry, tapped, caches = self.prefill(caches, batch, handed, taps)
        return carry if self.model.head is None else self.logits(carry, 0, batch.tokens.shape[1]), tapped, caches

    def _placed(self, batch: Batch) -> Batch:
        """A decode step's is there already, and `device_put` would take as long as a small layer."""
        there = all(
            isinstance(x, jax.Array) and x.committed and x.device == self.device for x in jax.tree.leaves(batch)
        )
        return batch if there else jax.device_put(batch, self.device)

    def _settled(self, caches: Caches) -> Caches:
        """Whether a table could be read is known only when the step has run."""
        return jax.block_until_ready(caches) if self.tables else caches

    def logits(self, carry: Carry, first: int, count: int) -> Float32[Array, "batch count vocab"]:
        def run() -> Array:
            with checking(self.checker), lowering_for(self.device):
                return programs.logits(self.flat.head, carry, first, count)

        logits = self._attempt((count, shapes_of(carry)), None, run)
        if self.checker:
            raise_first_fault(self.checker, "the head", logits, None)
        return logits

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """For any use of the pools. Ends by waiting for steps that need the host, and raising what failed there."""
        self.awaited.add(threading.get_ident())
        with self._lock, lowering_for(self.device):
            self.awaited.remove(threading.get_ident())
            try:
                with settling(self.pools, self.device):
                    yield
            finally:
                if error := next(filter(None, [table.take_error() for table in self.tables]), None):
                    raise error
