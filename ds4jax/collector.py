"""Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

THRESHOLD = 100_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Imports, tracing and tokenizers make millions of objects that last, which it would pass over many times."""
    if (usual := gc.get_threshold()[0]) and usual < THRESHOLD:
        gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        if usual < THRESHOLD:
            gc.set_threshold(usual)
