"""Quantised weight layouts, and the operations on them: each has a `jax.numpy` reference and a Mosaic GPU kernel."""

import dataclasses
from typing import Literal

# The operations' folders.
KERNELS = (
    "attention", "caches", "delta", "hyper", "indexer", "mailbox", "matmul", "mixer", "moe", "paging", "router",
    "sparse",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels, but for those that are off and those that turn out not to work on this card."""

    off: frozenset[str] = frozenset()


Backend = Literal["reference", "gpu"] | Kernels  # with "gpu", a kernel that cannot be built is an error

WIDTH_MULTIPLE = 128  # the kernels take widths that are multiples of this
MIN_COMPUTE_CAPABILITY = 8.0  # Ampere


def require_widths(kernel: str, *widths: int) -> None:
    if any(width % WIDTH_MULTIPLE for width in widths):
        raise ValueError(f"{kernel}: each of the widths {widths} must be a multiple of {WIDTH_MULTIPLE}")


def turned_off(backend: Backend) -> frozenset[str]:
    return backend.off if isinstance(backend, Kernels) else frozenset(KERNELS if backend == "reference" else ())
