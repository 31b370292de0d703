import itertools

import numpy as np
import pytest

from ds4jax.runtime.drafters.base import Draft
from ds4jax.runtime.drafters.lookup import LookupDrafter
from ds4jax.runtime.drafters.pacing import Pacer


@pytest.fixture
def oracle(monkeypatch):
    """Random weights defeat every drafter. This one knows a plain answer, and spoils one draft a pass, in turn."""

    def install(plain, size, kind=LookupDrafter, right=(7, 0, 3, 1, 6, 2, 5, 4), paced=False):
        text, turns = np.array(plain.prompt_tokens + plain.tokens + [0] * size, np.int32), itertools.cycle(right)

        def propose(self, history, sampler, limit):
            if (count := next(turns)) is None:
                return None
            tokens = text[None, len(history) - 1 :][:, :size].copy()
            tokens[0, 1 + count : 2 + count] ^= 1
            return Draft(tokens, np.array([1 + limit], np.int32))

        monkeypatch.setattr(kind, "propose", propose)
        if not paced:
            monkeypatch.setattr(Pacer, "limit", lambda self, most: most)

    return install
