"""Running a kernel's trace in NumPy, a block at a time, with a block's threads in step.

Pallas's own interpreter hands each kernel to XLA, which takes ten times as long to compile it as this takes to run it.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from pallas_kernels.simt.lowering import THREADS, restored, traced
from pallas_kernels.simt.races import Memory

_twin = core.Primitive("twin")
_twin.def_abstract_eval(lambda *_, fn, count, dtype: jax.core.ShapedArray((count, THREADS), dtype))
_running: ContextVar[tuple[int, list[Memory]]] = ContextVar("running")  # a block, and all that it can reach


def simulate(fn: Callable[..., Any], inputs: Sequence[Any], count: int = 0, dtype: DTypeLike = jnp.int32) -> Any:
    """The twin of `lowering.emit`: calls `fn` while running, with each array in NumPy and each ref as `Memory`."""

    def run(*given: Any) -> Any:
        return fn(*restored(inputs, given, lambda values: values[:, None].repeat(THREADS, 1)))

    return _twin.bind(*traced(inputs), fn=run, count=count, dtype=np.dtype(dtype))


def synchronise(*, copies_land: bool) -> None:
    """The twin of a barrier."""
    block, memories = _running.get()
    for memory in memories:
        memory.synchronise(block, copies_land=copies_land)


def _get(ref: Memory, *leaves: Any, tree: Any) -> Any:
    (indexer,) = jax.tree.unflatten(tree, leaves)
    index, shape = tuple(map(int, indexer.indices)), ref.values.shape
    if not all(0 <= i < size for i, size in zip(index, shape, strict=True)):
        raise IndexError(f"Out-of-bounds read at {index} of {shape}")
    ref.note_read(np.array([np.ravel_multi_index(index, shape)]))
    return ref.values[index]


def _while(*args: Any, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int) -> Sequence[Any]:
    carry: Sequence[Any] = args[cond_nconsts + body_nconsts :]
    while _evaluate(cond_jaxpr, *args[:cond_nconsts], *carry)[0]:
        carry = _evaluate(body_jaxpr, *args[cond_nconsts:][:body_nconsts], *carry)
    return carry


def _scan(*args: Any, jaxpr: Any, length: int, **_: Any) -> Sequence[Any]:
    """A loop of fixed length: it has a carry, and no sequences."""
    fixed = len(args) - len(jaxpr.outvars)
    carry: Sequence[Any] = args[fixed:]
    for _lap in range(length):
        carry = _evaluate(jaxpr, *args[:fixed], *carry)
    return carry


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # towards zero


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "neg": np.negative,
    "min": np.minimum, "max": np.maximum, "abs": np.abs, "exp": np.exp, "log": np.log,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "shift_left": np.left_shift,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda x, n: (x.view(np.uint32) >> n.view(np.uint32)).view(x.dtype),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "new_ref": lambda x: x,
}  # fmt: skip
_WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
    "twin": lambda *args, fn, **_: fn(*args),
    "get": _get,
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": lambda x, *, shape, **_: np.full(shape, x),
    "jit": lambda *args, jaxpr, **_: _evaluate(jaxpr, *args),
    "cond": lambda index, *args, branches: _evaluate(branches[index], *args),
    "while": _while,
    "scan": _scan,
}


def _evaluate(jaxpr: Any, *args: Any) -> Sequence[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(np.asarray, jaxpr.consts), *args), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else values[x] for x in atoms]

    for step in jaxpr.eqns:
        name, operands = step.primitive.name, read(step.invars)
        plain = _ELEMENTWISE.get(name)
        out = plain(*operands) if plain else _WITH_PARAMETERS[name](*operands, **step.params)
        values.update(zip(step.outvars, out if step.primitive.multiple_results else [out], strict=True))
    return read(jaxpr.outvars)


def undefined(like: Any) -> np.ndarray:
    """Values that spoil whatever uses them."""
    return np.full(like.shape, np.nan if jnp.issubdtype(like.dtype, jnp.floating) else 2**31 - 1, like.dtype)


def launch(name: str, body: Callable[..., None], blocks: int, out: Any, scratch: Sequence[Any], *operands: Any) -> Any:
    """`simt.kernel`'s call."""
    outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
    inputs = jax.tree.leaves(operands)
    in_place = [i for i, x in enumerate(inputs) if isinstance(x, jax.Ref)]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (*operands, *outputs))
    shared = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in scratch]
    trace = jax.make_jaxpr(lambda block, *arrays: body(block, *jax.tree.map(jax.new_ref, arrays)))
    jaxpr = trace(np.int32(0), *shapes, *shared)

    def run(*arrays: Any) -> tuple[list[np.ndarray], Any]:
        results = jax.tree.map(undefined, out)
        lasting = [
            Memory(f"{name}, input {i}", np.array(x, order="C"), "global" if i in in_place else "input")
            for i, x in enumerate(arrays)
        ]
        lasting += [Memory(f"{name}, output {i}", x, "global") for i, x in enumerate(jax.tree.leaves(results))]
        for block in range(blocks):
            own = [Memory(f"{name}, scratch {i}", undefined(x), "shared") for i, x in enumerate(shared)]
            token = _running.set((block, lasting + own))
            try:
                with np.errstate(all="ignore"):
                    _evaluate(jaxpr, np.int32(block), *lasting, *own)
                synchronise(copies_land=True)
            finally:
                _running.reset(token)
        for memory in lasting:
            memory.finish()
        return [lasting[i].values for i in in_place], results

    arrays = [x[...] if i in in_place else x for i, x in enumerate(inputs)]
    changed, results = jax.pure_callback(run, ([jax.tree.leaves(shapes)[i] for i in in_place], out), *arrays)
    for i, array in zip(in_place, changed, strict=True):
        inputs[i][...] = array
    return results
