"""Driving a `ModelRunner` by hand, for a benchmark that needs the state between its steps."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from converters import Ds4jaxError
from ds4jax.experts.link import link_to
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Decode, Prefill


def prefill(runner: ModelRunner, tokens: Sequence[int], *, start: int = 0, slot: int = 0) -> None:
    cuts = list(runner.chunks.cut(len(tokens)))
    runner.execute(Prefill(slot, start, list(tokens), cuts, brief=runner.chunks.count_brief(cuts, len(tokens))))


def decode(runner: ModelRunner, count: int, taken: list[float] | None = None) -> list[list[int]]:
    """The tokens of every slot, each of which has had a `Start` with `count` remaining.

    `taken` gains the time at which each step was reported.
    """
    slots, running = list(range(runner.slots)), True
    drawn: list[list[int]] = [[] for _ in slots]
    while (unfinished := min(map(len, drawn)) < count) or running:
        steps, rows, running = runner.execute(Decode(slots, last=not unfinished))
        if taken is not None:
            taken += [time.perf_counter()] * len(steps)
        for step, own in zip(steps, rows, strict=True):
            if step.fault.any():
                if running:
                    runner.execute(Decode(slots, last=True))  # which raises the cause, if it is known
                raise Ds4jaxError("the logits are not finite")
            for slot, row in own.items():
                drawn[slot] += step.tokens[row, : step.length[row]].tolist()
    return drawn


def overwrite(array: jax.Array, values: Any) -> None:
    """In place, so that programs which have been compiled see it."""
    link, held = link_to(array.device), np.ascontiguousarray(values, array.dtype).reshape(array.shape)
    link.upload(array.block_until_ready().unsafe_buffer_pointer(), held)
    link.wait()
