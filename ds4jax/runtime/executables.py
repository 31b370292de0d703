"""Keeping a compiled program under a digest of its trace. JAX finds one only by its lowered form, and lowering takes
four times as long as tracing. Qwen has 48 programs for each size of chunk.
"""

import contextlib
import hashlib
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.extend import core

from ds4jax.runtime import programs
from pallas_kernels import kept

FORMAT = "executables-v1"
# These primitives also hold Python functions, which lowering does not use.
_TRACED_PART = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call"}
_ADDRESS = re.compile(r" at 0x|\.\.\.")  # in a `repr` that does not say all
_digests = weakref.WeakKeyDictionary[Any, str]()


class _Opaque(Exception):
    """A trace holds something, such as a callback, that cannot be told from another of its kind."""


def _text(value: Any) -> str:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _digest(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return f"{value.dtype}{value.shape}{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()}"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join(map(_text, value))})"
    if (callable(value) and not isinstance(value, jax.sharding.Mesh)) or _ADDRESS.search(text := repr(value)):
        raise _Opaque
    return text


def _digest(jaxpr: Any) -> str:
    """Layers share most of their inner traces, so those are remembered."""
    if known := _digests.get(jaxpr):
        return known
    numbers = dict[Any, int]()

    def named(atoms: Any) -> list[Any]:
        return [(x.aval, _text(x.val) if hasattr(x, "val") else numbers.setdefault(x, len(numbers))) for x in atoms]

    lines: list[Any] = [_text(list(jaxpr.consts)), named(jaxpr.constvars), named(jaxpr.invars)]
    for step in jaxpr.eqns:
        part = _TRACED_PART.get(step.primitive.name)
        own = {part: step.params[part]} if part else step.params | {"computation": None}  # `reduce` has its trace too
        context = step.ctx.compute_type, step.ctx.threefry_partitionable, step.ctx.xla_metadata
        lines += step.primitive.name, _text(sorted(own.items())), context, named(step.invars), named(step.outvars)
    _digests[jaxpr] = digest = hashlib.sha256(repr((lines, named(jaxpr.outvars))).encode()).hexdigest()
    return digest


def compiler_of(traced: jax.stages.Traced, device: jax.Device) -> Callable[[], jax.stages.Compiled]:
    """For a program with `programs.OPTIONS`, all on one device. The result can be called on any thread."""
    path, donated = None, [leaf.donated for leaf in jax.tree.leaves(traced.args_info)]
    with contextlib.suppress(_Opaque):
        machine = device.id, device.device_kind, device.client.platform_version, os.environ.get("XLA_FLAGS")
        settings = jax.__version__, jaxlib.__version__, programs.OPTIONS, jax.config.values
        key = hashlib.sha256(repr((_digest(traced.jaxpr), donated, machine, settings)).encode())
        path = kept.path_of(FORMAT, key.hexdigest())
    contents = kept.read(path)
    lowered = None if contents else traced.lower()  # on this thread, since Python runs only one at a time

    def compile() -> jax.stages.Compiled:
        if contents:
            trees = jax.tree.structure(traced.args_info), jax.tree.structure(traced.out_info)
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # as after a change of the CUDA plugin
                return serialize_executable.deserialize_and_load(contents, *trees, device.client, [device])
        compiled = (lowered or traced.lower()).compile()
        if path:
            with contextlib.suppress(NotImplementedError, ValueError):  # it has large constants
                kept.write(path, serialize_executable.serialize(compiled)[0])
        return compiled

    return compile
