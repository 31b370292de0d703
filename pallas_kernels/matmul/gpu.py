"""Choosing a kernel for a product, and cutting a dense one into tiles."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import WIDTH_MULTIPLE, require_widths, simt
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.byte_decoders import BYTE_DECODERS
from pallas_kernels.matmul.decoders import DECODERS
from pallas_kernels.matmul.expand import expand
from pallas_kernels.matmul.in_bytes import in_bytes
from pallas_kernels.matmul.matvec import MAX_TOKENS, matvec
from pallas_kernels.matmul.partial import Partial
from pallas_kernels.matmul.product import Product, Projection, Tile, Tiling
from pallas_kernels.matmul.tiled import tile_tokens, tiled
from pallas_kernels.quant import Part, QuantMatrix

MIN_ROWS_IN_BYTES = 6144
DENSE_TILE_TOKENS = 64  # larger tiles would leave much of the card idle
EXPANDING_TOKENS, MAX_EXPANDED_BYTES = 2048, 96 << 20


def _kernel(product: Product, tiling: Tiling) -> Callable[..., simt.Job]:
    """`in_bytes` does not split the columns, so it needs many rows: those of several experts, or of a tall matrix."""
    many_rows = tiling.tables or product.matrix.rows >= MIN_ROWS_IN_BYTES
    return in_bytes if tiling.size == 1 and many_rows and product.matrix.format.name in BYTE_DECODERS else matvec


def _multiply_all(x: Array, tiling: Tiling, tasks: Sequence[tuple[Array, Product, DTypeLike]]) -> list[Partial]:
    require_widths("matmul", x.shape[1])
    x = x.astype(jnp.bfloat16)
    if tiling.ragged or tiling.size > MAX_TOKENS:
        return [Partial.of(tiled(x, store, product, tiling, dtype)) for store, product, dtype in tasks]
    outputs = simt.run(*(_kernel(product, tiling)(x, store, product, tiling, dtype) for store, product, dtype in tasks))
    return [Partial(out, (tiling.outputs, task[1].matrix.rows)) for (out,), task in zip(outputs, tasks, strict=True)]


def multiply(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> Array:
    return _multiply_all(x, tiling, [(store, product, dtype)])[0].total().astype(dtype)


def _dense_tiling(tokens: int, groups: int) -> Tiling:
    size = tokens if tokens <= MAX_TOKENS else tile_tokens(min(tokens, DENSE_TILE_TOKENS))
    per_group = pl.cdiv(tokens, size)

    def locate(index: Array) -> Tile:
        group, first = lax.div(index, per_group), lax.rem(index, per_group) * size
        return Tile(group, jnp.minimum(tokens - first, size), lambda place: ((place + first) * groups + group,) * 2)

    return Tiling(groups * per_group, size, tokens * groups, locate)


def _readable(matrix: QuantMatrix) -> bool:
    return matrix.format.name in DECODERS and matrix.columns % WIDTH_MULTIPLE == 0


def _left_to_xla(tokens: int, matrix: QuantMatrix) -> bool:
    """No kernel reads these rows; or there are many tokens, and little or nothing to decode for each."""
    expands = tokens >= EXPANDING_TOKENS and 2 * matrix.rows * matrix.columns <= MAX_EXPANDED_BYTES
    return not _readable(matrix) or expands or (tokens > MAX_TOKENS and matrix.format.block_values == 1)


def _in_xla(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    x = x.astype(jnp.bfloat16)
    if not _readable(matrix) or matrix.format.block_values == 1:
        return reference.matmul(x, matrix, dtype)
    x, matrix = lax.optimization_barrier((x, matrix))  # or XLA might keep all of a layer's matrices decoded at once
    weights = expand(matrix).reshape(x.shape[1], -1, matrix.columns)
    return lax.dot_general(x, weights, (((2,), (2,)), ((1,), (0,))), preferred_element_type=dtype).swapaxes(0, 1)


def matmul(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    tokens, groups, columns = x.shape
    if _left_to_xla(tokens, matrix):
        return _in_xla(x, matrix, dtype)
    product, tiling = Product(Part(matrix.format, matrix.rows // groups, columns)), _dense_tiling(tokens, groups)
    out = multiply(x.reshape(-1, columns), matrix.words.reshape(groups, -1), product, tiling, dtype)
    return out.reshape(tokens, groups, -1)


def project(x: Array, projections: Sequence[Projection]) -> list[Partial]:
    def task(projection: Projection) -> tuple[Array, Product, DTypeLike]:
        matrix, limit = projection.matrix, projection.limit
        if limit is None:
            product = Product(Part(matrix.format, matrix.rows, matrix.columns))
        else:
            gate = Part(matrix.format, matrix.rows // 2, matrix.columns)
            product = Product(gate, Part(gate.format, gate.rows, gate.columns, gate.end_words), limit)
        return matrix.words.reshape(1, -1), product, projection.dtype

    tasks = [task(p) for p in projections if not _left_to_xla(len(x), p.matrix)]
    results = iter(_multiply_all(x, _dense_tiling(len(x), 1), tasks) if tasks else ())
    return [
        reference.project(x, [p], _in_xla)[0] if _left_to_xla(len(x), p.matrix) else next(results) for p in projections
    ]
