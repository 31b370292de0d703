"""The processes that build kernels. Lowering is Python's work, so threads would not do."""

import collections
import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec

from pallas_kernels import host, kept
from pallas_kernels.binaries import encoding
from pallas_kernels.binaries.tasks import Binary, Task

FORMAT = "kernels-v2"
BUILDER = (sys.executable, "-P", "-m", "pallas_kernels.binaries")
MAX_BUILDERS, BUILDER_BYTES, IDLE_SECONDS = 16, 700 << 20, 5

_builds: dict[str, Future[list[Binary]]] = {}
_waiting = collections.deque[tuple[Task, Path | None, Future[list[Binary]]]]()
_changed = threading.Condition()
_running = _idle = _allowed = 0


def _take() -> tuple[Task, Path | None, Future[list[Binary]]] | None:
    """Or gives up this thread's place, if nothing comes."""
    global _running, _idle
    with _changed:
        _idle += 1
        _changed.wait_for(lambda: _waiting, IDLE_SECONDS)
        _idle, _running = _idle - 1, _running - (not _waiting)
        return _waiting.popleft() if _waiting else None


def _start() -> subprocess.Popen[bytes]:
    """It is out of the reach of a terminal's Ctrl-C, and ends with its input."""
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen(BUILDER, stdin=pipe, stdout=pipe, stderr=nowhere, env=os.environ | paths, process_group=0)


def _ask(builder: subprocess.Popen[bytes], task: Task) -> list[Binary]:
    assert builder.stdin and builder.stdout
    try:
        builder.stdin.write(encoding.encode((task, task.key)))
        builder.stdin.flush()
        answer: list[Binary] | str = msgspec.json.decode(builder.stdout.readline(), type=list[Binary] | str)
    except (OSError, msgspec.DecodeError):
        builder.kill()
        raise RuntimeError(f"the process that builds {task.name} ended with status {builder.wait()}") from None
    if isinstance(answer, str):
        raise RuntimeError(f"{task.name}: {answer}")
    return answer


def _serve() -> None:
    with contextlib.ExitStack() as stack:
        builder = None
        while taken := _take():
            task, path, build = taken
            try:
                builder = builder if builder and builder.poll() is None else stack.enter_context(_start())
                binaries = _ask(builder, task)
            except Exception as error:
                build.set_exception(error)
                continue
            kept.write(path, msgspec.msgpack.encode(binaries))
            build.set_result(binaries)


def build(task: Task) -> Future[list[Binary]]:
    """Returns at once. There are as many builders as the cores and the free RAM allow, for as long as there is work."""
    global _running, _allowed
    key = task.key
    with _changed:
        if key in _builds:
            return _builds[key]
        own = _builds[key] = Future()
        if contents := kept.read(path := kept.path_of(FORMAT, f"{task.name}-{key}")):
            own.set_result(msgspec.msgpack.decode(contents, type=list[Binary]))
            return own
        _waiting.append((task, path, own))
        _changed.notify()
        if not _running:
            _allowed = max(1, min(MAX_BUILDERS, host.threads(), host.free_host_bytes() // BUILDER_BYTES))
        if _idle < len(_waiting) and _running < _allowed:
            _running += 1
            threading.Thread(target=_serve, name="ds4jax-build", daemon=True).start()
    return own
