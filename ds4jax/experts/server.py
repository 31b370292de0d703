"""The thread behind pools whose experts are not all in pinned RAM: it answers the device, and fills RAM meanwhile."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence

import numpy as np

from ds4jax.experts.host import READERS
from ds4jax.experts.pager import Pager
from pallas_kernels.cpu import moves

POLL_SECONDS, IDLE_POLL_SECONDS = 5e-5, 5e-3
IDLE_SECONDS = 1.0  # since the device last fetched anything
QUIET_SECONDS = 0.05  # likewise, before the disk is used for filling


class ExpertServer:
    def __init__(self, orders: Mapping[Pager, Sequence[int]]) -> None:
        """Each pool's RAM is filled with its keys in this order, for as long as it has room."""
        self._orders = {pager: list(order) for pager, order in orders.items()}
        self._filled = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="ds4jax-experts", daemon=True)
        self._thread.start()
        for workers in {pager.workers for pager in orders if pager.workers}:
            workers.start()

    def _fill(self) -> None:
        """A few records of the pool that has most left. A fault shows again if a step needs that record."""
        pager = max(self._orders, key=lambda pager: min(pager.host.empty, len(self._orders[pager])))
        order = self._orders[pager]
        if not (count := min(READERS, pager.host.empty, len(order))):
            self._filled = True
        with contextlib.suppress(Exception):
            pager.host.fetch(list(map(pager.name, order[:count])), lambda *_: None, passing=True)
        del order[:count]

    def _run(self) -> None:
        asked = -IDLE_SECONDS
        asking = [pager for pager in self._orders if pager.address is not None and not pager.complete]
        # A device that runs on these same cores would only be slowed by a thread that spins.
        signs = np.array([pair for pager in asking if pager.link.overlaps for pair in pager.board.signs()])
        while not self._stopped and (asking or not self._filled):
            if sum(pager.read_log() for pager in asking):
                asked = time.monotonic()
            elif (quiet := time.monotonic() - asked) > QUIET_SECONDS and not self._filled:
                self._fill()
            elif quiet < IDLE_SECONDS and signs.size:
                moves.await_difference(signs)
            else:
                time.sleep(POLL_SECONDS if quiet < IDLE_SECONDS else IDLE_POLL_SECONDS)

    def close(self) -> None:
        """Gives back the pools' RAM. The garbage collector may call this on a thread that it would wait for."""
        self._stopped = True
        if threading.current_thread().name.startswith(("ds4jax-experts", "ds4jax-read")):
            return threading.Thread(target=self.close, daemon=True).start()
        self._thread.join()
        for pager in self._orders:
            pager.close()
