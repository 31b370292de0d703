"""What owns a state on the device, and so can be neither copied nor used twice at once."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NoReturn, SupportsIndex

from converters import Ds4jaxError


class Uncopyable:
    _instead: str  # what to do

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        """`copy`, `deepcopy` and `pickle` all ask for this."""
        raise Ds4jaxError(f"this {type(self).__name__} cannot be copied or pickled: {self._instead}")


class Exclusive:
    """A second caller is refused. To wait could be to wait for an iterator that its own thread holds."""

    def __init__(self, refusal: str) -> None:
        self._lock, self._refusal = threading.Lock(), refusal

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Ds4jaxError(self._refusal)
        try:
            yield
        finally:
            self._lock.release()
