"""What a case is, and random operands for one."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ds4jax.models.base import tree_bytes
from pallas_kernels.matmul import Partial, matmul
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import FORMATS, ExpertLayout, QuantMatrix
from pallas_kernels.rows import Rows, encode, row_shapes


class Step(NamedTuple):
    batch: int
    tokens: int  # of each sequence

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    @property
    def slots(self) -> Any:
        """A lone sequence's step names its slot. A batch has them all, in order."""
        return np.zeros(1, np.int32) if self.batch == 1 else None

    def positions(self, start: int) -> Array:
        return jnp.tile(start + jnp.arange(self.tokens), (self.batch, 1))


class Case(NamedTuple):
    name: str
    operation: Callable[..., Any]  # (*operands, backend)
    operands: Callable[[], tuple[Any, ...]]
    size_bytes: float  # the least that must be read
    flops: float
    in_place: int = 0  # operands that the kernel updates


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def random_words(*shape: int) -> Array:
    """Random bits, but for one that keeps every float16 finite."""
    return lax.bitcast_convert_type(jax.random.bits(jax.random.key(0), shape), jnp.int32) & ~0x40004000


def floats(*shape: int) -> Array:
    return normal(*shape, dtype=jnp.float32)


def random_rows(*shape: int, kv: str) -> Rows:
    return encode(normal(*shape), row_shapes(*shape, dtype=kv))


def row_bytes(width: int, kv: str) -> int:
    return tree_bytes(row_shapes(width, dtype=kv))


def in_parts(*shape: int, splits: int = 4) -> Partial:
    """Only decode splits its products."""
    tokens = math.prod(shape[:-1])
    return Partial(floats(tokens * (splits if tokens <= MAX_TOKENS else 1), shape[-1]), shape)


def random_matrix(format_name: str, rows: int, columns: int) -> QuantMatrix:
    return QuantMatrix(random_words(rows, FORMATS[format_name].row_words(columns)), FORMATS[format_name], columns)


def choices(tokens: int, options: int, count: int) -> Array:
    return jnp.argsort(normal(tokens, options, dtype=jnp.float32))[:, :count]


def matmul_case(name: str, format_name: str, rows: int, columns: int, groups: int, tokens: int) -> Case:
    kind = FORMATS[format_name]
    return Case(
        f"{name} {format_name} {rows}x{columns}",
        functools.partial(matmul, groups=groups, dtype=jnp.bfloat16),
        lambda: (normal(tokens, groups * columns), random_matrix(format_name, rows, columns)),
        rows * kind.raw_bytes(columns),
        2 * tokens * rows * columns,
    )


def experts_case(gate: str, down: str, tokens: int, shape: tuple[int, ...]) -> Case:
    embed, hidden, experts, active = shape
    layout = ExpertLayout.of(FORMATS[gate], FORMATS[gate], FORMATS[down], embed=embed, hidden=hidden)
    return Case(
        f"{active} of {experts} experts {gate} {down}",
        functools.partial(run_experts, layout=layout, limit=10.0, experts=experts),
        lambda: (normal(tokens, embed), random_words(experts, layout.record_words), choices(tokens, experts, active)),
        min(experts, tokens * active) * layout.record_bytes,
        6 * tokens * active * embed * hidden,
    )
