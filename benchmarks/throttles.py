"""Making this machine behave like a lesser one, or one with more RAM."""

import collections
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from converters import Ds4jaxError
from ds4jax.checks import limit_bytes
from ds4jax.experts import loading, pool
from ds4jax.experts.host import Deliver, HostCache
from ds4jax.experts.link import CudaLink
from ds4jax.experts.slots import Key
from ds4jax.memory import machine
from ds4jax.memory.plan import SLOT_PADDING, whole_pools
from pallas_kernels import simt
from pallas_kernels.paging.directory import Landed
from pallas_kernels.simt import lowering
from pallas_kernels.simt.launch import primitive


def slow_disk(files: Any, bytes_per_second: float) -> None:
    """No read of an expert ends before a disk of this rate, serving them in turn, would have ended it."""
    read, lock, busy_until = files.read_expert, threading.Lock(), 0.0

    def slowly(layer: int, expert: int, out: np.ndarray, **options: Any) -> None:
        nonlocal busy_until
        with lock:
            end = busy_until = max(busy_until, time.perf_counter()) + out.nbytes / bytes_per_second
        read(layer, expert, out, **options)
        time.sleep(max(0, end - time.perf_counter()))

    files.read_expert = slowly


def delayed(words: Array, nanoseconds: Array, *after: Array) -> Array:
    """The same words, at most a few hundred, once a block of the GPU has waited for so long after those arrays."""
    text = "{.reg .b64 now, end; .reg .pred p; mov.u64 now, %globaltimer; cvt.u64.u32 end, $0; add.u64 end, end, now; "
    text += "again: mov.u64 now, %globaltimer; setp.lt.u64 p, now, end; @p bra again;}"

    @simt.kernel("delayed", blocks=1, out=jax.ShapeDtypeStruct((1, words.size), jnp.int32))
    def kernel(_: Array, words_gmem: jax.Ref, time_gmem: jax.Ref, *refs: jax.Ref) -> None:
        @pl.when(time_gmem[0] > 0)
        def wait() -> None:
            spans = [simt.full((), time_gmem[0]).value]
            primitive(lambda ns: time.sleep(ns[0, 0] / 1e9), lambda ns: lowering.ptx(text, ns), spans, 0, jnp.int32)

        index = simt.thread().id + np.arange(0, words.size, simt.THREADS)
        own = simt.load(words_gmem, 0, simt.minimum(index, words.size - 1))
        simt.store(refs[-1], 0, index, own, mask=index < words.size)

    return kernel(words.reshape(1, -1), nanoseconds.astype(jnp.int32).reshape(1), *after).reshape(words.shape)


def slow_link(bytes_per_second: float, real_bytes_per_second: float) -> None:
    """Before loading. The GPU waits before each fetch for the time that a link of this rate would add, and no upload
    ends before that link would have ended it.
    """
    added = 4e9 * max(0, 1 / bytes_per_second - 1 / real_bytes_per_second)  # nanoseconds, for a word
    fetch, fetch_ahead, upload, wait, busy_until = pool.fetch, pool.fetch_ahead, CudaLink.upload, CudaLink.wait, 0.0

    def fetch_slowly(
        words: Array, tally: Array, moves: Array, sources: Array, landed: Landed | None = None, **options: Any
    ) -> Any:
        crosses = (jnp.arange(1, len(moves)) <= moves[0, 0]) & sources[1:].any(1)
        crosses &= ~jnp.isin(moves[1:, 0], landed.keys if landed else -1)
        after = [landed.words] if landed else []  # a guess has the link until it has landed
        sources = delayed(sources, crosses.sum() * (added * words.shape[1]), *after)
        return fetch(words, tally, moves, sources, landed, **options)

    def fetch_ahead_slowly(keys: Array, sources: Array, after: Array, **options: Any) -> Landed:
        nanoseconds = (keys >= 0).sum() * (added * options["record_words"])
        return fetch_ahead(keys, delayed(sources, nanoseconds, after), after, **options)

    def upload_slowly(link: CudaLink, address: int, values: np.ndarray) -> None:
        nonlocal busy_until
        busy_until = max(busy_until, time.perf_counter()) + values.nbytes / bytes_per_second
        upload(link, address, values)

    def wait_longer(link: CudaLink) -> None:
        wait(link)
        time.sleep(max(0, busy_until - time.perf_counter()))

    vars(pool).update(fetch=fetch_slowly, fetch_ahead=fetch_ahead_slowly)
    CudaLink.upload, CudaLink.wait = upload_slowly, wait_longer  # type: ignore[method-assign, assignment]


def limit_pinning(size: str) -> None:
    register, lock, left_bytes = CudaLink.register, threading.Lock(), limit_bytes("--pinned", size) or 0

    def limited(link: CudaLink, memory: np.ndarray) -> None:
        nonlocal left_bytes
        with lock:
            if memory.nbytes > left_bytes:
                raise Ds4jaxError(f"the benchmark allows {size}")
            left_bytes -= memory.nbytes
        register(link, memory)

    CudaLink.register = limited  # type: ignore[method-assign, assignment]


def alias_ram(layers: int) -> None:
    """Before loading a model that was made with `--alias 1`. RAM seems to hold every expert, but each pool stores only
    so many layers of each layout, and the other layers have the same addresses.
    """

    class AliasedCache(HostCache):
        def __init__(self, files: Any, record_words: int, slots: int, *operands: Any, **options: Any) -> None:
            pools = *whole_pools(files, SLOT_PADDING), *whole_pools(files)  # a head's are resident
            own = next(pool for pool in pools if pool.slot_words == record_words)
            self._stored = dict[int, int]()  # for each layer, the one that stands for it
            for layout in set(own.layouts):
                alike = [layer for layer in own.layers if files.expert_layouts[layer] == layout]
                self._stored |= dict(zip(alike, itertools.cycle(alike[:layers])))
            stored = min(slots, len(set(self._stored.values())) * own.experts)
            super().__init__(files, record_words, stored, *operands, **options)
            self._aliases = slots - stored

        @property
        def pinned(self) -> int:
            return super().pinned + self._aliases

        def fetch(self, keys: Sequence[Key], deliver: Deliver, **manner: Any) -> None:
            aliases = collections.defaultdict[Key, list[Key]](list)
            for layer, expert in keys:
                aliases[self._stored[layer], expert].append((layer, expert))

            def deliver_all(stored: Key, record: np.ndarray, from_disk: bool) -> None:
                for key in aliases[stored]:
                    if from_disk:
                        self.publish(key, (record.ctypes.data - self.memory.ctypes.data) // self.memory.strides[0])
                    deliver(key, record, from_disk)

            super().fetch(list(aliases), deliver_all, **manner)

    vars(loading).update(HostCache=AliasedCache)
    vars(machine).update(free_host_bytes=lambda: 1 << 40)
