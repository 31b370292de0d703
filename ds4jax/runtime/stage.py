"""Compiling the model's step into programs, and running them on one device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32

from converters import Ds4jaxError
from ds4jax.experts.loading import emptied
from ds4jax.experts.pool import Keys
from ds4jax.experts.prefetcher import Prefetcher
from ds4jax.experts.profile import Uses, uses_of
from ds4jax.experts.traffic import Traffic
from ds4jax.models.base import Batch, Model, Tokens
from ds4jax.runtime import programs
from ds4jax.runtime.allocator import Replay
from ds4jax.runtime.bursts import Burst
from ds4jax.runtime.faults import raise_first_fault
from ds4jax.runtime.layers import Layers, Shape
from ds4jax.runtime.steps import Hidden, Logits, Pools, State
from ds4jax.runtime.tables import DiskTable
from pallas_kernels import fallback
from pallas_kernels.checker import Checker
from pallas_kernels.operation import checking


def _key(function: Callable[..., Any], inputs: Any) -> Any:
    leaves, tree = jax.tree.flatten(inputs)
    return function, tree, *map(np.shape, leaves)


class StateLost(Ds4jaxError):
    """The step consumed its state, but would now succeed."""


class Runner:
    """Owns the pools, and runs one step at a time.

    Decode is a single program on a GPU, where every launch counts, and wherever it prefetches. The model may be one
    card's share. If that has no embedding, each step is `handed` the hidden state from the card before.
    """

    def __init__(
        self,
        model: Model,
        pools: Pools,
        device: jax.Device,
        *,
        token_shape: Shape,
        long_chunk: int,
        prefetch: bool,
        check: bool = False,
        tables: Sequence[DiskTable] = (),
    ) -> None:
        """From `long_chunk` tokens on, each layer's experts are loaded while the layer before it runs."""
        self.pools, self.device, self._lock = list(pools), device, threading.Lock()
        self.streaming, self._tables = any(pool.cache for pool in pools), tables
        self._long_chunk, self._prefetch = long_chunk, prefetch and not all(pool.calls_back for pool in pools)
        self._layers, self._token_shape = Layers(self.pools, device, token_shape), token_shape
        self.use_weights(model)
        self.start_afresh(Checker() if check else None)

    def start_afresh(self, checker: Checker | None) -> None:
        """Drops every program. With a checker, all steps go a layer at a time, so that a fault has a layer's number."""
        self.checker, gpu = checker, self.device.platform == "gpu"
        self.replays = not checker and (gpu or self._prefetch)
        calls_back = self._tables or any(pool.calls_back for pool in self.pools)
        self.queues = not checker and gpu and not calls_back  # steps need no wait
        self._layers.start_afresh(checker)
        self._replays: dict[Any, Replay] = {}
        self._proven: set[Any] = set()  # the programs that have run

    def _attempt[Result](self, program: Any, state: State | None, run: Callable[[], Result]) -> Result:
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
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
                with self._stepping():  # which replaces them: they may hold the error
                    for pool in filter(lambda pool: pool.pager, self.pools):
                        pool.words.delete()
                raise StateLost("a kernel failed in mid-step, and is now off: try again")
        return run()

    def use_weights(self, model: Model) -> None:
        self.model = model
        self._model, self._embed, self._head, *self._layers.blocks = programs.flatten(
            [model, model.embed, model.head, *model.blocks]
        )

    def prepare(self, state: State, *, chunks: Iterable[int], widths: Iterable[int]) -> None:
        """Starts compiling, side by side, `prefill` for these chunk sizes and `verify` for these numbers of tokens."""
        with self._lock:
            for width in widths:
                if self.replays:
                    self._replay(programs.few_tokens, state, self._inputs((len(state.positions), width)))
                else:
                    self._layers.compile(state, (len(state.positions), width))
            for size in chunks:
                self._layers.compile(state, (len(state.positions), size))
                if self.streaming and size >= self._long_chunk:
                    Prefetcher.compile(self.pools)

    def _inputs(self, shape: Shape) -> tuple[Array, ...]:
        handed = [np.zeros((*shape, *self._token_shape), np.float32)] * (self.model.embed is None)
        return jax.device_put((np.zeros(shape, np.int32), np.zeros(shape[0], np.int32), *handed), self.device)

    def _split(self, state: State) -> tuple[tuple[programs.Flat, Pools], tuple[Pools, State]]:
        """What a step only reads, and what it changes."""
        resident, changing = ((), tuple(self.pools)) if self.streaming else (tuple(self.pools), ())
        return (self._model, resident), (changing, state)

    def _replay(self, function: Callable[..., Any], state: State, inputs: Any) -> Replay:
        if (key := _key(function, inputs)) not in self._replays:
            options = programs.STEPPING | (programs.OVERLAPPING if self._prefetch else {})
            self._replays[key] = Replay(
                functools.partial(function, prefetch=self._prefetch, in_parts=bool(self._tables)),
                (*self._split(state), jax.device_put(inputs, self.device)),
                options,
                programs.compilers,
            )
        return self._replays[key]

    def _replayed(self, function: Callable[..., Any], state: State, inputs: Any) -> tuple[State, Any]:
        def run() -> tuple[State, Any]:
            with self._stepping():
                (changed, after), outputs = self._replay(function, state, inputs)(*self._split(state), inputs)
                self.pools[:] = changed or self.pools
                return self._settled(after), outputs

        return self._attempt(_key(function, inputs), state, run)

    def prepare_bursts(self, state: State, burst: Burst) -> State:
        """Starts compiling `burst`."""
        with self._lock:
            self._replay(programs.burst, state, (burst, np.int32(0)))
        return state

    def burst(self, state: State, burst: Burst, count: int) -> tuple[State, Burst]:
        """`run_burst`, for a runner that `replays`. Consumes `state`."""
        return self._replayed(programs.burst, state, (burst, np.int32(count)))

    def prefill(self, state: State, tokens: Any, lengths: Any, *handed: Hidden) -> tuple[Hidden, State]:
        """Consumes `state`, and what is `handed`."""
        return self._attempt(tokens.shape, state, lambda: self._prefill(state, tokens, lengths, *handed))

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        """Before a chunk of `tokens`. What the `following` chunk needs from disk is then read while that one runs."""
        if len(following):
            self.model.prefetch(tokens, following)

    def prefill_each(self, state: State, chunks: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Hidden, State]]:
        """`prefill` for each pair of tokens and lengths."""
        for tokens, lengths in chunks:
            hidden, state = self.prefill(state, tokens, lengths)
            yield hidden, state

    def _prefill(self, state: State, tokens: Any, lengths: Any, *handed: Hidden) -> tuple[Hidden, State]:
        loads_ahead = self.streaming and tokens.size >= self._long_chunk and np.sum(lengths) >= self._long_chunk
        tokens, lengths = jax.device_put((tokens, lengths), self.device)  # or a second program would be compiled

        def begin() -> tuple[Hidden, Batch, Array]:
            inputs = tokens, state.positions, lengths
            if not handed:
                return programs.begin(self._embed, *inputs)
            chunk, ends = programs.resume(*inputs)
            return handed[0], chunk, ends

        with self._stepping():
            hidden, after = self._layers.run(state, tokens.shape, begin, loads_ahead=loads_ahead)
            return hidden, self._settled(after)

    def _settled(self, state: State) -> State:
        """Whether a table could be read is known only when the step has run."""
        return jax.block_until_ready(state) if self._tables else state

    def decode(self, state: State, tokens: Any, lengths: Any) -> tuple[Logits, State]:
        """Consumes `state`."""
        logits, _, state = self.verify(state, tokens, lengths)
        return programs.first_position(logits), state

    def verify(self, state: State, tokens: Any, lengths: Any, *handed: Hidden) -> tuple[Any, Hidden, State]:
        """A step of a few tokens, with the logits and the last hidden state at every position. Consumes `state`.

        The logits are None if the head is on another card.
        """
        if not self.replays:
            hidden, state = self.prefill(state, tokens, lengths, *handed)
            return None if self.model.head is None else self.logits(hidden, 0, tokens.shape[1]), hidden, state
        state, (logits, hidden) = self._replayed(programs.few_tokens, state, (tokens, lengths, *handed))
        return logits, hidden, state

    def last_logits(self, hidden: Hidden, lengths: Any) -> Logits:
        return self._run_head(("last", hidden.shape), lambda: programs.last_logits(self._head, hidden, lengths))

    def logits(self, hidden: Hidden, first: int, count: int) -> Float32[Array, "batch count vocab"]:
        return self._run_head((count, hidden.shape), lambda: programs.logits(self._head, hidden, first, count))

    def _run_head(self, program: Any, run: Callable[[], Array]) -> Array:
        def checked() -> Array:
            with checking(self.checker):
                return run()

        logits = self._attempt(program, None, checked)
        if self.checker:
            raise_first_fault(self.checker, "the head", logits, None)
        return logits

    def traffic(self) -> Traffic:
        with self._stepping():
            return sum((pool.count_traffic() for pool in self.pools), Traffic())

    def holdings(self) -> list[tuple[Keys, Keys]]:
        """For each pool, the experts in RAM and those on the device."""
        with self._stepping():
            return [pool.holdings() for pool in self.pools]

    def uses(self) -> Uses:
        with self._stepping():
            return uses_of(self.pools)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Ends by waiting for any callbacks, and raising what went wrong in them."""
        with self._lock:
            try:
                yield
            finally:
                errors = [table.take_error() for table in self._tables]
                for index, pool in enumerate(self.pools):
                    if pool.pager and pool.lost:
                        pool = self.pools[index] = emptied(pool, self.device)
                    if pool.pager and pool.calls_back:
                        pool.words.block_until_ready()
                        errors.append(pool.pager.take_error())
                if error := next(filter(None, errors), None):
                    raise error
