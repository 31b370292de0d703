"""What is being compiled."""

import functools
import threading
from typing import Any

import jax

from ds4jax.console import Wait
from ds4jax.runtime import programs
from pallas_kernels import binaries


class Compiles:
    """Follows JAX's tracing, lowering and compiling, on any thread."""

    def __init__(self) -> None:
        self._lock, self._lately, self.under_way, self.programs = threading.Lock(), False, 0, 0
        jax.monitoring.register_scalar_listener(functools.partial(self._note, 1))
        jax.monitoring.register_event_duration_secs_listener(functools.partial(self._note, -1))

    def _note(self, change: int, event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            with self._lock:
                self.under_way, self._lately = max(0, self.under_way + change), True
                self.programs += change < 0 and "backend_compile" in event

    def were_busy(self) -> bool:
        """Since the last call."""
        with self._lock:
            lately, self._lately = self._lately, self.under_way > 0
        return lately or bool(binaries.pending())


compiles = functools.cache(Compiles)


def waiting(label: str, *, late: bool = False) -> Wait:
    """For work that compiles whatever it lacks as it goes, and so cannot tell how much that will be."""
    first = compiles().programs

    def aside() -> str:
        left = len(programs.unfinished()) or min(1, compiles().under_way)
        return f"compiling: {compiles().programs - first} done, {left} or more to go" * bool(left)

    return Wait(label, late=late, aside=aside)
