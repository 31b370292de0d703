"""Instructions on one thread's registers. A *pair* is two bfloat16 values in a word, the first in the low half."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.simt import lowering
from pallas_kernels.simt.launch import primitive
from pallas_kernels.simt.registers import Operand, Registers, apply, broadcast, stack

Twin = Callable[..., np.ndarray]


def instruction(
    text: str, dtype: DTypeLike = jnp.int32, *, pure: bool = True
) -> Callable[[Twin], Callable[..., Registers]]:
    """Decorates the twin of an elementwise PTX instruction."""

    def decorate(twin: Twin) -> Callable[..., Registers]:
        def build(*operands: list) -> list:
            return [lowering.ptx(text, inputs, [dtype], pure=pure)[0] for inputs in zip(*operands, strict=True)]

        def run(*operands: Operand) -> Registers:
            inputs, shape = broadcast(*operands)
            return Registers(primitive(twin, build, inputs, math.prod(shape), dtype), shape)

        return run

    return decorate


def split_pairs(words: np.ndarray) -> np.ndarray:
    return np.stack([words << 16, words & ~0xFFFF], axis=-1).view(np.float32)


def join_pairs(values: np.ndarray) -> np.ndarray:
    return values.astype(jnp.bfloat16, order="C").view(np.int32)[..., 0]


@instruction("cvt.rn.bf16x2.f32 $0, $2, $1;")
def pack_pair(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return join_pairs(np.stack([first, second], axis=-1))


def unpack_pairs(pairs: Registers) -> Registers:
    """From `[..., n]` pairs to `[..., 2n]` float32 values."""
    return stack([pairs << 16, pairs & 0xFFFF0000], -1).view(jnp.float32).reshape(*pairs.shape[:-1], -1)


@instruction("fma.rn.bf16x2 $0, $1, $2, $3;")
def fma_pairs(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return join_pairs(split_pairs(a) * split_pairs(b) + split_pairs(c))


@instruction("{.reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low;}", jnp.float32)
def half_to_float(word: np.ndarray) -> np.ndarray:
    """The float16 in the low half."""
    return word.astype(np.int16).view(np.float16).astype(np.float32)


@instruction("prmt.b32 $0, $1, $2, $3;")
def permute_bytes(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Byte i is the one of the eight that nibble i of `selector` names, from 0 to 7."""
    picks = [(selector >> 4 * i) & 7 for i in range(4)]
    return sum(((np.where(p < 4, low, high) >> 8 * (p & 3)) & 255) << 8 * i for i, p in enumerate(picks))  # type: ignore


@instruction("prmt.b32 $0, $1, 0, 0xBA98;")
def byte_signs(word: np.ndarray) -> np.ndarray:
    """Each byte is filled with its top bit."""
    return ((word >> 7) & 0x01010101) * 255


@instruction("lop3.b32 $0, $1, $2, $3, 0x6a;")
def masked_xor(a: np.ndarray, mask: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a & mask) ^ b


@instruction("dp4a.u32.u32 $0, $1, $2, $3;")
def dot_bytes(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`c` plus the products of four unsigned bytes."""
    return sum((((a >> i) & 255) * ((b >> i) & 255) for i in range(0, 32, 8)), c)


@instruction("min.u32 $0, $1, $2;")
def unsigned_minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a ^ -(2**31) < b ^ -(2**31), a, b)


@instruction("popc.b32 $0, $1;")
def popcount(word: np.ndarray) -> np.ndarray:
    return np.bitwise_count(word.view(np.uint32)).astype(np.int32)


@instruction("rcp.approx.ftz.f32 $0, $1;", jnp.float32)
def reciprocal(x: np.ndarray) -> np.ndarray:
    return 1 / x


@instruction("sqrt.approx.f32 $0, $1;", jnp.float32)
def square_root(x: np.ndarray) -> np.ndarray:
    return np.sqrt(x)


def sigmoid(x: Registers) -> Registers:
    return reciprocal(1.0 + apply(jnp.exp, x * -1.0))
