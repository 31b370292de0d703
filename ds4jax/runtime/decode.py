"""The decode loop. A step feeds each sequence its latest token and any drafts, and draws a token after each of them.

A draft is kept only if it is the very token drawn, so drafts change neither the distribution nor the text that a seed
gives. Those that are not kept are undone by leaving the position behind them: see `MAX_ROLLBACK`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from ds4jax.models.base import Batch, LayerCache, TableLine
from ds4jax.runtime import steps
from ds4jax.runtime.drafters.base import Drafter
from ds4jax.runtime.drafters.pacing import PATIENCE, PROBE_PERIOD, Costs, Pacing
from ds4jax.runtime.positions import Anchor, anchored
from ds4jax.runtime.sampler import BARRED, KEY_KIND, Logprobs, SamplingState, key_chain, logprobs_of, sample

NOT_FINITE, MASK_LATE = 1, 2  # faults, after which a sequence's state cannot be used


class Sequences(NamedTuple):
    """What the device knows of each, beside its caches."""

    tokens: Int32[Array, "*batch size"]  # to be fed next: the latest, and then drafts
    length: Int32[Array, "*batch"]  # of those
    position: Int32[Array, "*batch"]
    remaining: Int32[Array, "*batch"]  # tokens to draw. It halts by itself, so its state never passes its answer's end.
    ends: Bool[Array, "*batch vocab"]  # tokens that halt it
    masked: Bool[Array, "*batch"]  # by a grammar
    scored: Bool[Array, "*batch"]  # with log-probabilities
    min_p: Float32[Array, "*batch"]  # of a draft
    forced: Float32[Array, "*batch"]  # for benchmarks: the chance that a draft counts as right; negative if it must be
    sampling: SamplingState
    pacing: Pacing
    anchor: Anchor | None = None  # if the model takes images


class Step(NamedTuple):
    """What the host is told of one."""

    tokens: Int32[Array, "batch width"]
    length: Int32[Array, " batch"]  # of those
    logprobs: Logprobs
    drafted: Int32[Array, " batch"]
    fault: Int32[Array, " batch"]
    next_tokens: Int32[Array, "batch size"]
    next_length: Int32[Array, " batch"]
    wide: Bool[Array, " batch"]  # whether it wants steps with room for drafts


class Shape(NamedTuple):
    """All that a program of the loop is compiled for."""

    width: int  # 1, or `size`
    size: int  # the most tokens that a sequence may have in a step
    patience: int  # steps with no draft for which a wide step is better than a change of program
    costs: Costs


class Loop(NamedTuple):
    """What a step changes, beside the model's caches."""

    sequences: Sequences
    cache: LayerCache  # the drafter's
    pools: steps.Pools = ()  # likewise, if its experts are streamed


class Members(NamedTuple):
    slots: Int32[Array, " batch"] | None
    present: Bool[Array, " batch"]


def take(loop: Loop, members: Members) -> Loop:
    if members.slots is None:
        return loop
    return loop._replace(sequences=jax.tree.map(lambda x: x[members.slots], loop.sequences))


def put(loop: Loop, members: Members, own: Loop) -> Loop:
    """The reverse of `take`."""
    if members.slots is None:
        return own
    return own._replace(sequences=jax.tree.map(lambda x, y: x.at[members.slots].set(y), loop.sequences, own.sequences))


def next_batch(sequences: Sequences, members: Members, width: int) -> Batch:
    active = members.present & (sequences.remaining > 0)
    lengths = jnp.minimum(sequences.length, width) * active
    batch = Batch(sequences.tokens[:, :width], sequences.position * active, lengths, members.slots)
    return anchored(batch, sequences.anchor)


def _at(x: Array, index: Int32[Array, " batch"]) -> Array:
    """`x[i, index[i]]`, in a form that XLA can fuse."""
    chosen = jnp.expand_dims(jnp.arange(x.shape[1]) == index[:, None], range(2, x.ndim))
    return jnp.where(chosen, x, jnp.zeros((), x.dtype)).max(1)


