"""Keeping a worker alive, and its requests going."""

import contextlib
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable

import msgspec
import numpy as np
from jaxtyping import UInt8

from converters import Ds4jaxError
from ds4jax.messages import Cancel, Counts, Finished, Listener, Request, Status, error_text
from ds4jax.worker.channel import Close, Limits, Load, Look, Ready, Reported, Shown, Submit, Withdraw
from ds4jax.worker.child import Child, Death
from ds4jax.worker.in_flight import InFlight
from ds4jax.worker.lifetime import TICK_SECONDS, Event, Lifetime
from ds4jax.worker.reports import write_report

MAX_FAILED_STARTS = (
    5  # in a row. A death with no request to blame is one, unless the worker had answered, or idled long.
)
SETTLED_SECONDS = 60
OUTSIDE_STRIKE = 1 / 16  # what a kill from outside counts for. Not nothing: daemons that guard the memory kill so too.
BACK_OFF_SECONDS = 1.0  # after the first; then twice as long each time


class Supervisor:
    """A `Backend`. One thread starts the workers, reads their messages, and calls the requests' listeners."""

    context = 0
    _in_flight: InFlight

    def __init__(
        self,
        load: Load,
        *,
        queue_size: int,
        stall_seconds: float,
        say: Callable[[str], None],
        on_end: Callable[[], None],
        launch: Callable[..., Child] = Child,
    ) -> None:
        """Waits for the first worker's plan, and raises its error if it has none. `load` goes to each worker.

        `on_end` is called if it closes by itself: no worker can be started, or the process that it followed has closed.
        """
        self._load, self._queue_size, self._stall_seconds = load, queue_size, stall_seconds
        self._say, self._on_end, self._launch = say, on_end, launch
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._shown, self._earlier, self._tiers = (
            Status(starting="loading", progress=0),
            Status(),
            np.zeros((0, 0), np.uint8),
        )
        self._worker: Lifetime | None = None
        self._ready: Ready | None = None  # the latest
        self._closing, self._watched, self._error, self._planned = False, False, "", threading.Event()
        self._thread = threading.Thread(target=self._run, name="ds4jax-supervisor", daemon=True)
        self._thread.start()
        self._planned.wait()
        if not self.context:
            raise Ds4jaxError(self._error)

    def submit(self, *requests: tuple[Request, Listener]) -> list[Cancel]:
        def cancel(number: int) -> None:
            self._in_flight.mark_cancelled(number)
            self._events.put((None, Withdraw(number)))

        numbers = self._in_flight.admit(*requests)
        self._events.put((None, Submit({})))
        return [functools.partial(cancel, number) for number in numbers]

    def _totals(self) -> Status:
        """Counts go on from those of earlier workers."""
        shown, earlier = self._shown, self._earlier
        counts = {name: getattr(shown, name) + getattr(earlier, name) for name in vars(Counts())}
        uses = {tier: count + earlier.expert_uses.get(tier, 0) for tier, count in shown.expert_uses.items()}
        return dataclasses.replace(shown, **counts, expert_uses=earlier.expert_uses | uses, restarts=earlier.restarts)

    def status(self) -> Status:
        self._watched, (running, waiting), status = True, self._in_flight.count(), self._totals()
        healthy = bool((worker := self._worker) and worker.serving)
        return dataclasses.replace(status, healthy=healthy, running=running, waiting=waiting)

    def expert_map(self) -> UInt8[np.ndarray, "layers experts"]:
        self._watched = True
        return self._tiers

    def close(self) -> None:
        """Ends every request, and waits until the worker has written its files. Raises what has gone wrong for good."""
        self._in_flight.close("the engine is shutting down")
        self._events.put((None, Close()))
        self._thread.join()
        error, self._error = self._error, ""
        if error:
            raise Ds4jaxError(error)

    def _run(self) -> None:
        try:
            self._keep_workers()
        except Exception as error:
            self._error = error_text(error)
        self._planned.set()
        if self.context:
            self._in_flight.close(self._error)
            self._in_flight.fail_all()
            if not self._closing:
                self._on_end()

    def _keep_workers(self) -> None:
        failures = 0.0
        while not self._closing:
            death, worker = self._run_worker()
            if self._closing:
                if worker and worker.ready_at and death.status != 0:
                    raise Ds4jaxError(worker.error or f"the worker failed as it shut down: {death.cause}")
                return
            if not self._ready:
                raise Ds4jaxError((worker and worker.error) or f"the worker could not start: {death.cause}")
            strike, had_work = OUTSIDE_STRIKE if death.from_outside else 1, bool(self._in_flight.sent)
            blames = had_work and worker and worker.worked
            if worker and (worker.drew or (worker.age_seconds > SETTLED_SECONDS and not had_work)):
                failures = 0
            elif not blames:
                failures += strike
            self._report_death(death, self._ready.engine, strike if blames else 0)
            if failures >= MAX_FAILED_STARTS:
                raise Ds4jaxError(f"the worker cannot be started again: {death.cause}")
            deadline = time.monotonic() + (BACK_OFF_SECONDS * 2 ** (failures - 1) if failures >= 1 else 0)
            while not self._closing and time.monotonic() < deadline:
                self._attend()

    def _run_worker(self) -> tuple[Death, Lifetime | None]:
        """A worker's whole life."""
        try:
            self._worker = worker = Lifetime(self._launch, self._events, self._stall_seconds)
        except OSError as error:
            return Death(f"no process could be made: {error.strerror}", None, "", False), None
        try:
            worker.send(self._load)
            while not worker.over and not (self._closing and not worker.ready_at):
                self._attend()
                if worker.tick(has_work=lambda: self._closing or bool(self._in_flight.sent)) and self._watched:
                    self._watched = False
                    worker.send(Look())
        finally:
            self._worker = None
            death = worker.end()
        return death, worker

    def _attend(self) -> None:
        """To the next event, if one comes soon."""
        worker, send = self._worker, self._worker.send if self._worker else lambda _: None
        try:
            source, letter = self._events.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return
        if source and (source is not worker or not source.hear(letter)):
            return
        match letter:
            case Shown(status, _, experts):
                self._shown = status
                self._tiers = self._tiers if experts is None else np.array(list(map(bytearray, experts)), np.uint8)
                return
            case Limits() if not self.context:
                self._in_flight, self.context = InFlight(letter, self._queue_size), letter.context
                # A later worker might choose less, with less memory free, and requests were admitted for this one.
                self._load = msgspec.structs.replace(self._load, options=self._load.options | {"context": self.context})
                self._planned.set()
            case Limits():
                self._in_flight.limits = letter
            case Ready(weights) if source and self._ready and weights != self._ready.weights:
                source.dismiss("the model's files have changed")
            case Ready() if source:
                self._ready, source.ready_at = letter, time.monotonic()
            case Withdraw(number):
                self._in_flight.cancel(number, send)
            case Close() if not self._closing:
                self._closing = True
                self._on_end() if source else send(letter)
            case Reported(number, report):
                self._in_flight.hear(number, report, send)
                if not isinstance(report, Finished):
                    return
        if worker and worker.serving and not self._closing:
            self._in_flight.dispatch(send)

    def _report_death(self, death: Death, engine: str, strike: float) -> None:
        settings = msgspec.structs.asdict(self._load) | {
            "queue": self._queue_size,
            "stall_seconds": self._stall_seconds,
        }
        where = write_report(death, engine=engine, settings=msgspec.to_builtins(settings), jobs=self._in_flight.facts())
        earlier = dataclasses.replace(self._totals(), restarts=self._earlier.restarts + 1)
        self._earlier, self._shown = earlier, Status(memory_bytes=earlier.memory_bytes)
        refused = self._in_flight.take_back(death.cause, strike)
        with contextlib.suppress(OSError, ValueError):  # a closed log must not end the server
            counts = f"{len(self._in_flight.entries)} requests kept, {refused} refused"
            self._say(f"warning: the worker failed: {death.cause}; {counts}; {where}")
