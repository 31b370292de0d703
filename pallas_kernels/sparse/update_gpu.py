"""One launch for any number of tokens, in which a warp takes one head of one token, or pools one block.

Caches are written in place. Only a sequence's first block has members in the ring, so the threads that pool that
block also write the ring, afterwards.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import require_widths, simt
from pallas_kernels.caches import Normed
from pallas_kernels.matmul import Partial
from pallas_kernels.rotary import Frequencies
from pallas_kernels.rotary.gpu import turn_table
from pallas_kernels.rows import Slots, slot_of
from pallas_kernels.rows.gpu import store_runs
from pallas_kernels.simt import WARPS, Registers
from pallas_kernels.sparse.operands import Caches, Inputs, Updated, rope_places

RUN = 4  # adjacent values in one thread

type Read = Callable[[Registers], Registers]  # from columns to `[runs, RUN]` values

_divide, _remainder = functools.partial(simt.apply, lax.div), functools.partial(simt.apply, lax.rem)


def _columns(width: int) -> Registers:
    return RUN * (simt.thread().id & 31) + np.arange(0, width, 32 * RUN)


def _turned(read: Read, gain_gmem: Any, table_gmem: jax.Ref, row: Registers, epsilon: float) -> Registers:
    """`rope(gain · rms(x))`. The other half of each pair is read again, which is quicker than asking its thread."""
    width, half = gain_gmem.shape[1], table_gmem.shape[1] // 2
    columns = _columns(width)
    near = columns[: pl.cdiv(2 * half, 32 * RUN)]
    inside = simt.minimum(near, 2 * half - RUN)
    pairs, others = simt.where(inside < half, inside, inside - half), inside + simt.where(inside < half, half, -half)
    x, other = read(columns), read(others)
    gain, other_gain = (simt.load(gain_gmem, 0, at, width=RUN) for at in (columns, others))
    turns = simt.load(table_gmem, row, 2 * pairs[:, None], np.array([0, RUN]), width=RUN).reshape(-1, RUN, 2)
    squares = simt.warp_reduce(operator.add, (x * x).reshape(-1).sum(0), (1, 2, 4, 8, 16))
    x, count, sine = x * gain, near.shape[0], turns[..., 1] * simt.where(inside < half, -1.0, 1.0)[:, None]
    turned = simt.where((near < 2 * half)[:, None], x[:count] * turns[..., 0] + other * other_gain * sine, x[:count])
    x = simt.stack([turned[i] if i < count else x[i] for i in range(x.shape[0])])
    return x * simt.apply(lax.rsqrt, squares * (1 / width) + epsilon)


def _heads(name: str, x: Partial, gain: Any, table: Array, epsilon: float, *, stride: int, target: Any) -> simt.Job:
    """With no gain, heads stay as they are. `target` is the shape of an output, or a cache and each token's row."""
    heads, is_cache = x.shape[-1] // stride, isinstance(target, tuple)

    def body(block: Array, x: Partial, gain_gmem: Any, table_gmem: jax.Ref, out_gmem: Any, *rows_gmem: jax.Ref) -> None:
        wanted, columns = simt.thread().warp + block * WARPS, _columns(out_gmem.shape[1])
        row = simt.minimum(wanted, x.tokens * heads - 1)
        token, head, real = _divide(row, heads), _remainder(row, heads), wanted.equals(row)
        if is_cache:
            place = simt.load(rows_gmem[0], 0, token)[0]
            row, real = place * heads + head, real & (place >= 0)

        def read(columns: Registers) -> Registers:
            return x.load(token, columns + head * stride, width=RUN)

        values = read(columns) if gain is None else _turned(read, gain_gmem, table_gmem, token, epsilon)
        store_runs(out_gmem, row, columns, values, mask=real)

    operands = x, None if gain is None else gain[None], table, *(target if is_cache else ())
    return simt.Job(name, pl.cdiv(x.tokens * heads, WARPS), body, operands, () if is_cache else (target,))


