"""The rows of a cache: floats, or 8-bit values with scales. `gpu` has the pieces with which kernels read and write."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Int32

BLOCK = 32  # values that share a scale. It divides RoPE's part of a row, which has a range of its own.
LARGEST = 127
LEAST_PEAK = 1e-30  # so that a block of zeros has a scale to divide by


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Rows:
    """Stands for signed bytes, four to a word, each times the scale of its block."""

    words: Int32[Array, "*rows quarter_width"]
    scales: BFloat16[Array, "*rows blocks"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], 4 * self.words.shape[-1])

    def __getitem__(self, index: Any) -> "Int8Rows":
        """The index must leave the last axis alone."""
        return Int8Rows(self.words[index], self.scales[index])


type Rows = Float[Array, "*rows width"] | Int8Rows
# Each sequence's index in the first axis of the caches. They all differ, even for empty sequences. None is in order.
type Slots = Int32[Array, " batch"] | None


def row_shapes(*shape: int, dtype: DTypeLike) -> Any:
    """`Rows` of `jax.ShapeDtypeStruct`. A width that `BLOCK` does not divide gets smaller blocks."""
    if jnp.dtype(dtype) != jnp.int8:
        return jax.ShapeDtypeStruct(shape, dtype)
    *rows, width = shape
    if width % 4:
        raise ValueError(f"8-bit rows need a width that is a multiple of 4, not {width}")
    words: Any = jax.ShapeDtypeStruct((*rows, width // 4), jnp.int32)
    scales: Any = jax.ShapeDtypeStruct((*rows, width // math.gcd(width, BLOCK)), jnp.bfloat16)
    return Int8Rows(words, scales)


def encode(x: Float[Array, "*rows width"], like: Rows) -> Rows:
    if not isinstance(like, Int8Rows):
        return x.astype(like.dtype)
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], like.scales.shape[-1], -1)
    peaks = jnp.maximum(jnp.abs(blocks).max(-1), LEAST_PEAK)
    # The values meet the scale as it is stored. Rounding it takes a peak to 127.496 at most, which is still 127.
    scales = lax.reduce_precision(peaks * (1 / LARGEST), exponent_bits=8, mantissa_bits=7)
    values = jnp.round(blocks / scales[..., None]).astype(jnp.int8).reshape(*x.shape[:-1], -1, 4)
    return Int8Rows(lax.bitcast_convert_type(values, jnp.int32), scales.astype(jnp.bfloat16))


def decode(rows: Rows, dtype: DTypeLike) -> Float[Array, "*rows width"]:
    """8-bit rows in this type; floats as they are."""
    if not isinstance(rows, Int8Rows):
        return rows
    values = lax.bitcast_convert_type(rows.words, jnp.int8).reshape(*rows.scales.shape, -1)
    return (values * rows.scales[..., None].astype(jnp.float32)).reshape(rows.shape).astype(dtype)


def slot_of(slots: Any, sequence: Any) -> Any:
    """Inside a kernel, `slots` is a ref and this is one scalar load."""
    return sequence if slots is None else slots[sequence]


def take_slots[Caches](caches: Caches, slots: Slots) -> Caches:
    """A copy, so only for what does not grow with the context."""
    return caches if slots is None else jax.tree.map(lambda x: x[slots], caches)


def put_slots[Caches](caches: Caches, slots: Slots, new: Caches) -> Caches:
    options: Any = {"mode": "promise_in_bounds", "unique_indices": True}
    return new if slots is None else jax.tree.map(lambda old, new: old.at[slots].set(new, **options), caches, new)


def read_span[Kind: Rows](rows: Kind, slots: Slots, first: Int32[Array, ""] | int, count: int) -> Kind:
    """So many of each sequence's rows, which must all exist."""
    if slots is None:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, count, 1), rows)
    return jax.tree.map(lambda x: x[slots[:, None], first + jnp.arange(count)], rows)


def write[Kind: Rows](
    rows: Kind, slots: Slots, places: Int32[Array, "batch count"], new: Float[Array, "batch count ..."]
) -> Kind:
    """Puts each sequence's new rows at their places, and drops those that lie outside, as −1 does."""
    index = (jnp.arange(len(places)) if slots is None else slots)[:, None], places
    options = {"mode": "drop", "wrap_negative_indices": False}
    return jax.tree.map(lambda old, new: old.at[index].set(new, **options), rows, encode(new, rows))
