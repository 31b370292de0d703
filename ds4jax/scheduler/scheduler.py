"""The queue of jobs, and the thread that does them."""

import collections
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from converters import Ds4jaxError
from ds4jax.api.engine import Engine
from ds4jax.memory.machine import free_host_bytes
from ds4jax.messages import Busy, Cancel, Job, Report, Status
from ds4jax.scheduler.block_hashes import BlockHashes, digest
from ds4jax.scheduler.metrics import Watch
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.sequence import Answer, error_text
from ds4jax.scheduler.turns import Turns

AUTO_RAM_BYTES = 4 << 30
AUTO_RAM_SHARE = 0.25  # of the RAM that the plan leaves


def _auto_ram_bytes(engine: Engine) -> int:
    plan = engine._plan
    untouched = plan.state_bytes + plan.kv_ram_bytes + plan.scratch_bytes + plan.pool_bytes * plan.streaming
    untouched = 0 if engine._device.platform == "gpu" else untouched
    untouched += plan.host_bytes * any(pool.calls_back for pool in engine.pools)
    return max(0, min(AUTO_RAM_BYTES, int(AUTO_RAM_SHARE * (free_host_bytes() - untouched))))


class Scheduler:
    """A `Backend`. It does as many jobs at once as the engine's plan has room for, and `queue` more may wait."""

    def __init__(
        self,
        engine: Engine,
        *,
        queue: int,
        ram_bytes: int | None,
        folder: Path | None,
        disk_bytes: int,
        on_fatal: Callable[[Exception], None] | None = None,
    ) -> None:
        """`ram_bytes` and `disk_bytes` are the prefix cache's budgets, and `folder` is its place on disk.

        With `on_fatal`, an error that only a new process can cure stops the scheduler, and its jobs get no end.
        """
        if not engine._peers.alone:
            raise Ds4jaxError("a scheduler needs every card in one process: its choices go by this process's clock")
        ram_bytes, self._on_fatal = _auto_ram_bytes(engine) if ram_bytes is None else ram_bytes, on_fatal
        self.context, self._engine, self._seats = engine.context, engine, engine._plan.parallel
        self._capacity, self._origin = self._seats + queue, digest(f"{engine._digest} {engine._pages}".encode())
        self._cache = PrefixCache(engine._pages, ram_bytes=ram_bytes, folder=folder, disk_bytes=disk_bytes)
        self._watch = Watch(engine, self._cache)
        self._turns = Turns(engine, self._cache, self._watch.counts, raises_fatal=on_fatal is not None)
        self._waiting: collections.deque[Answer] = collections.deque()
        self._active: list[Answer] = []  # the oldest first
        self._changed, self._stopped = threading.Condition(), ""  # why it takes no more jobs
        self._thread = threading.Thread(target=self._run, name="ds4jax-scheduler", daemon=True)
        self._thread.start()

    def _running(self) -> int:
        return sum(not answer.ended for answer in self._active)

    def submit(self, job: Job, report: Callable[[Report], None]) -> Cancel:
        job = job.checked(vocab=self._engine._vocab, context=self.context)
        answer = Answer(
            job, report, BlockHashes(self._origin, [*job.prompt, *job.answered]), self._engine.tokenizer.stops
        )
        with self._changed:
            if self._stopped:
                raise Ds4jaxError(self._stopped)
            if self._running() + sum(not other.cancelled for other in self._waiting) >= self._capacity:
                raise Busy(f"{self._capacity} requests are running or waiting already")
            self._waiting.append(answer)
            self._changed.notify()
        return lambda: setattr(answer, "cancelled", True)

    def status(self, *, watched: bool = True) -> Status:
        """While there is work, figures that cost a wait for the device are kept up only if they are `watched`."""
        if watched:
            self._watch.ask()
        with self._changed:
            running, waiting = self._running(), sum(not answer.cancelled for answer in self._waiting)
        return self._watch.status(healthy=self._turns.healthy and not self._stopped, running=running, waiting=waiting)

    def expert_map(self, *, watched: bool = True) -> UInt8[np.ndarray, "layers experts"]:
        if watched:
            self._watch.ask()
        return self._watch.expert_map

    def close(self) -> None:
        """Ends every job after the step in progress, and waits until the snapshots are on disk."""
        with self._changed:
            self._stopped = self._stopped or "the engine is shutting down"
            self._changed.notify()
        self._thread.join()

    def _undisturbed(self) -> bool:
        self._watch.refresh(idle=False)
        with self._changed:
            may_start = self._waiting and len(self._active) < self._seats
            return not (self._stopped or may_start or any(answer.cancelled for answer in self._waiting))

    def _settle(self) -> list[Answer]:
        """Clears away what has ended, and gives the free seats out. Returns those that still wait."""
        with self._changed:
            waiting = list(self._waiting)
        for answer in (*self._active, *waiting):
            if answer.cancelled:
                answer.end("cancelled")
            elif self._stopped:
                answer.end("failed", self._stopped)
        for answer in [answer for answer in self._active if answer.ended]:
            self._turns.finish(answer, self._active, waiting)
        with self._changed:
            self._active = [answer for answer in self._active if not answer.ended]
            self._waiting = collections.deque(answer for answer in self._waiting if not answer.ended)
            while self._waiting and len(self._active) < self._seats:
                answer = self._waiting.popleft()
                answer.seat = min(set(range(self._seats)) - {other.seat for other in self._active})
                answer.start()
                self._active.append(answer)
            return list(self._waiting)

    def _run(self) -> None:
        fault = None
        try:
            with contextlib.suppress(Exception):  # a job will meet the fault again, and report it
                self._turns.compile()
            while (waiting := self._settle()) or self._active or not self._stopped:
                self._watch.refresh(idle=not self._active)
                if self._active:
                    self._turns.take(self._active, waiting, self._undisturbed)
                    continue
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._stopped)
        except Exception as error:
            fault = error
        if fault and self._on_fatal:  # jobs that come meanwhile are not refused: they go to the next process too
            self._cache.close()
            self._on_fatal(fault)
            return
        with self._changed:
            self._stopped = f"the engine has stopped: {error_text(fault)}" if fault else self._stopped
            left, self._active, self._waiting = [*self._active, *self._waiting], [], collections.deque()
        for answer in left:
            answer.end("failed", self._stopped)
        self._cache.close()
