"""The token loop with drafts. A pass is one step, the choice of a token after each of its inputs, and the rollback."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from ds4jax.api.session import Session
from ds4jax.runtime.drafters.base import Draft, Drafter
from ds4jax.runtime.drafters.pacing import Pacer
from ds4jax.runtime.sampler import NOT_FINITE, Sampler
from ds4jax.runtime.steps import Hidden

PROMPT_PIECE = 2048  # the most positions that a drafter is shown at once: the plan has room for that beside a chunk


class _Pass(NamedTuple):
    """One that has been queued."""

    report: Int32[Array, " 2+tokens"]  # the number of drafts, the number of tokens chosen, then those tokens
    first: Int32[Array, "1 1"]  # the next step's input, if this one had no drafts
    asked: int  # drafts


@jax.jit
def _conclude(ends: Array, length: Array, chosen: Array, verdicts: Array, kept: Array) -> tuple[Array, Array, Array]:
    """Returns the position without the rejected drafts, and a pass's `report` and `first`."""
    return ends - length + kept, jnp.concatenate([length - 1, kept, verdicts]), chosen[:, :1]


@jax.jit(static_argnames="count")
def _rows(hidden: Hidden, first: int, count: int) -> Hidden:
    return jnp.take(hidden, first + jnp.arange(count), axis=1, mode="clip")


_one_position = jax.jit(lambda logits: logits[:, None])


def _row(*values: int) -> Int32[np.ndarray, " values"]:
    return np.array(values, np.int32)


class Speculation:
    """Serves one answer: `compile`, `prefill`, then `tokens`."""

    def __init__(self, drafter: Drafter, pacer: Pacer, size: int, device: jax.Device) -> None:
        self._drafter, self._pacer, self._size, self._device = drafter, pacer, size, device
        self.drafted = self.accepted = 0

    def compile(self, session: Session, sampler: Sampler, prompt: list[int], *, decode: bool) -> None:
        """Runs every program on padding alone, which changes nothing."""
        self._runner, self._sampler = session._runner, copy.copy(sampler)
        for hidden in session._padding([len(prompt)], widths=[1, self._size] * decode):
            self._follow_prompt(hidden, 0, [])
            done = self._first_pass(hidden, 1, count=0)
        if decode:
            self._state = session._release()
            for width in (1, self._size):
                done = self._pass(Draft(np.zeros((1, width), np.int32), _row(0)), 0)
            del self._state  # the plan has room for one
            jax.block_until_ready(self._drafter.propose(_row(0), self._sampler, min(2, self._size - 1)))
        jax.block_until_ready(done)

    def prefill(self, session: Session, sampler: Sampler, prompt: list[int]) -> None:
        self._session, self._sampler, self._prompt, start = session, sampler, prompt, 0
        needed = 0 if self._drafter.reach is None else len(prompt) - self._drafter.reach
        for hidden, length in session._chunks(prompt):
            end = min(start + length, len(prompt) - 1)  # the last position waits for the token after it
            for first in range(max(start, needed), end, piece := self._piece(hidden)):
                self._follow_prompt(hidden, first - start, prompt[first + 1 : min(first + piece, end) + 1])
            start += length
        self._pending = jax.block_until_ready(self._first_pass(hidden, length, count=1))

    def tokens(self, count: int, run_ahead: bool) -> Iterator[int]:
        """Reads the device once a pass.

        With `run_ahead`, a pass is queued before the tokens of the last are given out; and while there are no
        drafts, before they are even read.
        """
        known, total = len(self._prompt), len(self._prompt) + count
        history = np.pad(np.array(self._prompt, np.int32), (0, count))
        pending, draft, self._state = self._pending, None, self._session._release()
        while True:
            early = run_ahead and draft is None and known + 1 < total
            queued = self._pass(Draft(pending.first, _row(1)), 0) if early else None
            tokens = self._read(pending)
            history[known : known + len(tokens)] = tokens
            known += len(tokens)
            if known == total or NOT_FINITE in tokens:
                yield from tokens
                return
            if not run_ahead:
                yield from tokens
            limit = self._pacer.limit(min(self._size, total - known) - 1)
            draft = self._drafter.propose(history[:known], copy.copy(self._sampler), limit) if limit else None
            plain = Draft(_row(tokens[-1])[None], _row(1))
            pending = queued or (self._pass(draft, limit) if draft else self._pass(plain, 0))
            if run_ahead:
                yield from tokens

    def _read(self, done: _Pass) -> list[int]:
        drafted, kept, *tokens = np.asarray(done.report).tolist()
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + kept - 1
        self._pacer.record(done.asked, kept - 1)
        return tokens[:kept]

    def _pass(self, draft: Draft, asked: int) -> _Pass:
        draft = self._place(draft)
        logits, hidden, state = self._runner.verify(self._state, *draft)
        positions, done = self._choose(logits, hidden, draft, state.positions, asked)
        self._state = state._replace(positions=positions)
        return done

    def _first_pass(self, hidden: Hidden, length: int, count: int) -> _Pass:
        """Chooses the token after a prompt's last chunk, of `length` tokens."""
        logits = _one_position(self._runner.last_logits(hidden, _row(length)))
        draft = self._place(Draft(_row(0)[None], _row(count)))
        return self._choose(logits, _rows(hidden, length - 1, 1), draft, draft.length, 0)[1]

    def _choose(
        self, logits: Float32[Array, "1 tokens vocab"], hidden: Hidden, draft: Draft, ends: Any, asked: int
    ) -> tuple[Int32[Array, " 1"], _Pass]:
        chosen, verdicts, kept = self._sampler.verify(logits, *draft)
        positions, report, first = _conclude(ends, draft.length, chosen, verdicts, kept)
        self._drafter.follow(hidden, chosen, kept)
        return positions, _Pass(report, first, asked)

    def _piece(self, hidden: Hidden) -> int:
        """A short stretch goes in pieces of a pass's size, so that the drafter needs no further program."""
        return min(hidden.shape[1], PROMPT_PIECE) if self._drafter.reach is None else self._size

    def _follow_prompt(self, hidden: Hidden, first: int, following: list[int]) -> None:
        piece = self._piece(hidden)
        padded = np.pad(_row(*following), (0, piece - len(following)))[None]
        self._drafter.follow(_rows(hidden, first, piece), *self._place((padded, _row(len(following)))))

    def _place(self, arrays: Any) -> Any:
        """A program is compiled anew if an argument comes now from the host and now from the device."""
        return jax.device_put(arrays, self._device)
