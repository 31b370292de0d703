"""Timing prefill and decode at a series of context lengths, by ds4-bench's method."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from converters import Ds4jaxError
from ds4jax.engine.engine import Engine
from ds4jax.experts.traffic import Traffic


def context_lengths(start: int, end: int, increment: int, factor: float) -> list[int]:
    """The last is always `end`."""
    lengths = [start]
    while (last := lengths[-1]) < end:
        lengths.append(min(end, max(last + 1, math.ceil(last * factor)) if factor > 1 else last + increment))
    return lengths


@dataclasses.dataclass(frozen=True)
class Measurement:
    context: int
    prefill_tokens: int
    prefill_seconds: float
    logits: Float32[np.ndarray, " vocab"]  # after the prefill
    decoded: list[int]
    step_seconds: list[float]  # of each turn of the decode loop
    decode_seconds: float  # with the choice of tokens
    snapshot_bytes: int
    traffic: tuple[Traffic, Traffic] | None = None  # of the prefill and of the decode, when streaming


@jax.jit
def _best_token(logits: Float32[Array, " vocab"], banned: Int32[Array, " stops"]) -> Array:
    return logits.at[banned].set(-jnp.inf).argmax().reshape(1, 1)


class Sweep:
    """Compiles when it is made, and measures as it is iterated."""

    def __init__(
        self, engine: Engine, tokens: Sequence[int], lengths: Sequence[int], *, decode: int, teacher_forced: bool
    ) -> None:
        self._tokens, self._lengths, self._decode, self._forced = tokens, lengths, decode, teacher_forced
        self._engine = engine
        self._session, self._stops = engine.session(), np.array(sorted(engine.tokenizer.stops), np.int32)
        start = time.perf_counter()
        logits = self._session._compile(np.diff([0, *lengths]).tolist(), decode=decode > 0)
        _best_token(logits, self._stops).block_until_ready()
        self.compile_seconds = time.perf_counter() - start

    def __iter__(self) -> Iterator[Measurement]:
        session = self._session
        for length in self._lengths:
            before = self._engine.traffic
            added, start = self._tokens[session.position : length], time.perf_counter()
            logits = session.prefill(added).block_until_ready()
            prefill_seconds, frontier = time.perf_counter() - start, np.asarray(logits)
            between = self._engine.traffic
            goes_back = self._decode and length != self._lengths[-1]
            snapshot = jax.block_until_ready(session._snapshot()) if goes_back else None

            decoded, ends, start = [], [], time.perf_counter()
            for position in range(length, length + self._decode):
                token = (
                    np.array([[self._tokens[position]]], np.int32) if self._forced else _best_token(logits, self._stops)
                )
                logits, previous = session._decode(token), logits
                # As in `generate`, a step is queued while the one before it runs. The first is timed alone.
                alone = position in (length, length + self._decode - 1)
                (logits if alone else previous).block_until_ready()
                decoded.append(np.asarray(token).item())
                ends.append(time.perf_counter())
            steps, decode_seconds = np.diff([start, *ends]).tolist(), time.perf_counter() - start

            if not (np.isfinite(frontier).all() and np.isfinite(np.asarray(logits)).all()):
                raise Ds4jaxError(f"the logits at a context of {length:,} are not finite")
            if snapshot:
                session._restore(snapshot)
            saved = snapshot.size_bytes if snapshot else 0
            after = self._engine.traffic
            traffic = (between - before, after - between) if before and between and after else None
            yield Measurement(
                length, len(added), prefill_seconds, frontier, decoded, steps, decode_seconds, saved, traffic
            )
