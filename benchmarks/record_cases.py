"""Cases for `--kv-resident`'s kernels, at Qwen's shape. Only for lowering and compiling: they name no RAM."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.kernel_cases import Case
from pallas_kernels.rows import row_shapes
from pallas_kernels.sparse import stage_blocks, store_rows


def record_cases(tokens: int) -> Iterator[Case]:
    ints, entries = functools.partial(jnp.zeros, dtype=jnp.int32), 513 if tokens == 1 else 65536

    def pair(rows: int) -> Any:
        return jax.tree.map(jnp.zeros_like, (row_shapes(1, rows, 2, 256, dtype="int8"),) * 2)

    def stored() -> tuple[Any, ...]:
        return ints((1, 2)), pair(tokens), ints(1), ints(1)

    def staged() -> tuple[Any, ...]:
        return ints((1, 2)), pair(32768), ints((1, entries)), ints((1, entries))

    yield Case("store rows", functools.partial(store_rows, ratio=4), stored, 0, 0)
    yield Case("stage blocks", functools.partial(stage_blocks, ratio=4), staged, 0, 0, in_place=4)
