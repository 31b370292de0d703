"""Timing prefill and decode at a series of context lengths, by ds4-bench's method."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from converters import Ds4jaxError
from ds4jax.api.decoding import Decoding
from ds4jax.api.engine import Engine
from ds4jax.experts.traffic import Traffic
from ds4jax.runtime.sampler import NOT_FINITE, ONE_TOKEN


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


class Scripted(NamedTuple):
    """A `Chooser` that takes the script's tokens, and where it has −1, the best one that is not banned."""

    script: Int32[Array, " tokens"]
    banned: Int32[Array, " stops"]
    place: Int32[Array, ""]

    @classmethod
    def of(cls, engine: Engine, tokens: Sequence[int], steps: int) -> "Scripted":
        script = np.full(1024 * (steps // 1024 + 1), -1, np.int32)  # few sizes, so few programs
        script[: len(tokens)] = tokens
        arrays = script, np.array(sorted(engine.tokenizer.stops), np.int32), np.int32(0)
        return cls(*jax.device_put(arrays, engine._device))

    @property
    def lengths(self) -> Int32[np.ndarray, "1"]:
        return ONE_TOKEN

    def choose(self, logits: Float32[Array, "*one vocab"]) -> tuple[Int32[Array, "1 1"], Int32[Array, ""], "Scripted"]:
        given, logits = self.script[self.place], logits.ravel()
        token = jnp.where(given < 0, logits.at[self.banned].set(-jnp.inf).argmax(), given)
        verdict = jnp.where(jnp.isfinite(logits).all(), token, NOT_FINITE)
        return token.reshape(1, 1), verdict, self._replace(place=self.place + 1)


class Sweep:
    """Compiles when it is made, and measures as it is iterated."""

    def __init__(
        self, engine: Engine, tokens: Sequence[int], lengths: Sequence[int], *, decode: int, teacher_forced: bool
    ) -> None:
        self._tokens, self._lengths, self._decode, self._forced = tokens, lengths, decode, teacher_forced
        self._engine, self._session, start = engine, engine.session(), time.perf_counter()
        self._decoding(0).compile(np.diff([0, *lengths]).tolist(), decode=decode > 0)
        self.compile_seconds = time.perf_counter() - start

    def _decoding(self, length: int) -> Decoding:
        script = self._tokens[length : length + self._decode * self._forced]
        return Decoding(self._session, Scripted.of(self._engine, script, self._decode))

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

            decoding = self._decoding(length)
            chosen: list[int] = []
            steps: list[float] = []
            start = last = time.perf_counter()
            for verdicts in decoding.verdicts(logits, self._decode):
                if chosen:  # the steps of a burst share its time
                    steps += [(time.perf_counter() - last) / len(verdicts)] * len(verdicts)
                chosen, last = chosen + verdicts, time.perf_counter()

            if NOT_FINITE in chosen:
                raise Ds4jaxError(f"the logits at a context of {length:,} are not finite")
            if snapshot:
                session._restore(snapshot, decoding.state)
            saved = snapshot.size_bytes if snapshot else 0
            after = self._engine.traffic
            traffic = (between - before, after - between) if before and between and after else None
            yield Measurement(
                length, len(added), prefill_seconds, frontier, chosen[:-1], steps, last - start, saved, traffic
            )
