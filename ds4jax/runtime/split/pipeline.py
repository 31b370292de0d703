"""Running a step through the cards, one after another."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from converters import Ds4jaxError
from ds4jax.experts.pool import Keys, Pool
from ds4jax.experts.profile import Uses
from ds4jax.experts.traffic import Traffic
from ds4jax.memory.plan import Card
from ds4jax.models.base import Model, Tokens
from ds4jax.runtime import programs
from ds4jax.runtime.bursts import Burst, choose
from ds4jax.runtime.layers import Shape
from ds4jax.runtime.split.peers import Peers
from ds4jax.runtime.stage import Runner
from ds4jax.runtime.steps import Hidden, Logits, State
from pallas_kernels.checker import Checker

_note = jax.jit(lambda verdicts, index, verdict: verdicts.at[index].set(verdict))
_probe = jax.jit(lambda hidden: hidden[0, 0].ravel()[0])  # is ready when a hidden state is, and outlives it


def cut_state(state: State, card: Card) -> State:
    return State(jax.device_put(state.positions, card.device), state.layers[card.layers.start : card.layers.stop])


def join_states(state: State, cards: Sequence[Card], parts: Mapping[int, State]) -> State:
    """With the parts of some cards replaced. The last of them gives the positions."""
    layers = list(state.layers)
    for index, part in parts.items():
        layers[cards[index].layers.start : cards[index].layers.stop] = part.layers
    return State(parts[max(parts)].positions, tuple(layers))


class Pipeline:
    """Stands in for a `Runner`. A state has each layer on its card; positions and logits are on the last of this
    process's cards. Another process's layers are empty, and so is a hidden state that only it has.
    """

    queues = False  # a burst runs to its end even if every sequence has halted, so none is started on a guess

    def __init__(
        self, cards: Sequence[Card], runners: Mapping[int, Runner], peers: Peers, token_shape: Shape, vocab: int
    ) -> None:
        """`runners` are those of this process's cards, by their places in `cards`."""
        self._cards, self._runners, self._peers = cards, runners, peers
        self._token_shape, self._vocab, self._last = token_shape, vocab, runners.get(len(cards) - 1)
        self.device, self.streaming = peers.home, any(card.plan.streaming for card in cards)
        self._threads = ThreadPoolExecutor(len(runners), "ds4jax-card")
        self.start_afresh(runners[min(runners)].checker)

    def start_afresh(self, checker: Checker | None) -> None:
        self.checker = checker
        for runner in self._runners.values():
            runner.start_afresh(checker)

    @property
    def replays(self) -> bool:
        """Whether to decode in bursts. Their sizes go by the clock, on which processes would not agree."""
        return self._peers.alone and all(runner.replays for runner in self._runners.values())

    @property
    def model(self) -> Model:
        raise Ds4jaxError("a model with a layer_split is no single module for ds4jax.step: use engine.session()")

    @property
    def pools(self) -> list[Pool]:
        return [pool for runner in self._runners.values() for pool in runner.pools]

    def _cut(self, state: State) -> dict[int, State]:
        return {index: cut_state(state, self._cards[index]) for index in self._runners}

    def _handed(self, hidden: Any, tokens: Any, index: int) -> tuple[Hidden, ...]:
        """To a card, from the one before."""
        if not index:
            return ()
        devices = self._cards[index - 1].device, self._cards[index].device
        return (self._peers.hand(hidden, (*tokens.shape, *self._token_shape), *devices),)

    def _present(self, hidden: Any, tokens: Any) -> Hidden:
        return hidden if self._last else jnp.zeros((*tokens.shape, 0), jnp.float32, device=self.device)

    def prepare(self, state: State, *, chunks: Iterable[int], widths: Iterable[int]) -> None:
        chunks, widths = list(chunks), list(widths)
        with self._peers.together():
            for index, part in self._cut(state).items():
                self._runners[index].prepare(part, chunks=chunks, widths=widths)

    def prefill(self, state: State, tokens: Any, lengths: Any) -> tuple[Hidden, State]:
        return next(self.prefill_each(state, [(tokens, lengths)]))

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        """Nothing to do: while one card waits for the disk, the others run."""

    def prefill_each(self, state: State, chunks: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Hidden, State]]:
        """In each round, every card takes the chunk that the card before it had in the last. Only the last state
        that is yielded can be used: until then, the cards are at different positions.
        """
        parts, count = self._cut(state), len(self._cards)
        inputs: collections.deque[Any] = collections.deque([None] * count, count)  # by card
        outputs: dict[int, Hidden] = {}
        queued: collections.deque[list[Array]] = collections.deque([[], []], 2)
        for chunk in itertools.chain(chunks, [None] * (count - 1)):
            inputs.appendleft(chunk)
            with self._peers.together():
                # The cards still have a round to work on. Running further ahead would only pile up hidden states.
                jax.block_until_ready(queued[0])
                busy = [index for index in range(count) if inputs[index]]
                handed = {index: self._handed(outputs.pop(index - 1, None), inputs[index][0], index) for index in busy}
                calls = {index: (parts[index], *inputs[index], *handed[index]) for index in busy if index in parts}
                for index, (hidden, part) in self._side_by_side(calls).items():
                    outputs[index], parts[index] = hidden, part
                queued.append([_probe(outputs[index]) for index in calls])
            if inputs[-1]:
                yield self._present(outputs.pop(count - 1, None), inputs[-1][0]), join_states(state, self._cards, parts)

    def _side_by_side(self, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, tuple[Hidden, State]]:
        """A card that streams experts or reads a table keeps a thread busy. A checker can follow only one."""
        if len(calls) < 2 or self.checker:
            return {index: self._runners[index].prefill(*arguments) for index, arguments in calls.items()}
        running = {index: self._threads.submit(self._runners[index].prefill, *call) for index, call in calls.items()}
        wait(running.values())
        return {index: done.result() for index, done in running.items()}

    def verify(self, state: State, tokens: Any, lengths: Any) -> tuple[Any, Hidden, State]:
        parts, logits, hidden = self._cut(state), None, None
        with self._peers.together():
            for index in range(len(self._cards)):
                handed, hidden = self._handed(hidden, tokens, index), None
                if index in parts:
                    logits, hidden, parts[index] = self._runners[index].verify(parts[index], tokens, lengths, *handed)
            logits = self._peers.spread(logits, (*tokens.shape, self._vocab))
        return logits, self._present(hidden, tokens), join_states(state, self._cards, parts)

    def decode(self, state: State, tokens: Any, lengths: Any) -> tuple[Logits, State]:
        logits, _, state = self.verify(state, tokens, lengths)
        return programs.first_position(logits), state

    def prepare_bursts(self, state: State, burst: Burst) -> State:
        self.prepare(state, chunks=(), widths=[1])
        return state

    def burst(self, state: State, burst: Burst, count: int) -> tuple[State, Burst]:
        """The host queues the steps, and reads nothing between them."""
        if not count:
            return self.decode(state, burst.token, np.zeros(len(burst.token), np.int32))[1], burst
        token, chooser, verdicts = burst
        for index in range(count):
            logits, state = self.decode(state, token, chooser.lengths)
            token, verdict, chooser = choose(chooser, logits)
            verdicts = _note(verdicts, index, verdict)
        return state, Burst(token, chooser, verdicts)

    def last_logits(self, hidden: Hidden, lengths: Any) -> Logits:
        with self._peers.together():
            logits = self._last and self._last.last_logits(hidden, lengths)
            return self._peers.spread(logits, (len(hidden), self._vocab))

    def logits(self, hidden: Hidden, first: int, count: int) -> Float32[Array, "batch count vocab"]:
        with self._peers.together():
            logits = self._last and self._last.logits(hidden, first, count)
            return self._peers.spread(logits, (len(hidden), count, self._vocab))

    def traffic(self) -> Traffic:
        """Of this process's cards."""
        return sum((runner.traffic() for runner in self._runners.values() if runner.streaming), Traffic())

    def holdings(self) -> list[tuple[Keys, Keys]]:
        return [held for runner in self._runners.values() for held in runner.holdings()]

    def uses(self) -> Uses:
        own = [row for runner in self._runners.values() for row in runner.uses().items()]
        return dict(itertools.chain(*self._peers.gather(own)))


type Runs = Runner | Pipeline
