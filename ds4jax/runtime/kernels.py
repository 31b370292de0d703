"""Which kernels run, and the memory that their references need."""

import functools
import math
import textwrap
import warnings

import jax

from converters import ModelFiles
from ds4jax.memory import machine
from ds4jax.models.base import Footprint
from pallas_kernels import (
    MIN_COMPUTE_CAPABILITY,
    PLATFORM_KERNELS,
    WIDTH_MULTIPLE,
    Backend,
    Kernels,
    cpu,
    fallback,
    platform_of,
    turned_off,
)
from pallas_kernels.contracts.errors import RUNS
from pallas_kernels.simt.launch import interpreting

ALL_KERNELS = Kernels()
LEAN_REFERENCES = {"caches", "paging", "router"}  # they need no more memory than their kernels


@functools.cache
def _builds_for_cpu() -> bool:
    try:
        machine.build_c_library()
        cpu.use_threads(machine.cores())
    except OSError as error:
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        warnings.warn(f"the CPU kernels cannot be built, so this will be slow: {cause}", stacklevel=6)
        return False
    return True


def choose_backend(device: jax.Device, dtype: str, kernel_widths: tuple[int, ...], off: frozenset[str]) -> Backend:
    """`dtype` is as the user gave it."""
    if device.platform == "cpu" and dtype == "auto":
        return Kernels(off, "cpu") if {*PLATFORM_KERNELS["cpu"]} - off and _builds_for_cpu() else "reference"
    if (device.platform != "gpu" and not interpreting.value) or dtype == "float32":
        return "reference"
    if device.platform == "gpu" and float(device.compute_capability) < MIN_COMPUTE_CAPABILITY:
        reason = f"the {device.device_kind} is older than Ampere"
    elif any(width % WIDTH_MULTIPLE for width in kernel_widths):
        reason = f"the model's widths {kernel_widths} are not all multiples of {WIDTH_MULTIPLE}"
    else:
        return Kernels(off)
    warnings.warn(f"the GPU kernels are off, so this will be slow: {reason}", stacklevel=5)
    return "reference"


def kernels_text(backend: Backend) -> str:
    own = PLATFORM_KERNELS.get(platform_of(backend), ())
    off = sorted((turned_off(backend) | fallback.failed.keys()) & {*own})
    if len(off) == len(own):
        return "reference operations"
    name = f"{cpu.best_instructions()} kernels" if platform_of(backend) == "cpu" else "Pallas kernels"
    return f"{name} (off: {', '.join(off)})" if off else name


def cpu_text() -> str:
    return f"{cpu.best_instructions()} instructions, {machine.cores()} of its cores"


def token_bytes(own: Footprint, on_references: Footprint, backend: Backend, *, check: bool) -> int:
    """The scratch for each token of a chunk."""
    if not isinstance(backend, Kernels):
        return own.scratch_bytes_per_token
    footprint = on_references if backend.off - LEAN_REFERENCES else own
    return footprint.scratch_bytes_per_token + check * on_references.scratch_bytes_per_token // RUNS


def decoded_bytes(files: ModelFiles, backend: Backend, *, check: bool) -> int:
    """A product's reference decodes its whole matrix."""
    if isinstance(backend, Kernels) and (check or "matmul" in backend.off):
        return 4 * max(math.prod(tensor.shape) for tensor in files.tensors.values())
    return 0
