"""How likely some continuations are."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from converters import Ds4jaxError
from ds4jax.api.run import Run
from ds4jax.messages import Finished, Report, Request, Scores, shared_boundaries
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.loading import LoadedModel


class Score(NamedTuple):
    logprob: float
    greedy: bool  # each token was the likeliest, or tied for that


@dataclasses.dataclass
class _Total:
    logprob: float = 0.0
    greedy: bool = True
    finished: Finished | None = None

    def hear(self, report: Report) -> None:
        if isinstance(report, Scores):
            self.logprob += sum(token.logprob or 0.0 for token in report.tokens)
            self.greedy &= all(token.logprob == token.top[0][1] for token in report.tokens)
        elif isinstance(report, Finished):
            self.finished = report


def score(model: LoadedModel, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Score]:
    """The pairs have been checked. They are taken in the order of their tokens, so a snapshot is soon done with."""
    order, totals = sorted(range(len(pairs)), key=pairs.__getitem__), [_Total() for _ in pairs]
    shared, requests = shared_boundaries([context for context, _ in pairs]), []
    for index in order:
        context, continuation = pairs[index]
        options = {"top_logprobs": 1, "scored_from": len(context), "continued": False}
        requests.append((Request(context + continuation, 0, shared[index], **options), totals[index].hear))  # type: ignore[arg-type]
    run = Run(model, requests)
    with waiting("scoring") as wait:
        for place, index in enumerate(wait.each(order)):
            run.read(place, lambda own=totals[index]: own.finished)  # type: ignore[misc]
            if (finished := totals[index].finished) and finished.error:
                run.close()
                raise Ds4jaxError(f"pairs[{index}]: {finished.error}")
    return [Score(total.logprob, total.greedy) for total in totals]
