"""Both ends of the mailbox, through which the decode loop reports each step, and is given masks or told to stop."""

import contextlib
import dataclasses
import itertools
import math
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from converters import Ds4jaxError
from ds4jax.experts.link import Link, allocate, link_to
from pallas_kernels import Backend, mailbox
from pallas_kernels.mailbox import layout
from pallas_kernels.simt.remote import address_of, poll

BOX_ROWS = layout.FIRST_MASK + layout.MAX_MASKS
CHECK_SECONDS = 0.02  # between looks at whether the loop has failed


def mask_words(vocab: int) -> int:
    return math.ceil(vocab / 32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Line:
    """The device's end."""

    address: Int32[Array, "2"]
    first: Int32[Array, ""]  # the number of the first step: 0, or −1 for one step of which the host hears nothing
    width: int = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    def receive(self, step: Array, waits: Array, logits: Float32[Array, "batch width vocab"]) -> tuple[Array, ...]:
        batch, width, vocab = logits.shape
        masks, in_time, limit = mailbox.receive(
            self.address, step, waits, logits, count=batch * width, width=self.width, backend=self.backend
        )
        return masks[:, : mask_words(vocab)].reshape(batch, width, -1), in_time, limit

    def post(self, step: Array, report: Any, goes_on: Bool[Array, ""]) -> Int32[Array, ""]:
        leaves = [x.astype(jnp.int32) if x.dtype == bool else x for x in jax.tree.leaves((goes_on, report))]
        words = jnp.concatenate([lax.bitcast_convert_type(x, jnp.int32).ravel() for x in leaves])
        return mailbox.post(self.address, step, words, width=self.width, backend=self.backend)


def new_box(width: int, link: Link, backend: Backend) -> tuple[Int32[np.ndarray, "rows width"], Backend]:
    """A mailbox's memory, and what can reach that."""
    words = allocate(BOX_ROWS, width)
    with contextlib.suppress(Ds4jaxError):  # or callbacks will do
        link.register(words)
        return words, backend
    return words, "reference"


class Mailbox:
    """The host's end. The loop runs at most `RING` steps ahead of the reports that have been read."""

    def __init__(self, vocab: int, device: jax.Device, backend: Backend) -> None:
        self._link, self._step = link_to(device), 0
        self._words, self._backend = new_box(layout.row_words(mask_words(vocab)), self._link, backend)

    def line(self, *, silent: bool = False) -> Line:
        """For a new run of the loop."""
        self._words[0], self._step = 0, 0
        arrays: Any = address_of(self._words), np.int32(-silent)
        return Line(arrays[0], arrays[1], self._words.shape[1], self._backend)

    def send(self, masks: Int32[np.ndarray, "batch width words"] | None, *, last: bool) -> None:
        """For the step whose report is next."""
        if masks is not None:
            self._words[layout.FIRST_MASK :][: masks[..., 0].size, : masks.shape[2]] = masks.reshape(-1, masks.shape[2])
        self._words[0, layout.LIMIT] = 0 if last else self._step + layout.RING
        self._words[0, layout.READY] = self._step + 1

    def read[Report](self, like: Report, launch: Future[None]) -> tuple[Report, bool]:
        """Waits for the next report, and says whether another will follow."""
        while poll(self._words[0, layout.POSTED :], self._step + 1, CHECK_SECONDS) <= self._step:
            if launch.done() and self._words[0, layout.POSTED] <= self._step:
                raise launch.exception() or RuntimeError(f"the decode loop ended with no report of step {self._step}")
        shapes, tree = jax.tree.flatten(like)
        bounds = list(itertools.accumulate((shape.size for shape in shapes), initial=1))
        words = self._words[layout.FIRST_REPORT + self._step % layout.RING, : bounds[-1]].copy()
        self._step += 1
        leaves = (
            words[start : start + x.size].view(np.float32 if x.dtype == np.float32 else np.int32).reshape(x.shape)
            for start, x in zip(bounds, shapes, strict=False)
        )
        return jax.tree.unflatten(tree, leaves), bool(words[0])
