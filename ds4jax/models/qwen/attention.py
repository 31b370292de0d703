"""Sparse attention: an indexer picks blocks of tokens, and all heads attend to those and to the unfinished block."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ds4jax.models.base import Batch, Compute, LayerCache, Weights
from ds4jax.models.layers import Linear, together
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.streams import Hidden
from pallas_kernels.caches import SLACK, Normed
from pallas_kernels.matmul import Partial
from pallas_kernels.rows import row_shapes
from pallas_kernels.sparse import Caches, Inputs, Updated, attend_blocks, select_blocks, update_blocks
from pallas_kernels.sparse.ram import InRam, attend_in_ram


def state_shapes(
    c: Config, ratio: int, *, batch: int, context: int, dtype: DTypeLike, kv: DTypeLike | None
) -> LayerCache:
    """The blocks' keys are a thirtieth of the whole, and decide a top-k choice: they are never cut to 8 bits."""
    blocks = math.ceil(context / ratio)
    cache = row_shapes(batch, blocks * ratio, c.key_heads, c.head_width, dtype=kv or dtype)
    ring = jax.ShapeDtypeStruct((batch, ratio + SLACK, c.index_width), jnp.float32)
    return LayerCache(ring, (cache, cache, row_shapes(batch, blocks, c.index_width, dtype=dtype)))


class Attention(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, ratio: int, compute: Compute) -> None:
        self.config, self.ratio = config, ratio
        self.inputs = Linear(weights, compute, *(f"{block}.attn_{part}" for part in "qkv"))
        self.index_inputs = Linear(weights, compute, f"{block}.indexer.q_proj", f"{block}.indexer.k_proj")
        norms = "attn_q_norm", "attn_k_norm", "indexer.q_norm", "indexer.k_norm"
        self.gains = nnx.Param(tuple(weights.array(f"{block}.{name}") for name in norms))
        self.output = Linear(weights, compute, f"{block}.attn_output")

    def update(self, x: Hidden, state: LayerCache, chunk: Batch) -> tuple[Partial, Updated]:
        c, backend = self.config, self.inputs.compute.backend
        gated, k, v, index_q, index_k = together(x, self.inputs, self.index_inputs)
        normed = list(map(Normed, (gated, k, index_q, index_k), self.gains.get_value()))
        *pair, block_keys = state.kv
        if in_ram := isinstance(pair[0], InRam):  # the chunk's rows get arrays of their own
            pair = jax.tree.map(lambda like: jnp.zeros((*x.shape[:2], *like.shape[2:]), like.dtype), pair[0].slots)
        return gated, update_blocks(
            Inputs(normed[0], normed[1], v, normed[2], normed[3]),
            Caches(state.recurrent, pair[0], pair[1], block_keys),
            chunk.starts,
            chunk.lengths,
            chunk.starts if in_ram else None,
            chunk.slots,
            frequencies=tuple(c.rope_base ** (-i / c.rotated) for i in range(0, c.rotated, 2)),
            epsilon=c.epsilon,
            backend=backend,
        )

    @jax.named_scope("attention")
    def __call__(self, x: Hidden, state: LayerCache, chunk: Batch) -> tuple[Partial, LayerCache]:
        c, backend, slots = self.config, self.inputs.compute.backend, chunk.slots
        gated, (queries, index_queries, (ring, keys, values, block_keys)) = self.update(x, state, chunk)
        with jax.named_scope("indexer"):
            complete = jnp.minimum((chunk.places + 1) // self.ratio, block_keys.shape[1])
            top = min(c.index_tokens // self.ratio, block_keys.shape[1])
            selected = select_blocks(index_queries, complete, block_keys, slots, top=top, backend=backend)
        caches: list[Any] = [keys, values]
        if isinstance(state.kv[0], InRam):
            operands = queries, gated, chunk.starts, chunk.lengths, selected, (keys, values), state.kv[0], slots
            out, *caches = attend_in_ram(*operands, blocks=block_keys.shape[1], ratio=self.ratio, backend=backend)
        else:
            out = attend_blocks(
                queries, gated, chunk.places, selected, keys, values, slots, ratio=self.ratio, backend=backend
            )
        return together(out.reshape(*x.shape[:2], -1), self.output)[0], LayerCache(ring, (*caches, block_keys))
