"""The decode loop's other line to the host: each step hands its logits over, and waits for the token to feed next.

A call to XLA costs the host twice what a step costs a GPU, so a caller who chooses tokens one by one keeps the loop
running. It waits in a callback and not in a kernel, which leaves the device free for the caller's own work.
"""

import contextlib
import dataclasses
import itertools
import queue
import time
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float32, Int32

from ds4jax.experts.link import Link
from ds4jax.runtime.mailbox import mask_words
from ds4jax.runtime.stage import Stage

PATIENCE_SECONDS = 0.1  # for a token. Then the loop ends, and the next token starts it again.
STOP = -1


class Feeder:
    """The host's end, for one run of the loop."""

    def __init__(self, stage: Stage) -> None:
        self.tokens, self.logits = queue.SimpleQueue[int](), queue.SimpleQueue[Any]()
        self._stage, number = stage, next(_numbers)
        self.line, _feeders[number] = FeederLine(np.int32(number), stage.link), self  # type: ignore[arg-type]

    def exchange(self, logits: Float32[np.ndarray, " vocab"]) -> int:
        """After logits that are not finite the loop ends, so that any error behind them is raised."""
        self.logits.put(logits)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while np.isfinite(logits[0]) and not self._stage.awaited and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return self.tokens.get(timeout=0.001)
        return STOP


_numbers, _feeders = itertools.count(), weakref.WeakValueDictionary[int, Feeder]()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FeederLine:
    """The device's end. The token comes as a mask that allows nothing else; a mask that is late ends the loop."""

    number: Int32[Array, ""]  # of the feeder, since programs are shared
    link: Link = dataclasses.field(metadata={"static": True})
    first = np.int32(0)

    def receive(self, step: Array, waits: Array, logits: Float32[Array, "1 1 vocab"]) -> tuple[Array, ...]:
        def serve(context: Any, output: Any, request: Any) -> None:
            words = link.download(request, context)
            link.reply(output, np.array([_feeders[words[-1]].exchange(words[:-1].view(np.float32))], np.int32), context)

        link, words = self.link, jnp.append(lax.bitcast_convert_type(logits, jnp.int32), self.number)
        (token,) = buffer_callback(serve, jax.ShapeDtypeStruct((1,), jnp.int32))(words)
        mask = jnp.where(jnp.arange(mask_words(logits.size)) == token // 32, 1 << token % 32, 0)
        return mask[None, None], token != STOP, step + 2

    def post(self, step: Array, report: Any, goes_on: Array) -> Int32[Array, ""]:
        return step + 1
