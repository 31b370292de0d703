"""Giving up a kernel that does not work on this card, for as long as the process lives.

An error from ptxas or the driver comes with a whole program, and names no operation. So calls are noted as they are
traced, and after such an error each is made alone, on blank operands.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

failed: dict[str, str] = {}  # each kernel's cause
_untried: list[tuple[str, Callable[..., Any], dict[str, Any]]] = []


def give_up(kernel: str, error: Exception) -> None:
    if kernel not in failed:
        text = " ".join(str(error).split())
        failed[kernel] = f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"
        warnings.warn(
            f"the {kernel} kernel does not work here, so its slower reference runs instead; "
            f"--kernels=-{kernel} plans memory for that ({failed[kernel]})",
            stacklevel=1,
        )


def note(kernel: str, run: Callable[..., Any], operands: dict[str, Any]) -> None:
    _untried.append((kernel, run, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)))


def _blanks(shapes: dict[str, Any]) -> dict[str, Any]:
    """There is no room for a second pool, and nothing at an address of zero."""
    if pool := shapes.get("pool"):
        shapes = shapes | {"pool": jax.ShapeDtypeStruct((1, pool.shape[1]), pool.dtype)}
    operands = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    return operands | {name: operands[name] - 1 for name in ("key", "step") if {name, "address"} <= shapes.keys()}


def _says_nothing_of_a_kernel(error: Exception) -> bool:
    try:  # after a fatal error, everything on the device fails
        jnp.negative(np.ones(1)).block_until_ready()
    except jax.errors.JaxRuntimeError:
        return True
    return "out of memory" in str(error).lower().replace("_", " ")


def blame(error: Exception) -> bool:
    """For a program that failed at its first run. If a kernel fails alone too, gives it up and forgets every trace."""
    if _says_nothing_of_a_kernel(error):
        return False
    while _untried:
        kernel, run, shapes = _untried.pop()
        try:
            if kernel not in failed:
                jax.block_until_ready(run(**_blanks(shapes)))
        except (jax.errors.JaxRuntimeError, ValueError) as own:
            if not _says_nothing_of_a_kernel(own):
                give_up(kernel, own)
                jax.clear_caches()
                return True
    return False
