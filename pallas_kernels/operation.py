"""What every public operation is decorated with."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
from jax.extend.backend import get_default_device

from pallas_kernels import Kernels, binaries, fallback, turned_off
from pallas_kernels.simt.launch import interpreting

checking = jax.make_user_context(None)  # a `Checker`, which is given each operation that is traced meanwhile


def lowering_for(device: jax.Device) -> contextlib.AbstractContextManager[Any]:
    """Kernels are made for the default device. A card of another generation needs traces of its own, which a default
    device of its own gives it.
    """
    generations = {getattr(card, "compute_capability", None) for card in (device, get_default_device())}
    return jax.default_device(device) if len(generations) > 1 else contextlib.nullcontext()


def operation[Function: Callable[..., Any]](*static: str) -> Callable[[Function], Function]:
    """`jax.jit`, with these keyword arguments and `backend` static. For each shape, kernels are built only once.

    The function itself is only ever given the backend "gpu" or "reference"; or "cpu", if it has such a kernel.
    """
    static = (*static, "backend")

    def decorate(function: Function) -> Any:
        kernel, bind = function.__module__.rpartition(".")[2], inspect.signature(function).bind

        def run(args: Any, named: dict[str, Any], options: dict[str, Any]) -> Any:
            if options["backend"] != "gpu" or interpreting.value:
                return function(*args, **named, **options)
            return binaries.call(function, args, named, options)

        @wraps(function)
        def traced(*args: Any, **named: Any) -> Any:
            options = {name: named.pop(name) for name in static if name in named}
            operands, backend = bind(*args, **named, **options).arguments, options["backend"]
            if not isinstance(backend, Kernels) and backend not in ("reference", "gpu", "cpu"):
                choices = "'reference', 'gpu', 'cpu' or Kernels"
                raise ValueError(f"{function.__name__}: backend must be {choices}, not {backend!r}")
            operands = {name: value for name, value in operands.items() if name not in static}
            if checker := checking.value:
                with checking(None):
                    return checker(kernel, jitted, operands, options)
            if kernel in turned_off(backend):
                return run(args, named, options | {"backend": "reference"})
            if not isinstance(backend, Kernels):
                return run(args, named, options)
            if kernel not in fallback.failed:
                try:
                    result = run(args, named, options | {"backend": backend.platform})
                    fallback.note(kernel, partial(jitted, **options | {"backend": backend.platform}), operands)
                    return result
                except Exception as error:
                    fallback.give_up(kernel, error)
            return run(args, named, options | {"backend": "reference"})

        jitted = jax.jit(traced, static_argnames=static)
        return jitted

    return decorate
