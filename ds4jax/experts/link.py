"""Copies between the host and the buffers that a callback is handed, on a CPU or through the CUDA driver."""

import contextlib
import ctypes
import functools
import mmap
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters import Ds4jaxError


class Link:
    """On a CPU the device's memory is the host's."""

    @contextlib.contextmanager
    def attached(self, context: Any) -> Iterator[None]:
        """Every other method is called inside this, with the callback's execution context."""
        yield

    def allocate(self, rows: int, words: int) -> np.ndarray:
        """Page-aligned host memory that is quick to upload from."""
        return np.frombuffer(mmap.mmap(-1, 4 * rows * words), np.int32).reshape(rows, words)

    def download(self, buffer: Any) -> np.ndarray:
        return np.asarray(buffer).copy()

    def upload(self, buffer: Any, row: int, values: np.ndarray) -> None:
        """Starts `buffer[row] = values`. Memory from `allocate` must stay as it is until `wait` or `download`."""
        np.asarray(buffer)[row] = values

    def wait(self) -> None:
        pass


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    """Integers are passed as 64 bits."""
    if status := getattr(_driver(), name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in args)):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(text))
        raise Ds4jaxError(f"the CUDA driver refused {name}: {(text.value or b'unknown error').decode()}")


def _address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


@contextlib.contextmanager
def _current(cuda_context: ctypes.c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", cuda_context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _unpin(cuda_context: ctypes.c_void_p, address: int, memory: object) -> None:
    with contextlib.suppress(Ds4jaxError), _current(cuda_context):
        _call("cuMemHostUnregister", address)


class CudaLink(Link):
    """Copies run on XLA's own stream, so the kernels that follow see them."""

    def __init__(self) -> None:
        self._stream, self._context, self._pinning = 0, ctypes.c_void_p(), True

    @contextlib.contextmanager
    def attached(self, context: Any) -> Iterator[None]:
        self._stream = context.stream
        _call("cuStreamGetCtx", self._stream, ctypes.byref(self._context))
        with _current(self._context):
            yield

    def allocate(self, rows: int, words: int) -> np.ndarray:
        memory = super().allocate(rows, words)
        if self._pinning:
            try:
                _call("cuMemHostRegister_v2", memory.ctypes.data, memory.nbytes, 0)
                weakref.finalize(self, _unpin, self._context, memory.ctypes.data, memory).atexit = False
            except Ds4jaxError as error:
                self._pinning = False
                warnings.warn(f"RAM cannot be pinned, so experts will move more slowly ({error})", stacklevel=1)
        return memory

    def download(self, buffer: Any) -> np.ndarray:
        values = np.empty(buffer.shape, buffer.dtype)
        _call("cuMemcpyDtoHAsync_v2", values.ctypes.data, _address(buffer), values.nbytes, self._stream)
        self.wait()
        return values

    def upload(self, buffer: Any, row: int, values: np.ndarray) -> None:
        target = _address(buffer) + row * values.nbytes
        _call("cuMemcpyHtoDAsync_v2", target, values.ctypes.data, values.nbytes, self._stream)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._stream)
