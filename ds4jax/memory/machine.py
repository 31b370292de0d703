"""The device to run on, and the memory that it and the host have free."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from converters import Ds4jaxError
from ds4jax.console import Wait
from ds4jax.experts import cuda
from ds4jax.folders import cache_folder, trim
from pallas_kernels import cpu
from pallas_kernels.host import cores as cores
from pallas_kernels.host import free_host_bytes as free_host_bytes

MIB = 2**20
PROGRAM_CACHE_BYTES = 4096 * MIB
# What a process takes of a card besides XLA's memory: its context, at once; then loaded programs and page tables.
CONTEXT_BYTES, LATER_BYTES = 544 * MIB, 416 * MIB
LEFT_TO_HOST_BYTES = 8192 * MIB  # where the two share their memory: for the process, its caches and the system
_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


class GpuLimits(NamedTuple):
    cap_bytes: int | None  # on all that the process takes
    reserve_bytes: int  # left free

    def room_bytes(self, free_bytes: int) -> int:
        """For XLA, on a card that has this much free besides."""
        room = free_bytes - self.reserve_bytes
        return (room if self.cap_bytes is None else min(room, self.cap_bytes - CONTEXT_BYTES)) - LATER_BYTES


def _card_bytes(ordinal: int) -> tuple[int, int]:
    """What is free, and the total. Where the GPU's memory is RAM, the driver counts the file cache as taken."""
    free, total = cuda.memory_bytes(ordinal)
    return max(0, free_host_bytes() - LEFT_TO_HOST_BYTES) if cuda.is_integrated(ordinal) else free, total


@contextlib.contextmanager
def _share_for_xla(limits: GpuLimits, cards: int | None) -> Iterator[None]:
    """XLA takes a share of the card, three quarters by default, that is fixed when JAX first looks for devices.

    It is the same for every card, so the fullest of the first `cards` sets it.
    """
    share = None
    if not os.environ.keys() & _SHARE_VARIABLES:
        with contextlib.suppress(OSError, Ds4jaxError):  # no driver, or no card
            memories = map(_card_bytes, range(1 if cards == 1 else cuda.card_count())[:cards])
            shares = [max(limits.room_bytes(free), 64 * MIB) / total for free, total in memories]
            share = os.environ[_SHARE_VARIABLES[0]] = str(min(shares))
    try:
        yield
    finally:
        if share:
            del os.environ[_SHARE_VARIABLES[0]]


def find_device(kind: str, limits: GpuLimits, cards: int | None = 1) -> jax.Device:
    """The first. `cards` is how many will be used, or None for all."""
    try:
        with Wait("starting the device"), _share_for_xla(limits, cards):
            device = jax.local_devices(backend=None if kind == "auto" else kind)[0]
    except RuntimeError:
        raise Ds4jaxError("JAX finds no NVIDIA GPU: check nvidia-smi, and install ds4jax's 'cuda' extra") from None
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device if is_cuda else jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def taking_share(device: jax.Device) -> Iterator[None]:
    """XLA takes its share of a card at the first allocation, which lasts seconds on a large one. This makes that
    meanwhile. If it fails, so will the next.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(jax.device_put, 0, device)
        yield


def is_local(device: jax.Device) -> bool:
    return device.process_index == device.client.process_index()


def free_device_bytes(device: jax.Device, limits: GpuLimits) -> int:
    """On a GPU, what is left of XLA's share and within the limits."""
    if device.platform != "gpu":
        return free_host_bytes()
    stats, (free, total) = device.memory_stats() or {}, _card_bytes(device.local_hardware_id)
    room = min(stats.get("bytes_limit", total), limits.room_bytes(free + stats.get("pool_bytes", 0)))
    return max(0, room - stats.get("bytes_in_use", 0))


def free_beside(device: jax.Device) -> int:
    """The RAM that is free once XLA has all of its share of this device."""
    shared = device.platform == "gpu" and cuda.is_integrated(device.local_hardware_id)
    stats = (shared and device.memory_stats()) or {}
    return max(0, free_host_bytes() - stats.get("bytes_limit", 0) + stats.get("pool_bytes", 0))


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up."""
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError):  # a home that is absent or read-only
            folder = cache_folder() / "programs"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                trim(folder, PROGRAM_CACHE_BYTES)  # JAX's own limit would lock the folder for every read
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # the many small ones add up


def build_c_library() -> None:
    """Ahead of its first use, which would stop for this. Raises `OSError` if it cannot be built."""
    keep_compiled_programs()
    with Wait("compiling the C library"):
        cpu.library()
