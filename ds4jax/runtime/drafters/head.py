"""Drafts from a multi-token-prediction head."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ds4jax.experts.pool import Pool
from ds4jax.models.base import Batch, Footprint, LayerCache
from ds4jax.options import SPEC_WITH_HEAD
from ds4jax.runtime import programs, steps
from ds4jax.runtime.drafters.base import Choose, Proposal
from ds4jax.runtime.positions import anchor_of, anchored
from ds4jax.runtime.steps import Tap


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """Position p of its layer takes the model's output at p − 1, and token p. So its cache ends with the model's
    latest output, beside the layer's own state. All its experts are on the device.
    """

    layer: programs.Flat
    pool: Pool
    footprint: Callable[[int, int], Footprint] = dataclasses.field(metadata={"static": True})
    taps: tuple[Tap, ...] = dataclasses.field(metadata={"static": True})
    cost: float = dataclasses.field(metadata={"static": True})
    size = SPEC_WITH_HEAD

    def cache_shapes(self, batch: int, context: int) -> LayerCache:
        footprint = self.footprint(batch, context)
        (recurrent, kv), latest = footprint.state[0], steps.carry_shapes(footprint.carry, (batch, 1))
        return LayerCache((recurrent, latest), kv)

    def observe(self, cache: LayerCache, taps: Sequence[Any], batch: Batch) -> LayerCache:
        (recurrent, latest), sequences = cache.recurrent, jnp.arange(len(batch.tokens))
        joined = jax.tree.map(lambda old, new: jnp.concatenate([old[batch.rows], new], axis=1), latest, taps[0])
        earlier = jax.tree.map(lambda x: x[:, :-1], joined)
        recurrent, kv = self.layer.module.remember(earlier, LayerCache(recurrent, cache.kv), batch)
        latest = jax.tree.map(lambda old, x: old.at[batch.rows, 0].set(x[sequences, batch.lengths]), latest, joined)
        return LayerCache((recurrent, latest), kv)

    def propose(self, cache: LayerCache, batch: Batch, choose: Choose, min_p: Array, most: int) -> Proposal:
        """It draws with the model's own noise, so a head that agrees with the model is right at any temperature."""
        (recurrent, latest), module = cache.recurrent, self.layer.module

        def goes_on(loop: tuple[Any, ...]) -> Array:
            index, counts, *_ = loop
            return (counts == index) & (index < batch.lengths)

        def draft(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            (index, counts, tokens, drafts, carry, own), going = loop, goes_on(loop)
            step = batch._replace(tokens=tokens, starts=batch.starts + index, lengths=going.astype(jnp.int32))
            _, own, carry, _ = steps.run_block(
                module, self.pool, own, carry, anchored(step, anchor_of(batch)), self.pool.layer(0)
            )
            logits = module.head(carry)[:, 0]
            sure = going & (jax.nn.softmax(logits).max(1) >= min_p)
            token = choose(logits, drafts, index)
            return index + 1, counts + sure, token[:, None], drafts.at[:, index].set(token), carry, own

        drafts, carry = jnp.full((len(batch.tokens), most), -1), jax.tree.map(lambda x: x[batch.rows], latest)
        start = 0, 0 * batch.lengths, batch.tokens, drafts, carry, LayerCache(recurrent, cache.kv)
        _, counts, _, drafts, _, own = lax.while_loop(lambda loop: goes_on(loop).any(), draft, start)
        return Proposal(LayerCache((own.recurrent, latest), own.kv), drafts, counts)
