"""The host callback that brings a layer's missing experts into a pool, in place."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Int32

from ds4jax.experts.host import HostCache
from ds4jax.experts.link import Link
from ds4jax.experts.slots import Key, Slots
from ds4jax.experts.traffic import Traffic


class Contents(NamedTuple):
    words: Int32[Array, "slots record"]
    version: Int32[Array, ""]  # changes with every request, so that a pager can tell an outdated copy

    @classmethod
    def blank(cls, shape: tuple[int, ...], device: jax.Device) -> "Contents":
        return cls(jnp.zeros(shape, jnp.int32, device=device), jax.device_put(np.int32(-1), device))


class Pager:
    """An exception in a callback would cost the step its donated buffers. So it is kept for `take_error`, and until
    then every request is answered with no slots.
    """

    def __init__(self, slots: Slots, host: HostCache, link: Link, traffic: Traffic) -> None:
        self.slots, self._host, self._link, self._traffic = slots, host, link, traffic
        self._version = 0
        self._error: BaseException | None = None

    def page_in(
        self, contents: Contents, layer: Int32[Array, ""], wanted: Bool[Array, " experts"]
    ) -> tuple[Contents, Int32[Array, " experts"]]:
        """Also returns the slots of as many wanted experts as the pool can hold; −1 for the others."""
        shape = jax.ShapeDtypeStruct((1, wanted.size + 1), jnp.int32)
        call = buffer_callback(self._serve, (contents.words, shape), input_output_aliases={0: 0})
        words, (reply,) = call(contents.words, jnp.hstack([wanted.astype(jnp.int32), layer, contents.version]))
        return Contents(words, reply[-1]), reply[:-1]

    def take_error(self) -> BaseException | None:
        """What went wrong in the steps that have finished."""
        error, self._error = self._error, None
        return error

    def _serve(self, context: Any, outputs: tuple[Any, Any], _: Any, request: Any) -> None:
        pool, reply = outputs
        with self._link.attached(context):
            wanted, tail = np.split(self._link.download(request), [-2])
            layer, version = tail.tolist()
            if version != self._version:
                self.slots.clear()
            table = np.full(wanted.size + 1, -1, np.int32)
            table[-1] = self._version = (self._version + 1) % 2**31
            try:
                keys = [] if self._error else [(layer, expert) for expert in np.flatnonzero(wanted).tolist()]
                for (_, expert), slot in self._bring(keys, pool).items():
                    table[expert] = slot
            except BaseException as error:
                self._error = error
            self._link.upload(reply, 0, table)

    def _bring(self, keys: list[Key], pool: Any) -> dict[Key, int]:
        placed = self.slots.find(keys)
        missing = [key for key in keys if key not in placed][: self.slots.count - len(placed)]
        self._traffic.from_pool += len(placed)
        if not missing:
            return placed
        claimed, start = {key: self.slots.claim() for key in missing}, time.perf_counter()

        def upload(key: Key, record: np.ndarray, from_disk: bool) -> None:
            self._link.upload(pool, claimed[key], record)
            placed[key] = claimed.pop(key)
            self.slots.commit(key, placed[key])
            self._traffic.from_disk += from_disk
            self._traffic.from_ram += not from_disk
            self._traffic.moved_bytes += record.nbytes

        try:
            self._host.fetch(missing, upload)
            self._link.wait()
        finally:
            self._traffic.stalled_seconds += time.perf_counter() - start
            for slot in claimed.values():
                self.slots.release(slot)
        return placed
