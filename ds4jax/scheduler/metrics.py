"""What the scheduler shows of itself."""

import dataclasses
import time

import numpy as np

from ds4jax.api.engine import Engine
from ds4jax.messages import IN_RAM, ON_DEVICE, ON_DISK, Status
from ds4jax.scheduler.prefix_cache import PrefixCache

REFRESH_SECONDS = 0.9


@dataclasses.dataclass
class Counts:
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    decoded_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


class Watch:
    """Only the scheduler's thread may `refresh`, which waits for the device. Any may read."""

    def __init__(self, engine: Engine, cache: PrefixCache) -> None:
        self._engine, self._cache, self.counts = engine, cache, Counts()
        self._shape = len(engine._files.expert_layouts), engine._files.config["expert_count"]
        self._uses: dict[str, int] = {}
        self.expert_map = np.full(self._shape, ON_DEVICE, np.uint8)
        self._asked, self._refreshed = False, 0.0
        self.refresh(idle=True)

    def refresh(self, *, idle: bool) -> None:
        """While there is work, only if somebody is looking."""
        due = idle or (self._asked and time.monotonic() > self._refreshed + REFRESH_SECONDS)
        if not due or not (traffic := self._engine.traffic):
            return
        self._asked, self._refreshed = False, time.monotonic()
        self._uses = {"pool": traffic.from_pool, "ram": traffic.from_ram, "disk": traffic.from_disk}
        tiers = np.full(self._shape, ON_DISK, np.uint8)
        for in_ram, on_device in self._engine._runner.holdings():
            tiers[*in_ram.T], tiers[*on_device.T] = IN_RAM, ON_DEVICE
        self.expert_map = tiers

    def ask(self) -> None:
        """Somebody is looking."""
        self._asked = True

    def _memory_bytes(self) -> dict[str, dict[str, int]]:
        plan, tiers = self._engine._plan, self._cache.tiers
        device = {
            "dense weights": plan.dense_bytes,
            "expert pool": plan.pool_bytes,
            "contexts": plan.state_bytes,
            "scratch": plan.scratch_bytes,
        }
        ram = {"expert cache": plan.host_bytes, "prefix cache": tiers["ram"].used_bytes}
        disk = {
            "experts": plan.expert_bytes * any(pool.calls_back for pool in self._engine.pools),
            "prefix cache": tiers["disk"].used_bytes if "disk" in tiers else 0,
        }
        sizes = {"gpu": device, "ram": ram} if self._engine._device.platform == "gpu" else {"ram": device | ram}
        return sizes | {"disk": disk}

    def status(self, *, healthy: bool, running: int, waiting: int) -> Status:
        counts = dataclasses.asdict(self.counts)
        return Status(healthy, running, waiting, memory_bytes=self._memory_bytes(), expert_uses=self._uses, **counts)
