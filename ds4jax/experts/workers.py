"""CPU threads that compute some of a layer's missed experts where they lie in RAM, while the link carries the rest."""

import ctypes
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from converters import Ds4jaxError
from ds4jax.experts.link import Link, allocate
from pallas_kernels import cpu
from pallas_kernels.moe.cpu import describe
from pallas_kernels.paging import jobs
from pallas_kernels.quant import ExpertLayout
from pallas_kernels.simt.remote import address_of

TIMED_JOBS, TIMED_EXPERTS = 16, 2  # a token misses about so many in a layer
# For an expert, at best, over the link's. A slower CPU saves less than its late answers cost.
MOST_CPU_TIME = 1.75


class Source(NamedTuple):
    """One pool's experts in RAM."""

    layouts: tuple[ExpertLayout, ...]  # of each layer
    records: Int32[np.ndarray, "slots stride"]
    cells: Int32[np.ndarray, "keys cell"]  # its board's, which name each key's slot


def start_threads(count: int) -> None:
    try:
        cpu.use_threads(count)
    except OSError as error:
        raise Ds4jaxError(f"pool_workers needs the CPU kernels, which cannot be built: {error}") from None


def link_share(link_seconds: float, cpu_seconds: float) -> float:
    """Of the misses, given the time that each takes for an expert."""
    return cpu_seconds / (link_seconds + cpu_seconds) if cpu_seconds < MOST_CPU_TIME * link_seconds else 1


def _scratch(pairs: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """For `run_experts`."""
    return np.zeros((pairs, cpu.whole_units(columns)), np.float32), np.zeros((2, pairs + 1), np.int64)


def expert_seconds(layout: ExpertLayout, records: Int32[np.ndarray, "slots stride"]) -> float:
    """What the threads take for one token and one expert. It goes through the records, so as to read them from RAM.

    It is the best time, since other programs may be busy for a while.
    """
    x = np.ones(cpu.whole_units(layout.gate.columns), np.float32)
    out, described = np.zeros((TIMED_EXPERTS, layout.down.rows), np.float32), describe(layout, records.shape[1])
    scratch, times = _scratch(TIMED_EXPERTS, layout.down.columns), []
    for slots in np.arange(TIMED_JOBS * TIMED_EXPERTS, dtype=np.int32).reshape(TIMED_JOBS, -1) % len(records):
        arrays = (array.ctypes for array in (described, records, slots, x, out))
        sizes, start = (ctypes.c_int64(1), ctypes.c_int64(TIMED_EXPERTS)), time.perf_counter()
        cpu.library().run_experts(*arrays, *sizes, ctypes.c_float(np.inf), *(array.ctypes for array in scratch))
        times.append(time.perf_counter() - start)
    return min(times) / TIMED_EXPERTS


class Workers:
    """A device's. One of the threads waits for its jobs, and no Python runs between a job and its answer."""

    def __init__(self, sources: Sequence[Source], active: int, link: Link) -> None:
        embed, self._sources = sources[0].layouts[0].down.rows, sources
        self._memory = allocate(1, jobs.offsets(active, embed).end)[0]
        link.register(self._memory)
        self.address = address_of(self._memory)
        job = self._job = jobs.Job.at(self.address, active, embed)
        pairs, columns = len(job.keys), max(own.down.columns for source in sources for own in source.layouts)
        self._scratch = np.zeros(pairs, np.int32), *_scratch(pairs, columns)
        self._uses = [np.zeros((len(source.cells), 2), np.int32) for source in sources]

        # As the structures of kernels.h.
        flags = job.flags[jobs.POSTED :], job.flags[jobs.HEADER :]
        self._jobs = np.array([0, active, pairs, *(x.ctypes.data for x in (*flags, *job[1:], *self._scratch))])
        self._layouts = [np.stack([describe(own, x.records.shape[1]) for own in x.layouts]) for x in sources]
        self._table = np.array([
            [len(cells), len(cells) // len(layouts), *(x.ctypes.data for x in (layouts, records, cells, uses))]
            for (_, records, cells), layouts, uses in zip(sources, self._layouts, self._uses, strict=True)
        ])  # fmt: skip
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._jobs[0] = 0
        self._thread = threading.Thread(target=self._serve, name="ds4jax-workers", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        cpu.library().serve_jobs(self._jobs.ctypes, self._table.ctypes)

    def stop(self) -> None:
        self._jobs[0] = 1
        if self._thread:
            self._thread.join()

    def counts(self, source: int) -> Int32[np.ndarray, " keys"]:
        """Of the jobs that have computed each expert. They wrap."""
        return self._uses[source][:, 0].copy()

    def reading(self, source: int) -> list[int]:
        """The keys that must stay in RAM, because a job is unfinished. Only for while the device waits for the host."""
        job = self._job
        pool, tokens = job.flags[jobs.HEADER :][:2]
        if pool != source or job.flags[jobs.POSTED] == job.answered[0, 0]:
            return []
        return [key for key in np.unique(job.keys[: tokens * self._jobs[1], 0]).tolist() if key >= 0]

    def take_error(self) -> Ds4jaxError | None:
        """Of the steps that have finished."""
        if not self._job.flags[jobs.LATE]:
            return None
        self._job.flags[jobs.LATE] = 0
        return Ds4jaxError(f"the pool's workers did not finish a layer's experts within {jobs.PATIENCE_SECONDS:g} s")
