"""Sampling by the book, with none of the scheduler's or the decode loop's parts."""

import jax
import numpy as np


def shares(logits, params):
    weights = np.exp((logits - logits.max()).astype(np.float64) / params.temperature)
    order = np.argsort(-weights)[: params.top_k or None]
    order = order[: np.searchsorted(np.cumsum(weights[order]) / weights[order].sum(), params.top_p) + 1]
    kept = np.where(np.isin(np.arange(len(weights)), order) & (weights >= params.min_p), weights, 0)
    return kept / kept.sum()


def alone(engine, prompt, count, params, seed=0):
    """The answer's tokens, from a session's logits."""
    session, key, answer = engine.session(), jax.random.key(seed), []
    while len(answer) < count and not engine.tokenizer.stops & {*answer}:
        logits = np.array(session.decode(answer[-1]) if answer else session.prefill(prompt))
        counts, seen = np.bincount(np.array(answer, int), minlength=len(logits)), list({*prompt, *answer})
        logits[seen] *= params.repetition_penalty ** -np.sign(logits[seen])
        logits = logits - params.presence_penalty * (counts > 0) - params.frequency_penalty * counts
        key, draw = jax.random.split(key)
        if params.temperature:
            with np.errstate(divide="ignore"):
                logits = np.log(shares(logits, params)) + jax.random.gumbel(draw, logits.shape)
        answer.append(int(logits.argmax()))
    return answer
