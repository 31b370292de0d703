"""Which kernels run, and the memory that their references need."""

import math
import warnings

import jax

from converters import ModelFiles
from ds4jax.models.base import Footprint
from pallas_kernels import KERNELS, MIN_COMPUTE_CAPABILITY, WIDTH_MULTIPLE, Backend, Kernels, fallback, turned_off
from pallas_kernels.contracts.errors import RUNS
from pallas_kernels.simt.launch import interpreting

ALL_KERNELS = Kernels()
LEAN_REFERENCES = {"caches", "paging", "router"}  # they need no more memory than their kernels


def choose_backend(device: jax.Device, dtype: str, kernel_widths: tuple[int, ...], off: frozenset[str]) -> Backend:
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
    off = sorted(turned_off(backend) | fallback.failed.keys())
    if len(off) == len(KERNELS):
        return "reference operations"
    return f"Pallas kernels (off: {', '.join(off)})" if off else "Pallas kernels"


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