def _draw(
    sequences: Sequences, batch: Batch, logits: Array, masks: Int32[Array, "batch width words"], draws: Array
) -> Int32[Array, "batch width"]:
    places, ids, drafts = jnp.arange(logits.shape[1]), jnp.arange(logits.shape[2]), batch.tokens[:, 1:]
    allowed = ~sequences.masked[:, None, None] | (jnp.repeat(masks, 32, axis=2)[..., : ids.size] >> ids % 32 & 1 > 0)
    assumed = jnp.where(places[1:] <= places[:, None], drafts[:, None], -1)
    tokens = sample(sequences.sampling, logits + jnp.where(allowed, 0, BARRED), assumed, draws, batch.lengths > 0)
    if not drafts.size:
        return tokens
    chances = jax.vmap(jax.vmap(lambda key: jax.random.uniform(jax.random.wrap_key_data(key, impl=KEY_KIND))))(draws)
    forced = (chances[:, :-1] < sequences.forced[:, None]) & batch.valid[:, 1:]
    forced &= jnp.take_along_axis(allowed[:, :-1], drafts[..., None], axis=2)[..., 0]
    return tokens.at[:, :-1].set(jnp.where(forced, drafts, tokens[:, :-1]))


def _propose(drafter: Drafter, loop: Loop, slots: Array | None, active: Array, hit: Array, shape: Shape) -> Loop:
    sequences, most = loop.sequences, shape.size - 1
    pacing, sampling, forced = sequences.pacing, sequences.sampling, sequences.forced >= 0
    best = jnp.where(forced, most, pacing.best_count(shape.costs, drafter.cost, active, most))
    awake = forced | hit | (pacing.idle < PATIENCE) | (sequences.position % PROBE_PERIOD == 0) | (drafter.cost == 0)
    wanted = jnp.clip(jnp.maximum(best, 1), 0, sequences.remaining - 1) * (active & awake)
    draws = key_chain(sampling.key, most)[1]

    def choose(logits: Array, drafts: Array, index: Array) -> Array:
        logits = jnp.pad(logits, ((0, 0), (0, sequences.ends.shape[1] - logits.shape[1])), constant_values=BARRED)
        return sample(sampling, logits[:, None], drafts[:, None], draws[:, index][:, None], active)[:, 0]

    batch = anchored(Batch(sequences.tokens[:, :1], sequences.position * active, wanted, slots), sequences.anchor)
    min_p = jnp.where(forced, 0, sequences.min_p)
    drafter = dataclasses.replace(drafter, pools=loop.pools) if loop.pools else drafter  # type: ignore[type-var]
    cache, drafts, counts, confidences, pools = drafter.propose(loop.cache, batch, choose, min_p, most)
    if confidences is not None:  # the block has been paid for
        best = jnp.where(forced, most, pacing.best_count(shape.costs, 0, active, most, confidences))
        counts = jnp.clip(sequences.remaining - 1, 0, counts)
    checked, tokens = jnp.minimum(counts, best), sequences.tokens
    tokens = tokens.at[:, 1 : 1 + most].set(jnp.where(jnp.arange(most) < checked[:, None], drafts, 0))
    idle = jnp.where(checked > 0, 0, jnp.minimum(pacing.idle + 1, PATIENCE))
    pacing = pacing._replace(idle=idle, guess=jnp.where(counts > 0, drafts[:, 0], -1))
    return Loop(sequences._replace(tokens=tokens, length=1 + checked, pacing=pacing), cache, pools)


