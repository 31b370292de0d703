"""Quantised weight layouts, and the operations on them: each has a `jax.numpy` reference and a Mosaic GPU kernel."""

from typing import Literal

Backend = Literal["reference", "gpu"]

WIDTH_MULTIPLE = 128  # the kernels take widths that are multiples of this
MIN_COMPUTE_CAPABILITY = 8.0  # Ampere
