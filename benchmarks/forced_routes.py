"""Redirecting a synthetic model's routes, so that each tier serves a chosen share of them.

Random weights choose experts almost evenly. A table for each layer sends some of those choices to a few *hot* experts,
which the pool then keeps, and the rest to *cold* ones, of which a chosen share is not in RAM. The guess at the next
layer goes through the same table, so it is as good as it was. The table is data: changing it compiles nothing.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

import ds4jax
from benchmarks.slots import overwrite
from ds4jax.experts.pool import Layer, Pool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForcedPool(Pool):
    table: Int32[Array, "rows experts"] | None = None  # a cold expert; or −1 − g, for the group g of hot ones

    def _redirected(self, layer: Layer, chosen: Int32[Array, "tokens active"]) -> Int32[Array, "tokens active"]:
        """Each of a token's choices has its own expert in a hot group, so that no two of them meet there."""
        # XLA would fuse two look-ups in one table, and a guess would then wait for a later choice.
        table, chosen = lax.optimization_barrier((self.table, chosen))
        target, active = table[layer.row, chosen], chosen.shape[1]  # type: ignore[index]
        return jnp.where(chosen < 0, -1, jnp.where(target < 0, (-1 - target) * active + jnp.arange(active), target))

    def prefetch(self, layer: Layer, guess: Int32[Array, "tokens active"], valid: Array, tally: Array) -> Pool:
        return super().prefetch(layer, self._redirected(layer, guess), valid, tally)

    def run(self, layer: Layer, x: Float[Array, "tokens embed"], chosen: Array, limit: float) -> tuple[Pool, Array]:
        return super().run(layer, x, self._redirected(layer, chosen), limit)


def allow_forcing(engine: ds4jax.Engine) -> None:
    """Before anything is compiled. The routes stay as they are until `force`."""
    (stage,) = engine.loaded.pipeline.stages.values()
    for index, pool in enumerate(stage.pools):
        table = np.tile(np.arange(pool.experts, dtype=np.int32), (len(pool.layers), 1))
        stage.pools[index] = ForcedPool(**vars(pool), table=jax.device_put(table, stage.device))
    stage.start_afresh(None)


def force(
    engine: ds4jax.Engine, hot_share: float, *, disk_share: float | None = None, groups: int = 1, seed: int = 0
) -> None:
    """`disk_share` is of the cold choices, and by default as RAM's size makes it. The fewer `groups` of hot experts,
    the more of them neighbouring tokens share. Another `seed` gives other cold experts.
    """
    rng, first_cold = np.random.default_rng(seed), groups * engine.loaded.files.config["expert_used_count"]
    for pool in engine.pools:
        assert isinstance(pool, ForcedPool) and pool.table is not None
        in_ram, table = pool.holdings()[0], np.empty(pool.table.shape, np.int32)
        for row, layer in enumerate(pool.layers):
            cold = np.arange(first_cold, pool.experts)
            if disk_share is not None:
                held = np.isin(cold, in_ram[in_ram[:, 0] == layer, 1])
                cold = np.append(cold[held], cold[~held][: round(held.sum() * disk_share / max(1e-6, 1 - disk_share))])
            hot = round(hot_share * pool.experts * (row + 1)) - round(hot_share * pool.experts * row)
            targets = -1 - np.arange(hot) % groups, np.resize(rng.permutation(cold), pool.experts - hot)
            table[row] = rng.permutation(np.concatenate(targets))
        overwrite(pool.table, table)
