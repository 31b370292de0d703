"""What a scheduler shows of its model."""

import contextlib
import time
from typing import Any

import jax
import numpy as np

from ds4jax.experts.pool import Pool
from ds4jax.messages import IN_RAM, ON_DEVICE, ON_DISK
from ds4jax.runtime.loading import LoadedModel
from ds4jax.scheduler.prefix_cache import PrefixCache

REFRESH_SECONDS = 0.9


class ExpertMetrics:
    """Where streamed experts are, and were found. `refresh` waits for the device; any thread may read."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self.uses, self.watched = model, dict[str, int](), False
        self.tiers = np.full((len(model.files.expert_layouts), model.files.config["expert_count"]), ON_DEVICE, np.uint8)
        self.at_work: list[int] = []
        self.refresh()

    @property
    def due(self) -> bool:
        """While there is work, only if somebody is looking."""
        changes = self._model.plan.streaming or self._model.device.platform == "cpu"
        return self.watched and changes and time.monotonic() > self._refreshed + REFRESH_SECONDS

    def refresh(self) -> None:
        self.watched, self._refreshed = False, time.monotonic()
        if traffic := self._model.traffic():
            self.uses = {"pool": traffic.from_pool, "ram": traffic.from_ram, "disk": traffic.from_disk}
            tiers = np.full_like(self.tiers, ON_DISK)
            for in_ram, on_device in self._model.pipeline.survey(Pool.holdings):
                tiers[*in_ram.T], tiers[*on_device.T] = IN_RAM, ON_DEVICE
            self.tiers = tiers
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # of a step that failed, and was blamed for it
            chosen = self._chosen().items()
            self.at_work = [layer * self.tiers.shape[1] + expert for layer, own in chosen for expert in own.tolist()]

    def _chosen(self) -> dict[int, Any]:
        """In each layer, as many experts as a token takes: the busiest of late if they stream, or else a token's."""
        pipeline, active = self._model.pipeline, self._model.files.config["expert_used_count"]

        def busiest(pool: Pool) -> dict[int, Any]:
            if not pool.cache:
                return {}
            return dict(zip(pool.layers, np.argsort(-np.array(pool.directory.uses)[0])[:, :active], strict=True))

        parts = [stage.layers.chosen.copy() for stage in pipeline.stages.values()]
        parts += pipeline.survey(busiest) if self._model.plan.streaming else []
        return {layer: own for part in parts for layer, own in part.items()}


def memory_bytes(model: LoadedModel, cache: PrefixCache) -> dict[str, dict[str, int]]:
    """By tier (gpu, if there is one; ram; disk), then by use."""
    plan, cached = model.plan, {name: tier.used_bytes for name, tier in cache.tiers.items()}
    device = {
        "dense weights": plan.dense_bytes,
        "expert pool": plan.pool_bytes,
        "contexts": plan.state_bytes,
        "scratch": plan.scratch_bytes,
    }
    ram = {"expert cache": plan.host_bytes, "prefix cache": cached["ram"]}
    on_disk = plan.streaming and any(pool.host_slots < pool.keys for pool in plan.pools)
    sizes = {"gpu": device, "ram": ram} if model.device.platform == "gpu" else {"ram": device | ram}
    return sizes | {"disk": {"experts": plan.expert_bytes * on_disk, "prefix cache": cached.get("disk", 0)}}