def _pool(raw: Normed, refs: Caches, like: Caches, where: tuple[Any, ...], table: Array, epsilon: float) -> simt.Job:
    """`where` is the starts, lengths and slots."""
    (batch, tokens, width), ratio = raw.x.shape, like.ratio
    size, capacity, most = like.ring.shape[1], like.block_keys.shape[1], pl.cdiv(tokens, ratio)
    tiles = pl.cdiv(most, WARPS)

    def body(block: Array, raw: Normed, ring_gmem: jax.Ref, out_gmem: jax.Ref, *refs: jax.Ref) -> None:
        starts_gmem, lengths_gmem, slots_gmem, table_gmem = refs
        me, sequence, tile, columns = simt.thread(), lax.div(block, tiles), lax.rem(block, tiles), _columns(width)
        start, length, number = starts_gmem[sequence], lengths_gmem[sequence], me.warp + tile * WARPS
        slot = slot_of(slots_gmem, sequence)
        steps = (number * ratio + np.arange(ratio) - lax.rem(start, ratio))[:, None]  # of its members, in the chunk

        def projected(steps: Registers, columns: Registers) -> Registers:
            token = simt.maximum(simt.minimum(steps, tokens - 1), 0) + sequence * tokens
            return raw.x.load(token, columns, width=RUN)

        def in_ring(steps: Registers) -> Registers:
            return _remainder(steps + start, size) + slot * size

        def mean(columns: Registers) -> Registers:
            earlier = simt.load(ring_gmem, in_ring(steps), columns, width=RUN, used=lambda: steps < 0)
            return simt.where((steps < 0)[..., None], earlier, projected(steps, columns)).sum(0) * (1 / ratio)

        back = (me.warp + np.arange(0, min(tokens, size), WARPS))[:, None]
        last_steps = length - 1 - back
        last, index = projected(last_steps, columns), number + lax.div(start, ratio)
        row = _turned(mean, raw.gain, table_gmem, simt.minimum(number, most - 1) + sequence * most, epsilon)
        complete = (steps[-1, 0] < length) & (index < capacity)
        simt.store(out_gmem, index + slot * capacity, columns, row, mask=complete)
        simt.barrier()  # the ring has been read
        simt.store(ring_gmem, in_ring(last_steps), columns, last, mask=(last_steps >= 0) & (back < size) & (tile == 0))

    operands = raw._replace(gain=raw.gain[None]), refs.ring, refs.block_keys, *where, table
    return simt.Job("pool", batch * tiles, body, operands)


def update_blocks(
    inputs: Inputs,
    caches: Caches,
    starts: Array,
    lengths: Array,
    origins: Array | None,
    slots: Slots,
    rope_positions: Array | None,
    frequencies: Frequencies,
    epsilon: float,
) -> Updated:
    (batch, tokens, index_width), (_, capacity, _, width) = inputs.raw_keys.x.shape, caches.keys.shape
    require_widths("sparse", width, index_width)
    first, ratio = starts[:, None], caches.ratio
    positions = first + np.arange(tokens)
    places, begin = (x if origins is None else x - origins[:, None] for x in (positions, first))
    real = places < jnp.minimum(begin + lengths[:, None], capacity)
    sequences = slots if slots is not None and origins is None else np.arange(batch)
    rows = jnp.where(real, places + capacity * sequences[:, None], -1).reshape(1, -1)
    at = positions, first - first % ratio + np.arange(0, tokens, ratio)
    at = at if rope_positions is None else rope_places(rope_positions, starts, ratio)
    table, block_table = (turn_table(x, frequencies) for x in at)
    heads = functools.partial(_heads, table=table, epsilon=epsilon)
    refs = jax.tree.map(lambda x: jax.new_ref(x.reshape(-1, x.shape[-1])), caches)

    def queries(name: str, normed: Normed, stride: int) -> simt.Job:
        shape = batch * tokens * normed.x.shape[-1] // stride, normed.gain.size
        return heads(name, *normed, stride=stride, target=jax.ShapeDtypeStruct(shape, caches.block_keys.dtype))

    *_, (index_queries,), (turned,) = simt.run(
        _pool(inputs.raw_keys, refs, caches, (starts, lengths, slots), block_table, epsilon),
        heads("keys", *inputs.keys, stride=width, target=(refs.keys, rows)),
        heads("values", inputs.values, None, stride=width, target=(refs.values, rows)),
        queries("index", inputs.index_queries, index_width),
        queries("queries", inputs.queries, 2 * width),
    )
    caches = jax.tree.map(lambda ref, like: jax.freeze(ref).reshape(like.shape), refs, caches)
    turned, index_queries = (x.reshape(batch, tokens, -1, x.shape[1]) for x in (turned, index_queries))
    return Updated(turned, index_queries, caches)
