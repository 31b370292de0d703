"""Giving `cpu/launch.c` a kernel, the first time that a program launches it on a card."""

import ctypes
import functools
import textwrap
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from pallas_kernels import cpu
from pallas_kernels.binaries import overlap
from pallas_kernels.binaries.tasks import TARGET, Binary

_MAX_SHARED_BYTES = 8  # among a kernel's attributes

builds: dict[int, Future[list[Binary]]] = {}  # by the number of each kernel that has been traced


class _Loaded(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("number", "device")),
        *((name, ctypes.c_char_p) for name in ("error", "name", "cubin")),
        *((name, ctypes.c_int64) for name in ("cubin_bytes", "blocks", "shared_bytes", "overlaps", "parameters")),
        ("buffers", ctypes.POINTER(ctypes.c_int32)),
        ("function", ctypes.c_void_p),
        ("hands_over", ctypes.c_int64),
    )


_given: list[_Loaded] = []  # C keeps their addresses
_hands_over: dict[int, bool] = {}
_lock = threading.Lock()


def allow_overlap(hlo: str) -> None:
    """Before a program's first run, given its compiled text. Programs may share a kernel, so all have a veto."""
    for number, allowed in overlap.survey(hlo, TARGET).items():
        _hands_over[number] = allowed and _hands_over.get(number, True)
    for loaded in list(_given):
        loaded.hands_over = _hands_over.get(loaded.number, 0)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        driver().cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"the CUDA driver refused it: {(text.value or b'unknown error').decode()}")


def _load(number: int, ordinal: int) -> _Loaded:
    found = [binary for binary in builds[number].result() if binary.number == number] if number in builds else []
    if not found:
        raise RuntimeError("it was not traced from this process's source; if ds4jax has been upgraded, start it again")
    binary, library, function, card = found[0], ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    _check(driver().cuDeviceGet(ctypes.byref(card), ordinal))
    _check(driver().cuLibraryLoadData(ctypes.byref(library), binary.cubin, None, None, 0, None, None, 0))
    _check(driver().cuLibraryGetKernel(ctypes.byref(function), library, name := binary.name.encode()))
    _check(driver().cuKernelSetAttribute(_MAX_SHARED_BYTES, binary.shared_bytes, function, card))
    sizes = len(binary.cubin), binary.blocks, binary.shared_bytes, binary.overlaps, len(binary.buffers)
    buffers = (ctypes.c_int32 * len(binary.buffers))(*binary.buffers)
    return _Loaded(
        None, number, ordinal, None, name, binary.cubin, *sizes, buffers, function, _hands_over.get(number, 0)
    )


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
def _loader(number: int, ordinal: int) -> int:
    """On XLA's thread, which has only C to raise anything to."""
    try:
        loaded = _load(number, ordinal)
    except BaseException as error:
        loaded = _Loaded(error=f"a kernel cannot be loaded: {error}".encode(errors="replace"))
    _given.append(loaded)
    return ctypes.addressof(loaded)


def _register() -> None:
    """On a thread of its own, where nothing is being traced."""
    (library := cpu.library()).use_driver(_loader, driver().cuLaunchKernelEx, driver().cuGetErrorName)
    jax.ffi.register_ffi_target("ds4jax_register", jax.ffi.pycapsule(library.xla_register), platform="CUDA")
    call = jax.ffi.ffi_call("ds4jax_register", jax.ShapeDtypeStruct((), np.int32))
    jax.jit(lambda: call(target=TARGET))().block_until_ready()


@functools.cache
def _registered() -> bool:
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        return False
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_register).result()
    except (OSError, jax.errors.JaxRuntimeError) as error:
        warnings.warn(
            f"Mosaic will launch the kernels, which is slower: {textwrap.shorten(str(error), 400)}", stacklevel=1
        )
        return False
    return True


def works() -> bool:
    with _lock:
        return _registered()
