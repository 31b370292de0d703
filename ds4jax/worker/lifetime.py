"""One worker's life: whether it is ready, has stalled, or has gone."""

import queue
import time
from collections.abc import Callable

from ds4jax.messages import Token
from ds4jax.worker.channel import Failed, Letter, Reported, Shown
from ds4jax.worker.child import Child, Death

TICK_SECONDS = 0.1

type Event = tuple[Lifetime | None, Letter | None]  # from a worker, or from the front itself


class Lifetime:
    def __init__(self, launch: Callable[..., Child], events: queue.SimpleQueue[Event], stall_seconds: float) -> None:
        """With `stall_seconds` of 0, there is no limit."""
        self._child, self._stall_seconds = launch(lambda letter: events.put((self, letter))), stall_seconds
        self.send = self._child.send
        self.ready_at, self.over, self.error = 0.0, False, ""
        self.worked = self.drew = False  # whether it has begun on any request, and got as far as a token
        self._computing, self._stalled = False, False
        self._still_seconds, self._ticked_at = 0.0, time.monotonic()

    @property
    def serving(self) -> bool:
        return bool(self.ready_at) and not self.over

    @property
    def age_seconds(self) -> float:
        """Since it was ready."""
        return time.monotonic() - self.ready_at if self.ready_at else 0.0

    def dismiss(self, error: str) -> None:
        self.over, self.error = True, error

    def hear(self, letter: Letter | None) -> bool:
        """Returns whether the letter concerns others too."""
        match letter:
            case None:
                self.over = True
            case Failed(error):
                self.dismiss(error)
            case Shown(_, computing):
                self._computing = computing
            case Reported(_, report):
                self._still_seconds, self.worked, self.drew = 0.0, True, self.drew or isinstance(report, Token)
        return not self.over

    def tick(self, *, has_work: Callable[[], bool]) -> bool:
        """Looks for a stall, if that is due, and says whether it was."""
        if (seconds := time.monotonic() - self._ticked_at) < TICK_SECONDS:
            return False
        self._ticked_at += seconds
        if self._child.shows_life(computing=self._computing) or not self.serving or not has_work():
            self._still_seconds = 0.0
        else:  # time for which the front itself stood still, after Ctrl-Z say, does not count
            self._still_seconds += min(seconds, 3 * TICK_SECONDS)
        if 0 < self._stall_seconds < self._still_seconds:
            self._stalled = True
            self.dismiss(f"it made no progress for {self._stall_seconds:g} s")
        return True

    def end(self) -> Death:
        self.over = True
        return self._child.end(self.error, stalled=self._stalled)
