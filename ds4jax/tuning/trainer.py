"""Training a model's adapters with AdamW."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float32

from converters import Ds4jaxError, ModelFiles
from ds4jax.experts.mixture import PASSING_BYTES
from ds4jax.models.base import Compute, Model
from ds4jax.models.lora import chosen_names
from ds4jax.options import TuneOptions
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.edits import matrix_shapes_in
from ds4jax.runtime.steps import Pools
from ds4jax.runtime.weights import footprint_of
from ds4jax.tuning.chats import Example
from ds4jax.tuning.forward import group_size
from ds4jax.tuning.losses import HEAD_TOKENS, LEAST_WIDTH, passes, summed_loss

WARM_UP_SHARE, LAST_RATE_SHARE, MAX_GRADIENT_NORM = 0.05, 0.1, 1.0
MAX_HELD_OUT = 256  # chats, which are all scored at every save
COPIES = 8  # of the adapters: themselves, gradients, moments and updates

type Vector = Float32[Array, " parameters"]


@dataclasses.dataclass(frozen=True)
class Course:
    """Which chats each step takes. It follows from the options alone, so a run can resume at any step."""

    chats: int
    options: TuneOptions

    @functools.cached_property
    def _split(self) -> list[np.ndarray]:
        held = min(math.ceil(self.options.holdout * self.chats), MAX_HELD_OUT, self.chats - 1)
        return np.split(np.random.default_rng(self.options.seed).permutation(self.chats), [held])

    @property
    def held_out(self) -> list[int]:
        return self._split[0].tolist()

    @property
    def batch(self) -> int:
        return min(self.options.batch, len(self._split[1]))

    @property
    def _epoch_steps(self) -> int:
        return math.ceil(len(self._split[1]) / self.batch)

    @property
    def steps(self) -> int:
        return self.options.steps or math.ceil(self.options.epochs * self._epoch_steps)

    def chats_of(self, step: int) -> list[int]:
        epoch, place = divmod(step, self._epoch_steps)
        order = np.random.default_rng([self.options.seed, 1 + epoch]).permutation(self._split[1])
        return order[place * self.batch :][: self.batch].tolist()


def training_bytes(files: ModelFiles, tokens: int, options: TuneOptions) -> int:
    """An estimate of the device memory that a pass of so many tokens takes, beside the weights and the pools."""
    rows, layers = max(1, min(options.batch, tokens // LEAST_WIDTH)), len(files.expert_layouts)
    footprint = footprint_of(files, Compute("reference", "float32"), rows, tokens // rows)
    carry = tokens * footprint.carry_bytes
    group, shapes = group_size(layers, carry), matrix_shapes_in(files)
    kept = (math.ceil(layers / group) + group) * carry + layers * 4 * tokens * files.config["embedding_length"]
    passing = min(PASSING_BYTES, files.config["expert_count"] * files.expert_layouts[0].record_bytes)
    scratch = tokens * footprint.scratch_bytes_per_token
    block = scratch + max(scratch, passing)  # beside its values: their cotangents, or the passing experts
    head = 4 * 4 * HEAD_TOKENS * files.config["vocab_size"]
    adapters = 4 * options.rank * sum(sum(shapes[name]) for name in chosen_names([*shapes], options.patterns))
    return kept + footprint.state_bytes + max(block, head) + COPIES * adapters


class Trainer:
    """It takes gradients outside `jax.jit`, so that layers of one kind share their programs, as they do in prefill."""

    def __init__(self, model: Model, course: Course, context: int) -> None:
        self._course, self._context, rate = course, context, course.options.learning_rate
        parts: Any = nnx.split(model, nnx.LoRAParam, ...)
        self._graph, adapters, self._frozen = parts
        vector, unravel = ravel_pytree(adapters)
        # Where the updates will be, or the second step would compile everything again.
        self._vector, self._unravel = (
            jax.device_put(vector, jax.tree.leaves(self._frozen)[0].sharding),
            jax.jit(unravel),
        )
        warm_up = math.ceil(WARM_UP_SHARE * course.steps)
        first, last = rate / (1 + warm_up), LAST_RATE_SHARE * rate
        rates = optax.warmup_cosine_decay_schedule(first, rate, warm_up, max(course.steps, 1 + warm_up), last)
        optimiser = optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.adamw(rates, weight_decay=0))
        self._state = optimiser.init(self._vector)

        @jax.jit
        def update(vector: Vector, state: Any, gradient: Vector) -> tuple[Any, Any]:
            updates, state = optimiser.update(gradient, state, vector)
            return optax.apply_updates(vector, updates), state

        self._update = update

    def _with(self, vector: Vector) -> Model:
        return nnx.merge(self._graph, self._unravel(vector), self._frozen, copy=True)

    @property
    def model(self) -> Model:
        return self._with(self._vector)

    @property
    def moments(self) -> dict[str, np.ndarray]:
        return {f"adam.{name}": np.asarray(optax.tree.get(self._state, name))[None] for name in ("mu", "nu")}

    def resume(self, step: int, array: Callable[[str], np.ndarray]) -> None:
        """`array` gives what `moments` had after so many steps."""
        moments = {name: jnp.asarray(array(f"adam.{name}").ravel()) for name in ("mu", "nu")}
        if any(moment.shape != self._vector.shape for moment in moments.values()):
            raise Ds4jaxError("the saved optimiser's state does not fit the adapter")
        self._state = optax.tree.set(self._state, count=jnp.int32(step), **moments)

    def loss(self, pools: Pools, examples: Sequence[Example]) -> float:
        """The mean over the tokens to learn."""
        model, own = self.model, list(passes(examples, self._course.batch, self._context))
        with waiting("scoring") as wait:
            total = sum(float(summed_loss(model, pools, one)) for one in wait.each(own))
        return total / sum(sum(e.learnt) for e in examples)

    def step(self, pools: Pools, examples: Sequence[Example]) -> float:
        """Returns the loss before it. If that or its gradient is not finite, it changes nothing and returns NaN."""
        gradient_of = jax.value_and_grad(lambda vector, one: summed_loss(self._with(vector), pools, one))
        total, gradient, count = 0.0, jnp.zeros_like(self._vector), sum(sum(e.learnt) for e in examples)
        with waiting("training") as wait:
            for one in wait.each(list(passes(examples, self._course.batch, self._context))):
                loss, own = gradient_of(self._vector, one)
                total, gradient = total + float(loss), jax.block_until_ready(gradient + own)
        if not (math.isfinite(total) and jnp.isfinite(gradient).all()):
            return math.nan
        self._vector, self._state = self._update(self._vector, self._state, gradient / count)
        return total / count
