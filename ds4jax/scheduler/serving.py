"""A scheduler on a thread of its own, behind a queue."""

import contextlib
import dataclasses
import gc
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from converters import Ds4jaxError
from ds4jax.messages import CacheOptions, Cancel, Listener, Request, Status, error_text
from ds4jax.runtime.compiles import compiles
from ds4jax.runtime.faults import is_fatal
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler.grammar import Grammars
from ds4jax.scheduler.metrics import ExpertMetrics, memory_bytes
from ds4jax.scheduler.prefix_cache import PrefixCache, auto_ram_bytes
from ds4jax.scheduler.scheduler import Scheduler

IDLE_SECONDS = 1.0  # between signs of life for other processes, and between looks at the cache's folder


class _Closed(Exception):
    """Ends a warm-up."""


class SchedulerThread:
    """A `Backend`. It answers as many requests at once as the runner has slots, and any number may wait."""

    def __init__(
        self,
        runner: ModelRunner,
        grammars: Grammars,
        *,
        cache: CacheOptions = CacheOptions(),
        warms_up: bool = False,
        on_fatal: Callable[[Exception], None] | None = None,
    ) -> None:
        """If it `warms_up`, it runs every program once. Meanwhile a request waits only for those that it needs.

        With `on_fatal`, an error that only a new process can cure stops the scheduler, and its requests get no end.
        """
        self._runner, self._model, self._grammars, self._on_fatal = runner, runner.model, grammars, on_fatal
        ram_bytes = auto_ram_bytes(self._model) if cache.ram_bytes is None else cache.ram_bytes
        folder = Path(cache.folder) if cache.folder else None
        self._cache = PrefixCache(runner.size_bytes, ram_bytes=ram_bytes, folder=folder, disk_bytes=cache.disk_bytes)
        self._scheduler, self._experts = Scheduler(runner, grammars.ends, self._cache), ExpertMetrics(self._model)
        self.context, self._changed, self._stopped = self._model.plan.context, threading.Condition(), ""  # and why
        self._healthy, self._progress, self._programs = True, 0.0 if warms_up else 1.0, compiles().programs
        self.answers = False  # already, though it warms up
        self._thread = threading.Thread(target=self._run, name="ds4jax-scheduler", daemon=True)
        self._thread.start()

    def submit(self, *requests: tuple[Request, Listener]) -> list[Cancel]:
        sequences = []
        for given, listener in requests:
            request = given.checked(vocab=self._model.vocab, context=self.context)
            grammar = self._grammars.start(request.constraint, request.answered) if request.constraint else None
            sequences.append(self._scheduler.sequence(request, listener, grammar))
        with self._changed:
            if self._stopped:
                raise Ds4jaxError(self._stopped)
            self._scheduler.waiting.extend(sequences)
            self._changed.notify()
        return [sequence.cancel for sequence in sequences]

    def status(self, *, watched: bool = True) -> Status:
        """While there is work, figures that cost a wait for the device are kept up only if they are `watched`."""
        self._experts.watched |= watched
        waiting, running, ready = list(self._scheduler.waiting), list(self._scheduler.running), self._progress == 1
        return dataclasses.replace(
            Status(**vars(self._scheduler.counts)),
            late_compiles=(compiles().programs - self._programs) * ready,
            buffer_moves=sum(r.moves for s in self._model.pipeline.stages.values() for r in list(s.replays.values())),
            healthy=ready and self._healthy and not self._stopped,
            running=sum(not s.finished for s in running),
            waiting=sum(not s.cancelled and s not in running for s in waiting),
            memory_bytes=memory_bytes(self._model, self._cache),
            expert_uses=self._experts.uses,
            experts_at_work=self._experts.at_work,
            starting="" if ready else "compiling",
            progress=self._progress,
        )

    def expert_map(self, *, watched: bool = True) -> UInt8[np.ndarray, "layers experts"]:
        self._experts.watched |= watched
        return self._experts.tiers

    def close(self) -> None:
        """Ends every request after the step in progress, and waits until the snapshots are on disk."""
        with self._changed:
            self._stopped = self._stopped or "the engine is shutting down"
            self._changed.notify()
        self._thread.join()

    def _meanwhile(self, done: int, total: int) -> None:
        """Between the parts of a warm-up, from when the first decode loop is compiling. Processes warm up in step."""
        self._progress, self.answers = done / total, done > 0 and self._model.peers.alone
        if self.answers and not self._scheduler.idle:
            while not self._scheduler.idle:
                self._step()
            self._scheduler.slots.reset()
        if self._stopped and self._model.peers.alone:
            raise _Closed

    def _warm_up(self) -> None:
        _ = self._grammars.trie
        with contextlib.suppress(_Closed):
            self._runner.warm_up_all(self._meanwhile)
        gc.freeze()  # a full collection of all that tracing leaves behind would stall every answer
        self._programs, self._progress = compiles().programs, 1.0

    def _finish_all(self) -> None:
        for sequence in (*self._scheduler.running, *list(self._scheduler.waiting)):
            sequence.finish(*(("cancelled", "") if sequence.cancelled else ("failed", self._stopped)))  # type: ignore[arg-type]

    def _step(self) -> None:
        scheduler = self._scheduler
        if self._stopped:
            self._finish_all()
        try:
            scheduler.step(pause=self._experts.due)
            self._healthy |= bool(scheduler.running)  # or else the device was not used
        except Exception as error:
            self._healthy = not is_fatal(error)
            if self._on_fatal and not self._healthy:
                raise
            scheduler.blame(error)
        if scheduler.idle or (self._experts.due and not scheduler.looping):
            self._experts.refresh()

    def _run(self) -> None:
        try:
            if self._progress < 1:
                self._warm_up()
            due = 0.0
            while not (self._stopped and self._scheduler.idle):
                if time.monotonic() >= due:
                    due = time.monotonic() + IDLE_SECONDS
                    self._cache.reconcile()
                with self._changed:
                    woken = self._changed.wait_for(lambda: self._stopped or not self._scheduler.idle, IDLE_SECONDS)
                self._step() if woken else self._runner.keep_alive()
        except Exception as error:
            if self._on_fatal:  # requests that come meanwhile are not refused: they go to the next process too
                self._cache.close()
                return self._on_fatal(error)
            with self._changed:
                self._stopped = f"the engine has stopped: {error_text(error)}"
            self._finish_all()
        self._cache.close()
