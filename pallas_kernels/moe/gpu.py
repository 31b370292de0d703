"""Two launches, straight from the slots: gate and up with the activation, then down. Both gather their input rows.

Gate and up take a launch each if their types differ, or if they are scaled.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.matmul.gpu import multiply
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.matmul.product import Product, Tile, Tiling
from pallas_kernels.matmul.tiled import tile_tokens
from pallas_kernels.moe.activation import activate, padded
from pallas_kernels.moe.grouping import group, rows_of
from pallas_kernels.quant import ExpertLayout
from pallas_kernels.simt import Registers

HEADROOM = 1.3  # over an expert's mean share of the pairs, so that most experts fit one tile
SPARE_PAIRS = 64  # beyond one for each expert; with more, sorting them costs less than reading experts again


def _pair_by_pair(slots: Array, first: Array, share: int) -> Tiling:
    def locate(pair: Array, slots_gmem: jax.Ref, first_gmem: jax.Ref) -> Tile:
        slot = slots_gmem[pair]
        rows = simt.full((), lax.div(pair, share)), simt.full((), pair)
        return Tile(slot + first_gmem[0], (slot >= 0).astype(jnp.int32), lambda _: rows)

    return Tiling(slots.size, 1, slots.size, locate, [slots, first[None]])


def _by_expert(slots: Array, share: int, experts: int) -> Tiling:
    size = tile_tokens(HEADROOM * slots.size / experts)
    order, *tiles = group(slots, tile=size, experts=experts)

    def locate(index: Array, rows_gmem: jax.Ref, tiles_gmem: jax.Ref) -> Tile:
        def rows(place: Registers) -> tuple[Registers, Registers]:
            both = simt.load(rows_gmem, place + tiles_gmem[1, index], 0, width=2)
            return both[..., 0], both[..., 1]

        return Tile(tiles_gmem[0, index], tiles_gmem[2, index], rows)

    tables = [jnp.stack([order // share, order], axis=1), jnp.stack(tiles)]
    return Tiling(tiles[0].size, size, slots.size, locate, tables, ragged=True)


def run_experts(
    x: Array, pool: Array, slots: Array, first: Array, layout: ExpertLayout, limit: float, experts: int
) -> Array:
    (tokens, active), rows = slots.shape, rows_of(slots, first).reshape(-1)
    unsorted = tokens <= MAX_TOKENS and slots.size <= experts + SPARE_PAIRS

    def tiling(share: int) -> Tiling:
        """Pair p reads input row `p // share`."""
        return _pair_by_pair(slots.reshape(-1), first, share) if unsorted else _by_expert(rows, share, experts)

    if layout.gate.format == layout.up.format and not layout.scaled:
        hidden = multiply(x, pool, Product(layout.gate, layout.up, limit), tiling(active), jnp.bfloat16)
    else:
        gate, up = (multiply(x, pool, Product(part), tiling(active), jnp.float32) for part in layout.parts[:2])
        hidden = activate(gate, up, pool, rows, layout, limit)
    return multiply(padded(hidden, layout), pool, Product(layout.down), tiling(1), x.dtype)
