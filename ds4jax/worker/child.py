"""A worker's process, as the front sees it: whether it is ready, has stalled, or has gone."""

import contextlib
import math
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ds4jax.worker.channel import Channel, Letter, Ready
from ds4jax.worker.parent_death import STACKS_SIGNAL

WORKER = (sys.executable, "-P", "-m", "ds4jax.worker")
STACKS_SECONDS = 0.3  # for a stalled worker to write them
EXIT_SECONDS = 120  # the system takes a while to release pinned memory
DYING_SECONDS = 30  # the longest from the kernel's kill to the end of the channel
MAX_STACKS_BYTES = 1 << 20
# A wait shows less than these in a window.
WINDOW_SECONDS, LEAST_CPU_SECONDS, LEAST_DISK_BYTES = 0.4, 0.025, 1 << 16

type Events = queue.SimpleQueue[tuple[Child | None, Letter | None]]  # from a worker, or from the front itself


def _memory_kills() -> int:
    """By the kernel, of any process."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


class Death(NamedTuple):
    cause: str
    status: int | None = None  # negative for a signal; None if the process has not gone
    stacks: str = ""
    from_outside: bool = False  # so that no request can have caused it


class Child:
    """The thread that makes it must outlast it: Linux kills the worker when that thread ends."""

    def __init__(self, events: Events) -> None:
        with contextlib.ExitStack() as on_failure:
            self._stacks = on_failure.enter_context(tempfile.TemporaryFile())
            ours, theirs = map(on_failure.enter_context, socket.socketpair())
            descriptors = theirs.fileno(), self._stacks.fileno()
            self._process = subprocess.Popen(
                [*WORKER, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # out of the reach of a terminal's Ctrl-C
            )
            on_failure.pop_all()
        theirs.close()
        self.channel = Channel(ours, lambda letter: events.put((self, letter)))
        self.ready_at, self.over, self.error = math.inf, False, ""
        self.early: Ready | None = None  # if it is given requests before it is ready
        self.worked = self.drew = False  # whether it has begun on any request, and got as far as a token
        self.computing, self.still_seconds = False, 0.0
        self._kills, self._killed_at = _memory_kills(), -math.inf
        self._sampled_at, self._cpu_seconds, self._disk_bytes = time.monotonic(), 0.0, 0

    @property
    def ready(self) -> bool:
        return self.ready_at < math.inf

    def _memory_ran_out(self) -> bool:
        """Lately, if this is called often."""
        if (kills := _memory_kills()) != self._kills:
            self._kills, self._killed_at = kills, time.monotonic()
        return time.monotonic() < self._killed_at + DYING_SECONDS

    def watch(self, *, has_work: bool) -> None:
        """Adds to `still_seconds` while it has work, and uses neither the disk nor, if `computing`, the CPU."""
        if (seconds := time.monotonic() - self._sampled_at) < WINDOW_SECONDS:
            return
        self._memory_ran_out()
        self._sampled_at, cpu_seconds, disk_bytes = time.monotonic(), self._cpu_seconds, self._disk_bytes
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):  # not every system counts these
            process = psutil.Process(self._process.pid)
            self._cpu_seconds = sum(sum(own.cpu_times()[:4]) for own in (process, *process.children()))
            counts = process.io_counters()
            self._disk_bytes = counts.read_bytes + counts.read_chars + counts.write_chars
        busy = self.computing and self._cpu_seconds - cpu_seconds >= LEAST_CPU_SECONDS
        if busy or self._disk_bytes - disk_bytes >= LEAST_DISK_BYTES or not has_work:
            self.still_seconds = 0.0
        else:  # time for which the front itself stood still, after Ctrl-Z say, does not count
            self.still_seconds += min(seconds, 2 * WINDOW_SECONDS)

    def ask_for_stacks(self) -> None:
        self._process.send_signal(STACKS_SIGNAL)
        self._process.send_signal(signal.SIGCONT)
        time.sleep(STACKS_SECONDS)

    def end(self) -> Death:
        """Kills what is left of it. With no `error` known, its exit status gives the cause."""
        self.over, out_of_memory = True, self._memory_ran_out()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self.channel.close()
        with self._stacks as file:
            stacks = os.pread(file.fileno(), MAX_STACKS_BYTES, 0).decode(errors="replace")
        status = self._process.returncode
        if self.error:
            return Death(self.error, status, stacks)
        if status == -signal.SIGKILL and out_of_memory:
            return Death("the system ran out of memory and killed it", status, stacks)
        if status is not None and status < 0:
            cause = f"it was ended by signal {-status} ({signal.strsignal(-status)})"
            return Death(cause, status, stacks, -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP))
        return Death(f"it exited with status {status}", status, stacks)
