"""Some requests on a scheduler of their own, which runs on whichever thread wants their reports."""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Collection, Sequence

from converters import Ds4jaxError
from ds4jax.messages import Listener, Request, error_text
from ds4jax.options import DraftOptions
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.loading import LoadedModel
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler import sequence
from ds4jax.scheduler.prefix_cache import PrefixCache, auto_ram_bytes
from ds4jax.scheduler.scheduler import Scheduler

MAX_WAITING = 32  # the scheduler looks at each of them in every step


@dataclasses.dataclass(eq=False)
class Run:
    """Nothing is allocated before the first step, or kept after the last. Requests are taken in their order."""

    model: LoadedModel
    requests: Sequence[tuple[Request, Listener]]
    slots: int = 1
    drafts: DraftOptions | None = None
    ends: Collection[int] = ()

    def __post_init__(self) -> None:
        self.started_at = self.compile_seconds = 0.0
        self.sequences: dict[int, sequence.Sequence] = {}  # that the scheduler has, by their places in `requests`
        self._later, self._wanted = collections.deque(range(len(self.requests))), set(range(len(self.requests)))
        self._lock, self._error = threading.Lock(), ""
        self._runner: ModelRunner | None = None

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        start, requests = time.perf_counter(), [request for request, _ in self.requests]
        self._runner = runner = ModelRunner(self.model, self.slots, self.drafts)
        lengths = {len(request.prompt) - 1 for request in requests}
        sizes = {size for length in lengths for _, size in runner.chunks.cut(length)}
        runner.warm_up(sizes, decode=any(request.max_tokens for request in requests))
        shares = any(request.boundaries for request in requests)
        ram_bytes = min(self.model.peers.gather(auto_ram_bytes(self.model))) if shares else 0
        self.started_at = time.perf_counter()
        self.compile_seconds = self.started_at - start
        return Scheduler(
            runner, self.ends, PrefixCache(runner.size_bytes, ram_bytes=ram_bytes, folder=None, disk_bytes=0)
        )

    def read(self, index: int, answered: Callable[[], object]) -> None:
        """Takes steps until that request is `answered`, and shows how far its prompt is."""
        with waiting("reading", late=True) as wait:
            while not answered():
                if self._runner:
                    own = self.sequences.get(index)
                    wait(*(min(own.position or 0, own.goal), own.goal) if own else (0, 0))
                self.step(index)

    def step(self, index: int) -> None:
        """Unless that request has ended. After an exception, all that have not ended fail."""
        with self._lock:
            if index not in self._wanted:
                return
            if self._error:
                raise Ds4jaxError(f"the batch has ended, after {self._error}")
            try:
                self._step()
            except BaseException as error:
                self._error = error_text(error).removesuffix(": ")
                self.close()
                raise

    def _step(self) -> None:
        is_warm, scheduler = bool(self._runner), self._scheduler
        while self._later and len(scheduler.waiting) < MAX_WAITING:
            if (index := self._later.popleft()) in self._wanted:
                self.sequences[index] = scheduler.sequence(*self.requests[index])
                scheduler.waiting.append(self.sequences[index])
        if is_warm:  # or else compiling was this step's work
            scheduler.step()
        for index in [index for index, own in self.sequences.items() if own.finished]:
            del self.sequences[index]
            self.drop(index)

    def drop(self, index: int) -> None:
        """Nobody will ask for more of this one. It takes no lock, since the garbage collector may call it."""
        self._wanted.discard(index)
        if own := self.sequences.get(index):
            own.cancel()
        if not self._wanted:
            self.close()

    def close(self) -> None:
        """Frees the state, and lets go of the model."""
        runner, self._runner = self._runner, None
        for name in ("_scheduler", "model"):
            vars(self).pop(name, None)
        if runner:
            runner.reset()
