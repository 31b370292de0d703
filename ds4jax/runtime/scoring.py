"""The log-probabilities of given tokens, from a chunk's output. The logits stay on the last stage's device."""

from collections.abc import Sequence

import jax
import numpy as np

from ds4jax.messages import MAX_TOP_LOGPROBS
from ds4jax.models.base import places
from ds4jax.runtime import programs
from ds4jax.runtime.loading import LoadedModel
from ds4jax.runtime.sampler import Logprobs, logprobs_of
from ds4jax.runtime.steps import Carry

# Positions whose logits exist at once. The plan has room for a decode step's, which are as many; and one program of the
# head serves every size of chunk.
ROWS = 32
_RECORD = np.dtype([("chosen", "f4"), ("top_tokens", "i4", MAX_TOP_LOGPROBS), ("top", "f4", MAX_TOP_LOGPROBS)])

_window = jax.jit(lambda carry, first: places(carry, first, ROWS))
_logprobs = programs.program(lambda logits, targets: jax.vmap(logprobs_of)(logits[0], targets))


def score(model: LoadedModel, carry: Carry | None, first: int, targets: Sequence[int]) -> Logprobs:
    """`targets` follow the chunk's tokens from `first` on. Every process gets the result, on the host."""
    records, stage = np.empty(len(targets) if model.pipeline.last else 0, _RECORD), model.pipeline.last
    with model.peers.together():
        for start in range(0, len(records), ROWS):
            assert stage
            own, logits = records[start : start + ROWS], stage.logits(_window(carry, first + start), 0, ROWS)
            found = jax.device_get(_logprobs(logits, np.resize(np.int32(targets[start : start + ROWS]), ROWS)))  # type: ignore[arg-type]
            for name, values in found._asdict().items():
                own[name] = values[: len(own)]
        records = np.frombuffer(b"".join(model.peers.gather_bytes(records.tobytes())), _RECORD)
    return Logprobs(*(records[name] for name in Logprobs._fields))  # type: ignore[arg-type]
