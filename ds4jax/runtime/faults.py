"""Telling what went wrong: the kind of an error, and the first thing that `check` found."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters import Ds4jaxError
from ds4jax.models.base import Batch
from pallas_kernels.checker import Checker

OUT_OF_MEMORY = "out of memory: try a smaller --expert-cache, --prefill-chunk or context"

_not_finite = jax.jit(lambda x: ~jnp.isfinite(x).all(range(2, x.ndim)).ravel())


class StateLost(Ds4jaxError):
    """A step consumed its state and failed, but would now succeed."""


class ProcessLost(Ds4jaxError):
    """One of the processes that share a model has gone, or can no longer use its device."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(name in str(error) for name in ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"))


def is_fatal(error: Exception) -> bool:
    """After an illegal access, say, every later use of the device by this process fails."""
    on_device = isinstance(error, jax.errors.JaxRuntimeError) or "CUDA_ERROR" in str(error)
    return isinstance(error, ProcessLost) or (on_device and not is_out_of_memory(error))


def _position(wrong: np.ndarray, places: np.ndarray | None) -> str | None:
    """None if only padding is wrong. An operation that does not take the whole chunk gets its range."""
    if places is None:
        return "" if wrong.any() else None
    if wrong.size != places.size:
        real = places[places >= 0]
        return f" in positions {real.min():,} to {real.max():,}" if real.size else ""
    if not (found := np.flatnonzero(wrong & (places.ravel() >= 0))).size:
        return None
    sequence = f" of sequence {found[0] // places.shape[1]}" * (len(places) > 1)
    return f" at position {places.flat[found[0]]:,}{sequence}" + f" and {found.size - 1:,} more" * (found.size > 1)


def raise_first_fault(checker: Checker, place: str, outputs: Any, batch: Batch | None) -> None:
    """After a part of the model has been started: waits for it."""
    places = None
    if batch:
        starts, lengths, steps = np.asarray(batch.starts), np.asarray(batch.lengths), np.arange(batch.tokens.shape[1])
        places = np.where(steps < lengths[:, None], starts[:, None] + steps, -1)
    for fault in checker.take_faults():
        if (position := _position(fault.wrong, places)) is not None:
            among = places.ravel() >= 0 if places is not None and places.size == fault.wrong.size else True
            raise Ds4jaxError(f"check failed in {place}{position}: {fault.describe(among)}")
    for output in jax.tree.leaves(outputs):
        if (position := _position(np.asarray(_not_finite(output)), places)) is not None:
            raise Ds4jaxError(f"check failed in {place}{position}: its output {list(output.shape)} is not finite")
