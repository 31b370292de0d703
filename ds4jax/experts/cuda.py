"""The CUDA driver, for what JAX does not offer: pinning memory, and copying into an array in place."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from converters import Ds4jaxError

_INTEGRATED = 18  # among a device's attributes


@functools.cache
def _driver() -> ctypes.CDLL:
    """Changing the context takes less time than getting the interpreter's lock back, so those calls keep it."""
    driver, locked = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")
    for name in "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2":
        setattr(driver, name, locked[name])
    return driver


def call(name: str, *args: Any) -> None:
    """Integers are passed as 64 bits."""
    if status := getattr(_driver(), name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in args)):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(text))
        raise Ds4jaxError(f"the CUDA driver refused {name}: {(text.value or b'unknown error').decode()}")


def ask(name: str, *args: Any) -> int:
    """For a function that answers through its first argument."""
    answer = ctypes.c_uint64()
    call(name, ctypes.byref(answer), *args)
    return answer.value


@contextlib.contextmanager
def on_card(ordinal: int) -> Iterator[None]:
    """Gives this thread the card's primary context, which is also XLA's."""
    call("cuInit", 0)
    card = ask("cuDeviceGet", ordinal)
    call("cuCtxPushCurrent_v2", ask("cuDevicePrimaryCtxRetain", card))
    try:
        yield
    finally:
        ask("cuCtxPopCurrent_v2")
        call("cuDevicePrimaryCtxRelease_v2", card)


def card_count() -> int:
    call("cuInit", 0)
    return ask("cuDeviceGetCount")


def is_integrated(ordinal: int) -> bool:
    """Whether its memory is the host's RAM."""
    return bool(ask("cuDeviceGetAttribute", _INTEGRATED, ask("cuDeviceGet", ordinal)))


def memory_bytes(ordinal: int) -> tuple[int, int]:
    """What is free once this process has its context, and the total."""
    total = ctypes.c_uint64()
    with on_card(ordinal):
        return ask("cuMemGetInfo_v2", ctypes.byref(total)), total.value
