"""The device to run on, and the memory that it and the host have free."""

import contextlib
import os
from pathlib import Path

import jax
import psutil

from converters import Ds4jaxError
from ds4jax.engine.checks import one_of

# A container's limit, its use, and the part of that which is file cache: cgroup v2, then v1.
_CGROUPS = [
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file"),
    ),
]


def find_device(kind: str) -> jax.Device:
    one_of("device", kind, ("auto", "cpu", "cuda"))
    try:
        device = jax.local_devices(backend=None if kind == "auto" else kind)[0]
    except RuntimeError:
        raise Ds4jaxError("JAX finds no NVIDIA GPU: check nvidia-smi, and install ds4jax's 'cuda' extra") from None
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device if is_cuda else jax.local_devices(backend="cpu")[0]


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    free = psutil.virtual_memory().available
    for limit, used, statistics, cache_keys in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            room = int((cgroup / limit).read_text()) - int((cgroup / used).read_text())
            free = min(free, room + sum(int(counts[key]) for key in cache_keys))
    return free


def free_device_bytes(device: jax.Device) -> int:
    """On a GPU, what is left of the share that XLA was given."""
    stats = device.memory_stats() if device.platform == "gpu" else None
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else free_host_bytes()


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set one up."""
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # a home that is absent or read-only
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds4jax" / "programs"
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
