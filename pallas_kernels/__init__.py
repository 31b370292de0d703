"""Quantised weight layouts, and the operations on them: each has a `jax.numpy` reference and a Mosaic GPU kernel."""

from typing import Literal

Backend = Literal["reference", "gpu"]