@jax.named_scope("conclude")
def conclude(
    drafter: Drafter | None,
    loop: Loop,
    batch: Batch,
    logits: Float32[Array, "batch width vocab"],
    taps: Sequence[Any],
    masks: Int32[Array, "batch width words"],
    in_time: Bool[Array, ""],
    shape: Shape,
) -> tuple[Loop, Step]:
    """All of a step that follows the model: mask, sample, accept, roll back, score, halt, and draft again."""
    (old, cache, pools), stepped, drafted = loop, batch.lengths > 0, jnp.maximum(batch.lengths - 1, 0)
    keys, draws = key_chain(old.sampling.key, shape.width)
    tokens, finite = _draw(old, batch, logits, masks, draws), jnp.isfinite(logits).all(2)
    ended = jnp.take_along_axis(old.ends, tokens, axis=1, mode="clip")
    right = (finite & ~ended)[:, :-1] & batch.valid[:, 1:] & (tokens[:, :-1] == batch.tokens[:, 1:])
    accepted = jnp.pad(right, ((0, 0), (0, 1))).argmin(1)
    fault = stepped * jnp.where(old.masked & ~in_time, MASK_LATE, NOT_FINITE * ~_at(finite, accepted))
    count = jnp.where(stepped & (fault != MASK_LATE), accepted + (fault == 0), 0)

    score = jax.vmap(jax.vmap(logprobs_of))
    unscored = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(score, logits, tokens))
    logprobs = lax.cond((old.scored & stepped).any(), score, lambda *_: unscored, logits, tokens)

    kept = jnp.arange(shape.width) < count[:, None]
    counts = old.sampling.counts.at[jnp.arange(len(tokens))[:, None], tokens].add(kept, mode="drop")
    new = old._replace(
        tokens=old.tokens.at[:, 0].set(_at(tokens, accepted)),
        length=jnp.ones_like(old.length),
        position=old.position + count,
        remaining=jnp.where(_at(ended, accepted) | (fault > 0), 0, old.remaining - count),
        sampling=old.sampling._replace(key=_at(keys, accepted), counts=counts),
    )
    if drafter:
        cache = drafter.observe(cache, taps, batch._replace(lengths=count))
    if drafter and shape.size > 1:
        new = new._replace(pacing=old.pacing.record(drafted, accepted, tokens[:, 0]))
        hit, active = old.pacing.guess == tokens[:, 0], stepped & (new.remaining > 0)
        new, cache, pools = _propose(drafter, Loop(new, cache, pools), batch.slots, active, hit, shape)

    def if_stepped(after: Array, before: Array) -> Array:
        same = after is before or after is counts
        return after if same else jnp.where(jnp.expand_dims(stepped, range(1, after.ndim)), after, before)

    new = jax.tree.map(if_stepped, new, old)
    wide = (new.pacing.idle < shape.patience) & (new.remaining > 0) & (shape.size > 1)
    return Loop(new, cache, pools), Step(tokens, count, logprobs, drafted, fault, new.tokens, new.length, wide)


def run_loop(
    fixed: tuple[Any, steps.Pools, Drafter | None],
    carried: tuple[steps.Pools, steps.Caches, Loop],
    inputs: tuple[Members, Any, Int32[Array, "tables 2"] | None],
    *,
    shape: Shape,
    **manner: Any,
) -> tuple[tuple[steps.Pools, steps.Caches, Loop], Int32[Array, ""]]:
    """Takes a step, and more until every sequence has halted, the host says so, or the other width is wanted.

    The second input is a `Line` or a `FeederLine`, and the third a `TableLine`'s addresses. `manner` is `run_model`'s.
    """
    (flat, resident, drafter), (changing, caches, whole), (members, line, tables) = fixed, carried, inputs
    model, manner["taps"] = flat.module, drafter.taps if drafter else ()

    def take_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, number, changing, caches, loop = state
        batch = next_batch(loop.sequences, members, shape.width)
        asking = batch if tables is None else batch._replace(table_line=TableLine(tables, number))
        carry, taps, pools, caches = steps.run_model(model, changing or resident, caches, asking, **manner)
        logits = model.head(carry)
        masks, in_time, limit = line.receive(number, (loop.sequences.masked & (batch.lengths > 0)).any(), logits)
        loop, step = conclude(drafter, loop, batch, logits, taps, masks, in_time, shape)
        goes_on = (members.present & (loop.sequences.remaining > 0)).any() & (number >= 0) & (number + 1 < limit)
        goes_on &= (members.present & step.wide).any() == (shape.width > 1)
        return jnp.int32(goes_on), line.post(number, step, goes_on), pools if changing else (), caches, loop

    # The condition must launch something. In a command buffer, XLA lets an empty one overtake what it should wait for.
    start = jnp.int32(1), line.first, changing, caches, take(whole, members)
    _, count, changing, caches, loop = lax.while_loop(lambda state: state[0] > 0, take_step, start)
    return (changing, caches, put(whole, members, loop)), count
