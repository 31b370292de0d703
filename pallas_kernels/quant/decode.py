"""Packed rows to values, in `jax.numpy`. In float32 each decoder gives the bits that ggml's gives."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, Shaped, UInt8

from pallas_kernels.quant.formats import Format

Field = UInt8[Array, "rows blocks size"]
Blocks = Float32[Array, "rows blocks ..."]


@functools.cache
def iq2_xxs_codebook() -> UInt8[np.ndarray, "256 8"]:
    """The eight magnitudes that each code stands for."""
    from gguf.quants import IQ2_XXS

    IQ2_XXS.init_grid()
    return np.asarray(IQ2_XXS.grid).reshape(256, 8).astype(np.uint8)


def _halves(field: Field) -> Float32[Array, "rows blocks halves"]:
    pairs = field.reshape(*field.shape[:2], -1, 2)
    return lax.bitcast_convert_type(pairs, jnp.float16).astype(jnp.float32)


def _q8_0(quants: Field, scale: Field) -> Blocks:
    return _halves(scale) * lax.bitcast_convert_type(quants, jnp.int8).astype(jnp.float32)


def _affine(quants: Array, scales: Array, minima: Array, factors: Field) -> Blocks:
    """The K types: each sub-block has a small scale and minimum, and the block a factor for each of the two."""
    factor = _halves(factors)
    step, floor = factor[..., :1] * scales, factor[..., 1:] * minima
    return step[..., None] * quants.reshape(*scales.shape, -1) - floor[..., None]


def _q2_k(quants: Field, scales: Field, factors: Field) -> Blocks:
    shifts = np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    values = (quants.reshape(*quants.shape[:2], 2, 1, 32) >> shifts) & 3
    return _affine(values, scales & 15, scales >> 4, factors)


def _q4_k(quants: Field, header: Field) -> Blocks:
    # Sub-blocks 0 to 3 have six bits in one byte; 4 to 7 have a nibble of `rest` and those bytes' top two bits.
    scales, minima, rest = header[..., 4:8], header[..., 8:12], header[..., 12:]
    scales = jnp.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=-1)
    minima = jnp.concatenate([minima & 63, (rest >> 4) | (minima >> 6 << 4)], axis=-1)
    values = (quants.reshape(*quants.shape[:2], 4, 1, 32) >> np.array([[0], [4]], np.uint8)) & 15
    return _affine(values, scales, minima, header[..., :4])


def _iq2_xxs(quants: Field, scale: Field) -> Blocks:
    groups = quants.reshape(*quants.shape[:2], 8, 2, 4)  # 32 values: four codes, then a word of signs and scale
    codes, word = groups[..., 0, :], lax.bitcast_convert_type(groups[..., 1, :], jnp.uint32)
    signs = (word[..., None] >> np.arange(0, 28, 7, dtype=np.uint32)) & 127
    signs |= (lax.population_count(signs) & 1) << 7  # the eighth sign makes the count even
    negative = (signs[..., None] >> np.arange(8, dtype=np.uint32)) & 1
    step = _halves(scale) * (0.5 + (word >> 28).astype(jnp.float32)) * 0.25
    values = step[..., None, None] * jnp.asarray(iq2_xxs_codebook(), jnp.float32)[codes]
    return jnp.where(negative, -values, values)


_PLAIN = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16, "I32": jnp.int32}
_QUANTISED: dict[str, Callable[..., Blocks]] = {"Q8_0": _q8_0, "Q2_K": _q2_k, "Q4_K": _q4_k, "IQ2_XXS": _iq2_xxs}


def decode(words: Int32[Array, "rows words"], format: Format, columns: int) -> Shaped[Array, "rows columns"]:
    """Returns float32 values, or int32 for I32."""
    rows, blocks = words.shape[0], columns // format.block_values
    if format.name in _PLAIN:
        values = lax.bitcast_convert_type(words, _PLAIN[format.name]).reshape(rows, -1)[:, :columns]
        return values if format.name == "I32" else values.astype(jnp.float32)
    data = lax.bitcast_convert_type(words, jnp.uint8).reshape(rows, -1)
    fields = [
        data[:, start : start + blocks * size].reshape(rows, blocks, size)
        for (_, size), start in zip(format.fields, format.field_starts_bytes(columns), strict=True)
    ]
    return _QUANTISED[format.name](*fields).reshape(rows, columns)
