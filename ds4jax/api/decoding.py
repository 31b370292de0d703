"""The token loop."""

import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float32

from ds4jax.api.session import Session
from ds4jax.runtime.bursts import MAX_BURST, Burst, Chooser, burst_size, choose
from ds4jax.runtime.steps import State


class Decoding:
    """Where it runs in bursts, it takes the session's state: `state` is then the latest."""

    def __init__(self, session: Session, chooser: Chooser) -> None:
        self._session, self._runner, self._chooser = session, session._runner, chooser
        self.state: State | None = None

    def compile(self, prompts: Sequence[int], *, decode: bool) -> None:
        """For prompts of these lengths, too. It changes nothing."""
        session, runner = self._session, self._runner
        bursts = decode and runner.replays
        if bursts:
            burst = self._burst(np.zeros((1, 1), np.int32), self._chooser)
            session._pass_state(lambda state: runner.prepare_bursts(state, burst))
        jax.block_until_ready(choose(self._chooser, session._compile(prompts, decode=decode and not bursts)))
        for _ in range(2 * bursts):  # XLA records a command buffer in the second call
            session._pass_state(lambda state: jax.block_until_ready(runner.burst(state, burst, 0))[0])

    def _burst(self, token: Array | np.ndarray, chooser: Chooser) -> Burst:
        return Burst(*jax.device_put((token, chooser, np.zeros(MAX_BURST, np.int32)), self._runner.device))

    def verdicts(self, logits: Float32[Array, " vocab"], steps: int) -> Iterator[list[int]]:
        """The one for these logits, then one after each step, a few at a time. The first step is alone."""
        token, verdict, chooser = choose(self._chooser, logits)
        yield [int(verdict)]
        if steps and self._runner.replays:
            yield from self._in_bursts(self._burst(token, chooser), steps)
            return
        for _ in range(steps):
            token, verdict, chooser = choose(chooser, self._session.decode(np.asarray(token).item()))
            yield [int(verdict)]

    def _in_bursts(self, burst: Burst, steps: int) -> Iterator[list[int]]:
        """Where a call returns at once, a burst is queued while the one before it runs."""
        queued: list[tuple[Array, int]] = []
        self.state, size, depth, start = self._session._release(), 1, 1, time.perf_counter()
        while steps or queued:
            while steps and len(queued) < depth:
                self.state, burst = self._runner.burst(self.state, burst, count := min(size, steps))
                queued.append((burst.verdicts, count))
                steps -= count
            verdicts, count = queued.pop(0)
            found = np.asarray(verdicts)[:count].tolist()
            size = burst_size(count, time.perf_counter() - start, self._runner.queues)
            depth = 2 if self._runner.queues else 1
            yield found
            start = time.perf_counter()
