"""Serving a model that is split over several processes: the first has the scheduler, and the others copy its work."""

from typing import Any

import jax
import msgspec

from converters import Ds4jaxError
from ds4jax.messages import Message
from ds4jax.runtime.faults import ProcessLost
from ds4jax.runtime.runner import ModelRunner, Progress
from ds4jax.runtime.split.peers import PIECE_BYTES
from ds4jax.runtime.work import Work


class _Order(Message, frozen=True):
    """With no work, only a sign of life: a collective that is left waiting times out."""

    work: Work | None = None
    reset: bool = False
    last: bool = False


class SharedRunner(ModelRunner):
    """One in each process. The first is given the work, and the others `follow`."""

    _leading = False  # from the end of the warm-up, which every process does by itself

    def _order(self, order: _Order) -> None:
        if self._leading:
            self.model.peers.gather_bytes(msgspec.msgpack.encode(order))

    def warm_up_all(self, progress: Progress) -> None:
        super().warm_up_all(progress)
        for size in PIECE_BYTES:
            self.model.peers.gather_bytes(bytes(size))
        self._leading = jax.process_index() == 0

    def execute(self, work: Work) -> Any:
        self._order(_Order(work))
        return super().execute(work)

    def reset(self) -> None:
        self._order(_Order(reset=True))
        super().reset()

    def keep_alive(self) -> None:
        self._order(_Order())

    def dismiss(self) -> None:
        self._order(_Order(last=True))

    def follow(self) -> None:
        """Until it is dismissed. An error in a work is the first process's to deal with, since it gets it too."""
        while not (order := msgspec.msgpack.decode(self.model.peers.gather_bytes()[0], type=_Order)).last:
            try:
                if order.work:
                    self.execute(order.work)
                elif order.reset:
                    self.reset()
            except Ds4jaxError as error:
                if isinstance(error, ProcessLost):
                    raise
