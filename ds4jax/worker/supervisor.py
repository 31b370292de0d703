"""Keeping a worker alive, and its requests going."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import msgspec
import numpy as np
from jaxtyping import UInt8

from converters import Ds4jaxError
from ds4jax.console import say
from ds4jax.messages import Cancel, Counts, Listener, Request, Scores, Status, Token, error_text
from ds4jax.worker.channel import Close, Failed, Letter, Load, Look, Planned, Ready, Reported, Shown
from ds4jax.worker.child import Child, Death, Events
from ds4jax.worker.in_flight import InFlight
from ds4jax.worker.reports import write_report

TICK_SECONDS = 0.1
# In a row. A death with no request to blame is one, unless the worker had answered, or idled long.
MAX_FAILED_STARTS = 5
SETTLED_SECONDS = 60
OUTSIDE_STRIKE = 1 / 16  # what a kill from outside counts for. Not nothing: daemons that guard the memory kill so too.
BACK_OFF_SECONDS = 1.0  # after the first; then twice as long each time


class Supervisor:
    """A `Backend`. One thread starts the workers, reads their messages, and calls the requests' listeners."""

    def __init__(
        self, load: Load, on_plan: Callable[["Supervisor", Planned], None], *, queue_size: int, stall_seconds: float
    ) -> None:
        """Returns at once. It takes requests from when `on_plan` is called. With `stall_seconds` of 0, none is a stall.

        It has `ended` after `close`, when no worker can be started, or when the process that it follows has closed.
        """
        self._load, self._on_plan, self._stall_seconds = load, on_plan, stall_seconds
        self.context, self.ended, self._in_flight = 0, Future[None](), InFlight(queue_size)
        self._events: Events = queue.SimpleQueue()
        self._shown, self._earlier = Status(starting="opening", progress=0), Status()
        self._tiers = np.zeros((0, 0), np.uint8)
        self._worker: Child | None = None  # this and the next are the latest
        self._ready: Ready | None = None
        self._closing, self._watched, self._error = False, False, ""
        threading.Thread(target=self._run, name="ds4jax-supervisor", daemon=True).start()

    def submit(self, *requests: tuple[Request, Listener]) -> list[Cancel]:
        entries = self._in_flight.admit(*requests)
        self._events.put((None, None))
        return [entry.cancel for entry in entries]

    def _totals(self) -> Status:
        """Counts go on from those of earlier workers."""
        shown, earlier = self._shown, self._earlier
        counts = {name: getattr(shown, name) + getattr(earlier, name) for name in vars(Counts())}
        uses = {tier: count + earlier.expert_uses.get(tier, 0) for tier, count in shown.expert_uses.items()}
        return dataclasses.replace(shown, **counts, expert_uses=earlier.expert_uses | uses, restarts=earlier.restarts)

    def status(self) -> Status:
        self._watched, status = True, self._totals()
        status.running, status.waiting = self._in_flight.count()
        status.healthy = bool(self._worker and self._worker.ready and not self._worker.over)
        return dataclasses.replace(status, starting="", progress=1.0) if status.healthy else status

    def expert_map(self) -> UInt8[np.ndarray, "layers experts"]:
        self._watched = True
        return self._tiers

    def close(self) -> None:
        """Ends every request, and waits until the worker has written its files. Raises what has gone wrong for good."""
        self._in_flight.close("the engine is shutting down")
        self._events.put((None, Close()))
        self.ended.result()
        error, self._error = self._error, ""
        if error:
            raise Ds4jaxError(error)

    def _run(self) -> None:
        try:
            self._keep_workers()
        except Exception as error:
            self._error = error_text(error)
        self._in_flight.close(self._error)
        self._in_flight.fail_all()
        self.ended.set_result(None)

    def _keep_workers(self) -> None:
        failures = 0.0
        while not self._closing:
            death, worker = self._run_worker(), self._worker
            if self._closing:
                if worker and worker.ready and death.status != 0:
                    raise Ds4jaxError(worker.error or f"the worker failed as it shut down: {death.cause}")
                return
            self._ready = self._ready or (worker.early if worker and worker.worked else None)
            if not self._ready:
                raise Ds4jaxError((worker and worker.error) or f"the worker could not start: {death.cause}")
            strike, had_work = OUTSIDE_STRIKE if death.from_outside else 1, bool(self._in_flight.sent)
            blames = had_work and worker and worker.worked
            if worker and (worker.drew or (time.monotonic() > worker.ready_at + SETTLED_SECONDS and not had_work)):
                failures = 0
            elif not blames:
                failures += strike
            self._report_death(death, self._ready.engine, strike if blames else 0)
            if failures >= MAX_FAILED_STARTS:
                raise Ds4jaxError(f"the worker cannot be started again: {death.cause}")
            self._worker = None
            deadline = time.monotonic() + (BACK_OFF_SECONDS * 2 ** (failures - 1) if failures >= 1 else 0)
            while not self._closing and time.monotonic() < deadline:
                self._attend()

    def _run_worker(self) -> Death:
        """A worker's whole life."""
        try:
            self._worker = worker = Child(self._events)
        except OSError as error:
            return Death(f"no process could be made: {error.strerror}")
        try:
            worker.channel.send(self._load)
            while not worker.over and (worker.ready or worker.worked or not self._closing):
                self._attend()
                worker.watch(has_work=self._closing or bool(self._in_flight.sent))
                if 0 < self._stall_seconds < worker.still_seconds:
                    worker.over, worker.error = True, f"it made no progress for {self._stall_seconds:g} s"
                    worker.ask_for_stacks()
                if self._watched:
                    self._watched = False
                    worker.channel.send(Look())
        finally:
            death = worker.end()
        return death

    def _attend(self) -> None:
        """To the next event, if one comes soon; and when no more are waiting, to the requests."""
        worker, source, letter = self._worker, None, None
        with contextlib.suppress(queue.Empty):
            source, letter = self._events.get(timeout=TICK_SECONDS)
        if isinstance(letter, Close):
            self._closing = True
            if worker and not source:
                worker.channel.send(letter)
        elif worker and source is worker:
            self._hear(worker, letter)
        if self._events.empty():
            answers = worker and (worker.ready or worker.early) and not worker.over
            self._in_flight.dispatch(worker.channel if worker and answers else None)

    def _hear(self, worker: Child, letter: Letter | None) -> None:
        match letter:
            case None:
                worker.over = True
            case Failed(error):
                worker.over, worker.error = True, error
            case Shown(status, computing, experts):
                self._shown, worker.computing = status, computing
                self._tiers = self._tiers if experts is None else np.array(list(map(bytearray, experts)), np.uint8)
            case Planned():
                self._in_flight.plan = letter
                if not self.context:
                    # With less memory free, a later worker might choose less than requests were admitted for.
                    self.context = self._load.options["context"] = letter.context
                    self._on_plan(self, letter)
            case Ready(weights) if self._ready and weights != self._ready.weights:
                worker.over, worker.error = True, "the model's files have changed"
            case Ready(warm=False):
                worker.early = letter
            case Ready():
                self._ready, worker.ready_at = letter, time.monotonic()
            case Reported(number, report):
                worker.still_seconds, worker.worked = 0.0, True
                worker.drew |= isinstance(report, Token | Scores)
                self._in_flight.hear(number, report)

    def _report_death(self, death: Death, engine: str, strike: float) -> None:
        in_flight, settings = self._in_flight, msgspec.structs.asdict(self._load)
        settings |= {"queue": in_flight.queue, "stall_seconds": self._stall_seconds}
        jobs = [entry.facts() for entry in in_flight.entries]
        where = write_report(death, engine=engine, settings=msgspec.to_builtins(settings), jobs=jobs)
        earlier = dataclasses.replace(self._totals(), restarts=self._earlier.restarts + 1)
        self._earlier, self._shown = earlier, Status(memory_bytes=earlier.memory_bytes)
        refused = in_flight.take_back(death.cause, strike)
        kept = len(in_flight.entries)
        say(f"warning: the worker failed: {death.cause}; {kept} requests kept, {refused} refused; {where}")
