"""Running a model below the public surface."""

import numpy as np

from ds4jax.messages import Finished
from ds4jax.models.base import Batch, Embeddings


def answers(scheduler, *requests):
    """Runs the requests together. Returns each one's sequence, and its reports but the last."""
    reports = [[] for _ in requests]
    sequences = [scheduler.sequence(request, own.append) for request, own in zip(requests, reports, strict=True)]
    scheduler.waiting.extend(sequences)
    while not scheduler.idle:
        scheduler.step()
    for last in map(list.pop, reports):
        assert isinstance(last, Finished) and last.reason == "length", last
    return list(zip(sequences, reports, strict=True))


def batch_of(tokens, start, width):
    """Of one sequence."""
    return Batch(np.pad(np.int32([tokens]), ((0, 0), (0, width - len(tokens)))), *np.int32([[start], [len(tokens)]]))


def read_prompt(engine, tokens, cuts, positions, embeddings, width):
    """The logits after each token, at rotary positions of its own; fed in parts, each padded to `width`.

    `embeddings` has a row for each token, which is NaN for those that keep the table's.
    """
    pipeline, caches, logits = engine.loaded.pipeline, engine.loaded.blank_caches(1), []
    history = np.pad(positions, ((3, width), (0, 0))).astype(np.int32)[None]
    values = np.pad(embeddings, ((0, width), (0, 0))).astype(np.float32)[None]
    for part in np.split(np.arange(len(tokens)), cuts):
        first, own = part[0], values[:, part[0] :][:, :width]
        batch = batch_of(np.take(tokens, part), first, width)._replace(
            rope_positions=history[:, 3 + first :][:, :width],
            earlier_rope_positions=history[:, first : first + 3],
            embeddings=Embeddings(own, ~np.isnan(own[..., 0])),
        )
        logits.append(np.asarray(pipeline.decode(caches, batch, ())[0])[0, : len(part)])
    return np.concatenate(logits)
