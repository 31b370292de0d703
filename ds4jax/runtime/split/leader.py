"""Serving a model that is split over several processes: the first has the scheduler, and the others copy its work."""

from typing import Any

import msgspec

from converters import Ds4jaxError
from ds4jax.messages import Message
from ds4jax.runtime.runner import ModelRunner, Progress
from ds4jax.runtime.work import Work


class _Order(Message, frozen=True):
    """With no work, only a sign of life: a collective that is left waiting times out."""

    work: Work | None = None
    reset: bool = False
    last: bool = False


class Leader(ModelRunner):
    _leading = False  # from the end of the warm-up, which every process does by itself

    def _order(self, order: _Order) -> None:
        if self._leading:
            self.model.peers.gather_bytes(msgspec.msgpack.encode(order))

    def warm_up_all(self, progress: Progress) -> None:
        super().warm_up_all(progress)
        self._leading = True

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


def follow(runner: ModelRunner) -> None:
    """Until the leader dismisses it. An error in a work is the leader's to deal with, since it gets it too."""
    while not (order := msgspec.msgpack.decode(runner.model.peers.gather_bytes()[0], type=_Order)).last:
        if order.reset:
            runner.reset()
        elif order.work:
            try:
                runner.execute(order.work)
            except Ds4jaxError as error:
                if is_fatal(error):
                    raise
