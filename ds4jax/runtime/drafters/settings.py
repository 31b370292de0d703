"""The options of speculation, and the drafter that they lead to."""

from typing import NamedTuple

import jax

from ds4jax.checks import real, whole
from ds4jax.models.base import MAX_ROLLBACK
from ds4jax.runtime.drafters.base import Drafter
from ds4jax.runtime.drafters.head import HeadDrafter, LoadedHead
from ds4jax.runtime.drafters.lookup import LookupDrafter
from ds4jax.runtime.drafters.pacing import Costs, Pacer, assumed_costs
from ds4jax.runtime.drafters.passes import Speculation

MAX_SIZE = 1 + MAX_ROLLBACK
SIZE_WITH_HEAD = 4  # the default; without a head, speculation is off unless asked for
MIN_P = 0.5


class Settings(NamedTuple):
    size: int | None  # tokens in a pass, all but one of them drafts
    min_p: float

    def checked(self) -> "Settings":
        size = None if self.size is None else whole("spec", self.size, 0, MAX_SIZE)
        return Settings(size, real("spec_min_p", self.min_p, 0, 1))


def speculate(
    spec: int | None, spec_min_p: float, head: LoadedHead | None, device: jax.Device, *, streaming: bool
) -> Speculation | None:
    """For one answer. None if it is to be decoded plainly."""
    size, min_p = Settings(spec, spec_min_p).checked()
    if size is None:
        size = SIZE_WITH_HEAD if head else 0
    if size < 2:
        return None
    drafter: Drafter = HeadDrafter(head, size, min_p) if head else LookupDrafter(size, min_p)
    fixed, per_draft = assumed_costs(device.platform, streaming=streaming)
    return Speculation(drafter, Pacer(Costs(fixed, per_draft + drafter.cost)), size, device)
