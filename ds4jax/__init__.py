"""Run mixture-of-experts language models far larger than the GPU."""

from converters import Ds4jaxError, convert
from ds4jax.engine.engine import Engine
from ds4jax.engine.generation import Generation
from ds4jax.engine.loading import load
from ds4jax.engine.session import Session
from ds4jax.engine.steps import step

__all__ = ["Ds4jaxError", "Engine", "Generation", "Session", "convert", "load", "step"]
