"""Kernels as machine code: built in other processes, kept on disk, and launched without Mosaic.

A program holds only a number for each kernel. So tracing and compiling it never wait for a kernel, and its first run
does. The launch is ours because Mosaic's is a graph of its own, which costs twice as much and overlaps with nothing.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pallas_kernels.binaries import builders, launching
from pallas_kernels.binaries.tasks import Task, traced


def call(function: Callable[..., Any], args: Any, named: dict[str, Any], options: dict[str, Any]) -> Any:
    """Traces an operation, and starts to build its kernels. Without a GPU or the C library, Pallas lowers them."""
    if not launching.works():
        return function(*args, **named, **options)
    task = Task.of(function, args, named, options)
    result, calls = traced(task, functools.partial(function, *args, **named, **options))
    if calls:
        launching.builds.update(dict.fromkeys(calls, builders.build(task)))
    return result


def pending() -> set[Future[Any]]:
    """The builds that have not ended."""
    return {build for build in list(launching.builds.values()) if not build.done()}
