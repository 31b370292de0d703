"""The worker's side: messages become a scheduler's jobs, and its reports become messages."""

import base64
import contextlib
import dataclasses
import functools
import queue
import sys
import threading
import time
from typing import Any

import jax
import numpy as np

from converters import Ds4jaxError
from ds4jax.api.engine import Engine
from ds4jax.messages import Cancel, Finished, Job, Leeway, Report
from ds4jax.runtime.sampler import SamplingParams
from ds4jax.scheduler.scheduler import Scheduler
from ds4jax.worker.channel import Channel, Message

STATUS_SECONDS = 0.2
PATIENCE_SECONDS = 0.004  # for the front to work out a mask. After that, other answers go on without this one.
COMPILING = "/jax/core/compile/"  # JAX's events for tracing, lowering and compiling


class FarGuide:
    """Stands for a guide in the front, which is asked only when the leeway that it gave is used up."""

    def __init__(self, channel: Channel, number: int) -> None:
        self._channel, self._number = channel, number
        self._known, self._leeway = threading.Event(), Leeway()
        self._ask()

    def _ask(self) -> None:
        self._known.clear()
        self._asked_at = time.monotonic()
        self._channel.send("ask", self._number)

    def grant(self, mask: tuple[int, str] | None, tokens: int | None, until: int | None) -> None:
        allowed = mask and np.unpackbits(np.frombuffer(base64.b64decode(mask[1]), np.uint8), count=mask[0]).view(bool)
        self._leeway = Leeway(allowed, 1 if mask else tokens, until)
        self._known.set()

    def leeway(self) -> Leeway:
        known = self._known.wait(self._asked_at + PATIENCE_SECONDS - time.monotonic())
        return self._leeway if known else Leeway(tokens=0)

    def push(self, token: int) -> None:
        _, tokens, until = self._leeway
        if tokens == 1 or token == until:
            self._ask()
        elif tokens:
            self._leeway = self._leeway._replace(tokens=tokens - 1)


class Compilers:
    """Follows JAX's compiling, on any thread."""

    def __init__(self) -> None:
        self._lock, self._depth, self._lately = threading.Lock(), 0, False
        jax.monitoring.register_scalar_listener(functools.partial(self._note, 1))
        jax.monitoring.register_event_duration_secs_listener(functools.partial(self._note, -1))

    def _note(self, change: int, event: str, _: float, **__: Any) -> None:
        if event.startswith(COMPILING):
            with self._lock:
                self._depth, self._lately = max(0, self._depth + change), True

    def were_busy(self) -> bool:
        """Since the last call."""
        with self._lock:
            lately, self._lately = self._lately, self._depth > 0
        return lately


_compilers = functools.cache(Compilers)


class Relay:
    def __init__(self, engine: Engine, channel: Channel, **options: Any) -> None:
        """`options` are the scheduler's. The front bounds the queue."""
        self._engine, self._channel, self._compilers = engine, channel, _compilers()
        self._scheduler = Scheduler(engine, queue=sys.maxsize, **options)
        self._cancels: dict[int, Cancel] = {}
        self._guides: dict[int, FarGuide] = {}
        self._lock = threading.Lock()  # a job may end before `submit` has returned
        self._shown_map: np.ndarray | None = None

    def serve(self, inbox: queue.SimpleQueue[Message]) -> None:
        """Until `close`, and until the snapshots are on disk."""
        engine, due = self._engine, time.monotonic() + STATUS_SECONDS
        facts = {"context": engine.context, "vocab": engine._vocab, "stops": sorted(engine.tokenizer.stops)}
        self._show()
        self._channel.send(
            "ready", facts | {"seats": engine._plan.parallel, "weights": engine._digest, "engine": str(engine)}
        )
        with contextlib.closing(self._scheduler):
            while True:
                with contextlib.suppress(queue.Empty):
                    if (message := inbox.get(timeout=max(0, due - time.monotonic()))) == ["close"]:
                        return
                    self._obey(message)
                if time.monotonic() >= due:
                    self._show()
                    due = time.monotonic() + STATUS_SECONDS

    def _obey(self, message: Message) -> None:
        with self._lock:
            match message:
                case ["submit", number, fields]:
                    self._submit(number, **fields)
                case ["cancel", number] if number in self._cancels:
                    self._cancels[number]()
                case ["leeway", number, *leeway] if number in self._guides:
                    self._guides[number].grant(*leeway)
                case ["look"]:
                    self._scheduler.status(watched=True)

    def _submit(self, number: int, *, filters: dict[str, Any], guided: bool, **fields: Any) -> None:
        guide = FarGuide(self._channel, number) if guided else None
        on_chunk = functools.partial(self._channel.send, "chunk", number)
        job = Job(**fields, filters=SamplingParams(**filters), guide=guide, on_chunk=on_chunk)
        try:
            self._cancels[number] = self._scheduler.submit(job, functools.partial(self._report, number))
        except Ds4jaxError as error:
            self._channel.send("ended", number, *Finished("failed", error=str(error)))
        else:
            self._guides |= {number: guide} if guide else {}

    def _report(self, number: int, report: Report) -> None:
        if isinstance(report, Finished):
            with self._lock:
                del self._cancels[number]
                self._guides.pop(number, None)
        self._channel.send(type(report).__name__.lower(), number, *report)

    def _show(self) -> None:
        if (tiers := self._scheduler.expert_map(watched=False)) is not self._shown_map:
            self._channel.send("experts", [row.tobytes().decode() for row in tiers + ord("0")])
            self._shown_map = tiers
        # A wait for a GPU that has hung may spin, so there the CPU's time shows nothing unless it goes to compiling.
        computing = self._compilers.were_busy() or self._engine._device.platform == "cpu"
        self._channel.send("status", dataclasses.asdict(self._scheduler.status(watched=False)), computing)
