"""The cores and the RAM that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# A container's limit, its use and its statistics, and how the names of its file cache's begin: cgroup v2, then v1.
_CGROUPS = [
    ("memory.max", "memory.current", "memory.stat", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
]


def _cgroup_folders(root: Path, membership: Path) -> Iterator[Path]:
    """A limit may be set on this process's own group, as systemd and batch schedulers do, or on any above it."""
    yield root
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (root / folder for folder in (own, *own.parents[:-1]))


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders(cgroup, membership):
        for limit, used, statistics, prefix in _CGROUPS:
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
                counts = dict(line.split() for line in (folder / statistics).read_text().splitlines())
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                free = min(free, room + sum(int(counts[prefix + key]) for key in ("active_file", "inactive_file")))
    return free


def threads(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """How many can run at once."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(cgroup, membership):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            count = min(count, math.ceil(quota / period))
    return count


def cores() -> int:
    """`threads`, without a core's second: the two share its vector units."""
    return min(allowed := threads(), psutil.cpu_count(logical=False) or allowed)
