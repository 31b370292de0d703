"""Choosing a kernel for a product, and cutting a dense one into tiles."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import WIDTH_MULTIPLE
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.matvec import MAX_TOKENS, matvec
from pallas_kernels.matmul.product import Product, Tile, Tiling
from pallas_kernels.matmul.tiled import tile_tokens, tiled
from pallas_kernels.quant import Part, QuantMatrix


def multiply(x: Array, store: Array, product: Product, tiling: Tiling, dtype: DTypeLike) -> Array:
    if product.matrix.columns % WIDTH_MULTIPLE:
        raise ValueError(f"matmul: {product.matrix.columns} columns are not a multiple of {WIDTH_MULTIPLE}")
    kernel = matvec if tiling.size <= MAX_TOKENS else tiled
    return kernel(x.astype(jnp.bfloat16), store, product, tiling, dtype)


def matmul(x: Array, matrix: QuantMatrix, dtype: DTypeLike) -> Array:
    tokens, groups, columns = x.shape
    if tokens > MAX_TOKENS and matrix.format.block_values == 1:
        return reference.matmul(x.astype(jnp.bfloat16), matrix, dtype)  # nothing to decode: cuBLAS is at its best
    size = tokens if tokens <= MAX_TOKENS else tile_tokens(tokens)
    per_group = pl.cdiv(tokens, size)

    def locate(index: Array) -> Tile:
        group, first = lax.div(index, per_group), lax.rem(index, per_group) * size
        return Tile(group, jnp.minimum(tokens - first, size), lambda place: ((place + first) * groups + group,) * 2)

    product = Product(Part(matrix.format, matrix.rows // groups, columns))
    tiling = Tiling(groups * per_group, size, tokens * groups, locate)
    out = multiply(x.reshape(-1, columns), matrix.words.reshape(groups, -1), product, tiling, dtype)
    return out.reshape(tokens, groups, -1)
