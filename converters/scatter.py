"""Thousands of small reads in one system call, through Linux's `io_submit`, which Python does not wrap.

Indexing a mapped file would be as quick, but a failing disk would then kill the process.
"""

import contextlib
import ctypes
import errno
import os
import platform
import queue
import sys
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int64, UInt8

AT_ONCE = 512  # a queue of twice this counts against the system's limit, which is 65,536 by default
_SETUP, _SUBMIT, _GET_EVENTS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(platform.machine(), (None,) * 3)
_NO_WAIT = 8  # RWF_NOWAIT
_REQUEST = np.dtype([  # struct iocb; opcode 0 is a read
    ("number", "u8"), ("key", "u4"), ("read_flags", "u4"), ("opcode", "u2"), ("priority", "i2"), ("file", "u4"),
    ("address", "u8"), ("size_bytes", "u8"), ("offset_bytes", "i8"), ("unused", "u8", 2),
])  # fmt: skip
_EVENT = np.dtype([("number", "u8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])

_syscall = ctypes.CDLL(None, use_errno=True).syscall if sys.platform == "linux" and _SETUP is not None else None
_idle: queue.SimpleQueue[int] = queue.SimpleQueue()  # contexts are kept, since closing one takes milliseconds


def _call(*words: int | None) -> int:
    return _syscall(*(ctypes.c_long(word or 0) for word in words)) if _syscall else -1


@contextlib.contextmanager
def _context() -> Iterator[int]:
    """Zero, which every call refuses, if the system gives none."""
    context = ctypes.c_ulong()
    try:
        context.value = _idle.get_nowait()
    except queue.Empty:
        _call(_SETUP, AT_ONCE, ctypes.addressof(context))
    yield context.value
    if context.value:  # not after an exception, which may have left events in it
        _idle.put(context.value)


def try_reads(
    descriptor: int,
    out: UInt8[np.ndarray, "rows bytes"],
    offsets_bytes: Int64[np.ndarray, " rows"],
    missing: Bool[np.ndarray, " rows"],
    *,
    wait: bool,
) -> None:
    """Reads the missing rows, and clears the mark of each that came whole. What fails is left to an ordinary read.

    Without `wait`, a row that is not in the file cache fails too, but the disk starts on it.
    """
    if not len(rows := np.flatnonzero(missing)):
        return
    requests, events, done = np.zeros(len(rows), _REQUEST), np.empty(len(rows), _EVENT), 0
    requests["number"], requests["file"], requests["read_flags"] = rows, descriptor, 0 if wait else _NO_WAIT
    requests["address"], requests["size_bytes"] = out.ctypes.data + rows * out.strides[0], out.shape[1]
    requests["offset_bytes"] = offsets_bytes[rows]
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(rows))
    with _context() as context:
        while (count := _call(_SUBMIT, context, min(AT_ONCE, len(rows) - done), pointers[done:].ctypes.data)) > 0:
            end = done + count
            while done < end:  # a signal can cut the wait short
                arrived = _call(_GET_EVENTS, context, end - done, end - done, events[done:].ctypes.data, None)
                if arrived < 0 and (code := ctypes.get_errno()) != errno.EINTR:
                    raise OSError(code, os.strerror(code))
                done += max(0, arrived)
    missing[events["number"][:done][events["result"][:done] == out.shape[1]]] = False
