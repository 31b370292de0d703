"""A warp takes one token, with the experts spread over its lanes, so nothing waits for a barrier.

DeepSeek's routers run beside its shared expert. If they start early there, they take twice as long.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.matmul import Partial
from pallas_kernels.simt import WARPS, Registers

LANES = 32
TAKEN = -(2**31)  # the key of an expert that cannot be chosen
SERIES_BELOW = 1 / 32  # the card's logarithm has an absolute error, which would swamp a smaller argument of log1p

# A lane's logits -> the `[active]` experts and their weights, the same in every lane.
Chooser = Callable[[Registers], tuple[Registers, Registers]]


def _softplus(x: Registers) -> Registers:
    e = simt.apply(jnp.exp, simt.minimum(x, x * -1.0))
    series = e * (1.0 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4))))
    return simt.where(x < 0.0, 0.0, x) + simt.where(e < SERIES_BELOW, series, simt.apply(jnp.log, 1.0 + e))


def _ordered(bits: Registers) -> Registers:
    """From a float's bits to an integer that compares as the float does, and back."""
    return simt.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _best(values: Registers, experts: Registers, count: int, active: int) -> tuple[Registers, Registers]:
    """The `[active]` best of the first `count` experts, and their values."""
    keys = simt.where(experts < count, simt.maximum(_ordered(values.view(jnp.int32)), TAKEN + 1), TAKEN)
    chosen, peaks = [], []
    for _ in range(active):
        peaks.append(simt.warp_max(keys.reduce(lax.max, 0)))
        chosen.append(0 - simt.warp_max(simt.where(keys.equals(peaks[-1]), 0 - experts, TAKEN).reduce(lax.max, 0)))
        keys = simt.where(experts.equals(chosen[-1]), TAKEN, keys)
    return simt.stack(chosen), _ordered(simt.stack(peaks)).view(jnp.float32)


def _scored(choose: Callable[[Registers], Registers], experts: Registers, scale: float) -> Chooser:
    """DeepSeek's weights, for the experts that `choose` picks from a lane's scores."""

    def chooser(logits: Registers) -> tuple[Registers, Registers]:
        scores = simt.square_root(_softplus(logits))
        chosen = choose(scores)
        # Scores are not negative, so their bits compare as they do.
        mine = simt.where(chosen[:, None].equals(experts), scores.view(jnp.int32) & 0x7FFFFFFF, 0)
        weights = simt.warp_max(mine.reduce(lax.max, 1)).view(jnp.float32)
        return chosen, weights * (scale * simt.reciprocal(weights.sum(0) + 1e-20))

    return chooser


def _job(logits: Partial, active: int, prepare: Callable[..., Chooser], *operands: Array) -> simt.Job:
    """`prepare(token, experts, *refs of operands)` starts its loads before the logits', so that they overlap."""
    tokens, count = logits.tokens, logits.shape[-1]

    def body(block: Array, logits: Partial, *refs: Any) -> None:
        *operands_gmem, chosen_gmem, weights_gmem = refs
        me = simt.thread()
        wanted, lane = me.warp + block * WARPS, me.id & (LANES - 1)
        token, experts = simt.minimum(wanted, tokens - 1), lane + np.arange(0, count, LANES)
        choose = prepare(token, experts, *operands_gmem)
        chosen, weights = choose(logits.load(token, simt.minimum(experts, count - 1))[:, 0])
        for ref, values in ((chosen_gmem, chosen), (weights_gmem, weights)):
            simt.store(ref, token, 0, values[:, None], np.arange(active), mask=lane.equals(0) & (wanted < tokens))

    out = tuple(jax.ShapeDtypeStruct((tokens, active), dtype) for dtype in (jnp.int32, jnp.float32))
    return simt.Job("route", pl.cdiv(tokens, WARPS), body, (logits, *operands), out)


def _run(logits: Partial, *jobs: simt.Job) -> Any:
    return tuple(out.reshape(*logits.shape[:-1], -1) for outs in simt.run(*jobs) for out in outs)


def by_score(logits: Partial, bias: Array, active: int, scale: float) -> tuple[Array, Array]:
    def prepare(_: Registers, experts: Registers, bias_gmem: jax.Ref) -> Chooser:
        offsets = simt.load(bias_gmem, 0, simt.minimum(experts, bias.size - 1))[:, 0]
        return _scored(lambda scores: _best(scores + offsets, experts, bias.size, active)[0], experts, scale)

    return _run(logits, _job(logits, active, prepare, bias[None])._replace(overlaps=False))


def by_token(logits: Partial, table: Array, tokens: Array, scale: float) -> tuple[Array, Array]:
    vocab, active = table.shape

    def prepare(token: Registers, experts: Registers, table_gmem: jax.Ref, tokens_gmem: jax.Ref) -> Chooser:
        row = simt.minimum(simt.maximum(simt.load(tokens_gmem, 0, token)[0], 0), vocab - 1)  # padding can be anything
        chosen = simt.load(table_gmem, row, 0, np.arange(active))[:, 0]
        return _scored(lambda _: chosen, experts, scale)

    return _run(logits, _job(logits, active, prepare, table, tokens.reshape(1, -1))._replace(overlaps=False))


def by_softmax(logits: Partial, active: int, *beside: simt.Job) -> Any:
    """The outputs of the other jobs follow the routes."""

    def choose(experts: Registers, values: Registers) -> tuple[Registers, Registers]:
        chosen, best = _best(values, experts, logits.shape[-1], active)
        weights = simt.apply(jnp.exp, best - best[0])
        return chosen, weights * simt.reciprocal(weights.sum(0))

    return _run(logits, _job(logits, active, lambda _, experts: functools.partial(choose, experts)), *beside)
