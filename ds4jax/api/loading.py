"""From a model's name to an engine."""

import atexit
import dataclasses
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

from converters.arguments import callback, known_options
from ds4jax.api.engine import Engine
from ds4jax.collector import collecting_seldom
from ds4jax.console import Wait
from ds4jax.memory.machine import taking_share
from ds4jax.options import DEFAULT_MODEL, LoadOptions
from ds4jax.runtime.loading import LoadedModel, load_model
from ds4jax.runtime.opening import planned
from ds4jax.text import Tokenizer


def _keep_profile(alive: weakref.ref[LoadedModel]) -> None:
    if loaded := alive():
        loaded.keep_profile()


@known_options
def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, progress: Callable[[int, int], None] | None = None, **options: Any
) -> Engine:
    """Loads a checkpoint folder, a GGUF file (any shard), a safetensors folder, a hub id or a short name.

    Args:
        progress: Called with the bytes loaded, and their total.
    """
    callback("progress", progress)
    wait = Wait("loading", of_bytes=True, late=bool(progress))  # a caller who follows it has no need of ours
    with planned(model, chosen := LoadOptions(**options)) as opened, wait, collecting_seldom():
        with taking_share(opened.device):
            tokenizer = Tokenizer(opened.files.vocabulary, opened.files.architecture)
        engine = Engine(load_model(opened, chosen, progress or wait), tokenizer)
    atexit.register(_keep_profile, weakref.ref(engine.loaded))
    return engine


_own = list(inspect.signature(load).parameters.values())[:2]
load.__signature__ = inspect.Signature([*_own, *inspect.signature(LoadOptions).parameters.values()])  # type: ignore[attr-defined]
load.__doc__ = "".join(
    [inspect.getdoc(load) or "", *(f"\n    {f.name}: {f.metadata['text']}" for f in dataclasses.fields(LoadOptions))]
)
