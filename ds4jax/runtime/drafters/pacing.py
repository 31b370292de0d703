"""How many drafts are worth checking.

No clock is read. Steps of different sizes round differently, so a choice made by timing would let the machine's load
change the text that a seed gives.
"""

from typing import NamedTuple

HALF_LIFE_TOKENS = 32  # of the evidence; as it fades, a drafter that was given up on is tried again
PRIOR_HITS, PRIOR_MISSES = 1.9, 0.1


class Costs(NamedTuple):
    """What a step with drafts takes beyond a decode step, in decode steps."""

    fixed: float
    per_draft: float


def assumed_costs(platform: str, *, streaming: bool) -> Costs:
    """A draft brings experts of its own, which are most of a step unless they are resident on a GPU."""
    if streaming:
        return Costs(0.1, 0.6)
    return Costs(0.2, 0.15) if platform == "gpu" else Costs(0.5, 0.35)


class Pacer:
    """Takes each draft to be right with one probability, provided that those before it were."""

    def __init__(self, costs: Costs) -> None:
        self._costs, self._hits, self._misses = costs, 0.0, 0.0

    def record(self, asked: int, accepted: int) -> None:
        """Is told of every pass, with drafts or without."""
        fade = 0.5 ** ((1 + accepted) / HALF_LIFE_TOKENS)
        self._hits, self._misses = fade * self._hits + accepted, fade * self._misses + (accepted < asked)

    def limit(self, most: int) -> int:
        """The number of drafts, up to `most`, that promises the most tokens for their cost."""
        hits, misses = self._hits + PRIOR_HITS, self._misses + PRIOR_MISSES

        def speed(drafts: int) -> float:
            tokens = sum((hits / (hits + misses)) ** i for i in range(1 + drafts))
            return tokens / (1 + self._costs.fixed + drafts * self._costs.per_draft) if drafts else 1.0

        return max(range(1 + most), key=speed)
