"""The latest that workers have shown of themselves."""

import collections
import dataclasses
from typing import Any

import numpy as np

from ds4jax.messages import Status

COUNTS = ("prefilled_tokens", "cached_tokens", "decoded_tokens", "prefill_seconds", "decode_seconds")


class Gauges:
    """One thread writes, and any may read."""

    def __init__(self) -> None:
        self.status = self._earlier = Status(False, 0, 0, 0, 0, 0, 0.0, 0.0, {}, {})
        self.expert_map = np.zeros((0, 0), np.uint8)

    def show_experts(self, rows: list[str]) -> None:
        self.expert_map = np.array([np.frombuffer(row.encode(), np.uint8) - ord("0") for row in rows], np.uint8)

    def show(self, fields: dict[str, Any]) -> None:
        """Counts go on from those of earlier workers."""
        counts = {name: getattr(self._earlier, name) + fields[name] for name in COUNTS}
        uses = collections.Counter(self._earlier.expert_uses)
        uses.update(fields["expert_uses"])
        self.status = dataclasses.replace(
            self._earlier, **counts, memory_bytes=fields["memory_bytes"], expert_uses=dict(uses)
        )

    def note_restart(self) -> None:
        self.status = self._earlier = dataclasses.replace(self.status, restarts=self.status.restarts + 1)
