"""Drafts from a multi-token-prediction head. They stay on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from converters import ModelFiles
from ds4jax.experts.loading import PoolPlan, resident_pool
from ds4jax.experts.pool import Pool
from ds4jax.memory.plan import dense_size
from ds4jax.models import ARCHITECTURES, DRAFT_HEADS
from ds4jax.models.base import Batch, Compute, Footprint, LayerCache, Model
from ds4jax.runtime import programs, steps
from ds4jax.runtime.drafters.base import Draft
from ds4jax.runtime.sampler import Sampler
from ds4jax.runtime.steps import Hidden
from ds4jax.runtime.weights import FileWeights


class HeadState(NamedTuple):
    """All but the layer's `kv`. This part is small, and is never donated: keeping it undoes later steps."""

    position: Int32[Array, " 1"]
    recurrent: Any
    streams: Hidden  # the layer's output at the latest position


def _advance(
    module: programs.Flat, pool: Pool, state: HeadState, log: Any, hidden: Hidden, following: Array, count: Array
) -> tuple[HeadState, Any]:
    chunk = Batch(following, state.position, count)
    layer, streams = steps.run_block(module, pool, LayerCache(state.recurrent, log), hidden, chunk, jnp.int32(0))[1:3]
    latest = jnp.where(count[0] > 0, streams[:, count - 1], state.streams)
    return HeadState(state.position + count, layer.recurrent, latest), layer.kv


def _logits(module: programs.Flat, streams: Hidden) -> Float32[Array, " vocab"]:
    return module.module.head(streams)[0, 0]


def _footprint(files: ModelFiles, context: int, dtype: DTypeLike, kv: DTypeLike | None) -> Footprint:
    return ARCHITECTURES[files.architecture].footprint(files.config, batch=1, context=context, dtype=dtype, kv=kv)


def head_bytes(files: ModelFiles | None, context: int = 1, dtype: DTypeLike = "float32", kv: str | None = None) -> int:
    """The device memory that a draft file's weights take, and the head's cache."""
    if files is None:
        return 0
    cache = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_footprint(files, context, dtype, kv).state[0].kv))
    return dense_size(files) + cache + files.config["expert_count"] * files.expert_layouts[0].record_bytes


class LoadedHead:
    """The head with all its experts on the device, and its programs."""

    def __init__(
        self,
        files: ModelFiles,
        model: Model,
        compute: Compute,
        device: jax.Device,
        advance: Callable[[int], None],
        *,
        context: int,
    ) -> None:
        """`advance` is told of the bytes loaded."""
        keys, experts = files.config, files.config["expert_count"]
        plan = PoolPlan(files.expert_layouts[0], (0,), experts, slots=experts, host_slots=0)
        pool = resident_pool(files, plan, device, compute.backend, advance)
        module = DRAFT_HEADS[files.architecture](keys, FileWeights(files, device, advance), compute, model)
        (flat,) = programs.flatten([module])
        # Functions of its own, so that their programs go when this head does.
        self.advance = functools.partial(programs.program(functools.partial(_advance), donate_argnums=3), flat, pool)
        self.logits = functools.partial(programs.program(functools.partial(_logits)), flat)
        self.reach, self.cost, self.device = module.reach, module.cost, device
        footprint = _footprint(files, context, compute.dtype, compute.kv)
        self._layer = footprint.state[0]
        self._hidden: Any = jax.ShapeDtypeStruct((1, 1, *footprint.token_shape), jnp.float32)

    def start(self) -> tuple[HeadState, Any]:
        """An empty state, and its `kv`."""
        position: Any = jax.ShapeDtypeStruct((1,), jnp.int32)
        shapes = HeadState(position, self._layer.recurrent, self._hidden), self._layer.kv
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=self.device), shapes)


@jax.jit
def _extend(draft: Draft, place: int, token: Array, logits: Array, min_p: float) -> Draft:
    """Once the head is unsure, the length stays behind, and later guesses are padding."""
    sure = (draft.length == place) & (jax.nn.softmax(logits).max() >= min_p)
    return Draft(jnp.asarray(draft.tokens).at[0, place].set(token[0, 0]), draft.length + sure)


class HeadDrafter:
    """The head counts positions from where it starts to follow: its attention sees only differences of them."""

    def __init__(self, head: LoadedHead, size: int, min_p: float) -> None:
        self._head, self._size, self._min_p = head, size, min_p
        (self._state, self._log), self.reach, self.cost = head.start(), head.reach, head.cost
        self._one = jax.device_put(np.ones(1, np.int32), head.device)

    def follow(self, hidden: Hidden, following: Int32[Array, "1 tokens"], count: Int32[Array, " 1"]) -> None:
        self._state, self._log = self._head.advance(self._state, self._log, hidden, following, count)

    def propose(self, history: Int32[np.ndarray, " tokens"], sampler: Sampler, limit: int) -> Draft:
        """Draws with the model's own filters and noise, so a head that agrees with it is right at any temperature."""
        head, state = self._head, self._state
        draft = Draft(jax.device_put(np.full((1, self._size), history[-1], np.int32), head.device), self._one)
        for place in range(1, 1 + limit):
            token, _ = sampler(logits := head.logits(state.streams))
            draft = _extend(draft, place, token, logits, self._min_p)
            if place < limit:
                state, self._log = head.advance(state, self._log, state.streams, token, self._one)
        return draft
