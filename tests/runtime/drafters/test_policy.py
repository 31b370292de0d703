"""What is drafted, and how much of it."""

import numpy as np
import pytest

from ds4jax.runtime.drafters.lookup import MAX_MATCH, LookupDrafter, longest_match
from ds4jax.runtime.drafters.pacing import Pacer, assumed_costs

COSTS = [
    assumed_costs("gpu", streaming=False),
    assumed_costs("gpu", streaming=True),
    assumed_costs("cpu", streaming=False),
]


def test_the_match_is_the_longest_and_then_the_latest():
    rng = np.random.default_rng(0)
    for _ in range(200):
        text = rng.integers(0, rng.integers(1, 5), rng.integers(1, 50)).tolist()
        matches = [
            (length, place)
            for place in range(1, len(text))
            for length in range(1, min(place, MAX_MATCH) + 1)
            if text[place - length : place] == text[-length:]
        ]
        assert longest_match(np.array(text, np.int32)) == max(matches, default=(0, 0))


@pytest.mark.parametrize(
    ("text", "min_p", "want"),
    [
        ("abcdefg-abc", 0.5, "cdefg"),
        ("abcdefg-abc", 0.6, None),
        ("abcdefg-bc", 0.5, None),
        ("abcdefg-c", 0.0, "cdefg"),
        ("abcdefg", 0.0, None),
        ("ababab", 0.5, "babab"),
    ],
)
def test_lookup(text, min_p, want):
    draft = LookupDrafter(8, min_p).propose(np.array(list(text.encode()), np.int32), None, 4)
    assert want == (draft and bytes(draft.tokens[0, : draft.length[0]].tolist()).decode())


def speed(pacer, costs, right, tokens):
    """Relative to plain decoding, when each draft is right with this probability."""
    rng, made, spent = np.random.default_rng(0), 0, 0.0
    while made < tokens:
        asked = pacer.limit(7)
        accepted = int(np.cumprod(rng.random(asked) < right).sum())
        pacer.record(asked, accepted)
        made, spent = made + 1 + accepted, spent + 1 + (asked and costs.fixed + asked * costs.per_draft)
    return made / spent


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize("right", [0, 0.2, 0.4, 0.6])
def test_bad_drafts_cost_little(costs, right):
    assert speed(Pacer(costs), costs, right, 2000) > 0.95


@pytest.mark.parametrize("costs", COSTS)
def test_drafting_stops_when_the_text_changes_and_resumes_when_it_changes_back(costs):
    pacer = Pacer(costs)
    for _ in range(2):
        speed(pacer, costs, 1, 200)
        assert pacer.limit(7) == 7
        speed(pacer, costs, 0, 60)
        assert pacer.limit(7) <= 1
