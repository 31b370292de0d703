"""Keeping a worker alive, and its jobs going."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import UInt8

from converters import Ds4jaxError
from ds4jax.messages import Cancel, Job, Report, Status
from ds4jax.scheduler.sequence import error_text
from ds4jax.worker.child import Child, Death
from ds4jax.worker.in_flight import Ledger
from ds4jax.worker.lifetime import TICK_SECONDS, Event, Shift
from ds4jax.worker.metrics import Gauges
from ds4jax.worker.reports import write_report

MAX_FAILED_STARTS = 5  # in a row. A death with no job to blame is one, unless the worker had answered, or idled long.
SETTLED_SECONDS = 60
OUTSIDE_STRIKE = 1 / 16  # what a kill from outside counts for. Not nothing: daemons that guard the memory kill so too.
BACK_OFF_SECONDS = 1.0  # after the first; then twice as long each time


class Supervisor:
    """A `Backend`. One thread starts the workers, reads their messages, and calls the jobs' listeners and guides."""

    context: int
    _ledger: Ledger

    def __init__(
        self,
        options: dict[str, Any],
        *,
        queue_size: int,
        stall_seconds: float,
        say: Callable[[str], None],
        on_giving_up: Callable[[], None],
        launch: Callable[..., Child] = Child,
    ) -> None:
        """Waits for the first worker to load, and raises its error if it cannot. `options` go to each worker."""
        self._options, self._queue_size, self._stall_seconds = options, queue_size, stall_seconds
        self._say, self._on_giving_up, self._launch = say, on_giving_up, launch
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._gauges, self._facts = Gauges(), dict[str, Any]()
        self._shift: Shift | None = None
        self._closing, self._watched, self._error, self._started = False, False, "", threading.Event()
        self._thread = threading.Thread(target=self._run, name="ds4jax-supervisor", daemon=True)
        self._thread.start()
        self._started.wait()
        if not self._facts:
            raise Ds4jaxError(self._error)

    def submit(self, job: Job, report: Callable[[Report], None]) -> Cancel:
        number = self._ledger.admit(job, report)
        self._events.put((None, ["submit"]))

        def cancel() -> None:
            self._ledger.mark_cancelled(number)
            self._events.put((None, ["cancel", number]))

        return cancel

    def status(self) -> Status:
        self._watched, (running, waiting) = True, self._ledger.count()
        healthy = bool((shift := self._shift) and shift.serving)
        return dataclasses.replace(self._gauges.status, healthy=healthy, running=running, waiting=waiting)

    def expert_map(self) -> UInt8[np.ndarray, "layers experts"]:
        self._watched = True
        return self._gauges.expert_map

    def close(self) -> None:
        """Ends every job, and waits until the worker has written its files. Raises what has gone wrong for good."""
        self._ledger.close("the engine is shutting down")
        self._events.put((None, ["close"]))
        self._thread.join()
        error, self._error = self._error, ""
        if error:
            raise Ds4jaxError(error)

    def _run(self) -> None:
        try:
            self._keep_workers()
        except Exception as error:
            self._error = error_text(error)
        self._started.set()
        if self._facts:
            self._ledger.close(self._error)
            self._ledger.fail_all()
            if not self._closing:
                self._on_giving_up()

    def _keep_workers(self) -> None:
        failures = 0.0
        while not self._closing:
            death, shift = self._employ()
            if self._closing:
                if shift and shift.ready_at and death.status != 0:
                    raise Ds4jaxError(shift.error or f"the worker failed as it shut down: {death.cause}")
                return
            if not self._facts:
                raise Ds4jaxError((shift and shift.error) or f"the worker could not start: {death.cause}")
            strike, had_work = OUTSIDE_STRIKE if death.from_outside else 1, bool(self._ledger.sent)
            blames = had_work and shift and shift.worked
            if shift and (shift.drew or (shift.age_seconds > SETTLED_SECONDS and not had_work)):
                failures = 0
            elif not blames:
                failures += strike
            self._mourn(death, strike if blames else 0)
            if failures >= MAX_FAILED_STARTS:
                raise Ds4jaxError(f"the worker cannot be started again: {death.cause}")
            deadline = time.monotonic() + (BACK_OFF_SECONDS * 2 ** (failures - 1) if failures >= 1 else 0)
            while not self._closing and time.monotonic() < deadline:
                self._attend()

    def _employ(self) -> tuple[Death, Shift | None]:
        """A worker's whole life."""
        try:
            self._shift = shift = Shift(self._launch, self._events, self._stall_seconds)
        except OSError as error:
            return Death(f"no process could be made: {error.strerror}", None, "", False), None
        try:
            shift.send("load", self._options)
            while not shift.over and not (self._closing and not shift.ready_at):
                self._attend()
                if shift.tick(has_work=lambda: self._closing or bool(self._ledger.sent)) and self._watched:
                    self._watched = False
                    shift.send("look")
        finally:
            self._shift = None
            death = shift.end()
        return death, shift

    def _attend(self) -> None:
        """To the next event, if one comes soon."""
        shift, send = self._shift, self._shift.send if self._shift else lambda *_: None
        try:
            source, message = self._events.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return
        if source and (source is not shift or not source.hear(message)):
            return
        match message:
            case ["status", fields, _]:
                return self._gauges.show(fields)
            case ["experts", rows]:
                return self._gauges.show_experts(rows)
            case ["ready", facts] if source:
                self._welcome(source, facts)
            case ["cancel", number]:
                self._ledger.cancel(number, send)
            case ["close"]:
                self._closing = True
                send("close")
            case [name, _, *_]:
                self._ledger.hear(message, send)
                if name != "ended":
                    return
        if shift and shift.serving and not self._closing:
            self._ledger.dispatch(send)

    def _welcome(self, shift: Shift, facts: dict[str, Any]) -> None:
        if not self._facts:
            limits = {name: facts[name] for name in ("context", "vocab", "stops", "seats")}
            self._ledger, self.context = Ledger(queue=self._queue_size, **limits), facts["context"]
            # A later worker might choose less, with less memory free, and jobs were admitted for this one.
            self._options = self._options | {"engine": self._options["engine"] | {"context": self.context}}
        elif facts["weights"] != self._facts["weights"]:
            return shift.dismiss("the model's files have changed")
        self._facts, self._ledger.seats, shift.ready_at = facts, facts["seats"], time.monotonic()
        self._started.set()

    def _mourn(self, death: Death, strike: float) -> None:
        settings = self._options | {"queue": self._queue_size, "stall_seconds": self._stall_seconds}
        where = write_report(death, engine=self._facts["engine"], settings=settings, jobs=self._ledger.facts())
        self._gauges.note_restart()
        refused = self._ledger.take_back(death.cause, strike)
        with contextlib.suppress(OSError, ValueError):  # a closed log must not end the server
            counts = f"{len(self._ledger.tasks)} requests kept, {refused} refused"
            self._say(f"warning: the worker failed: {death.cause}; {counts}; {where}")
