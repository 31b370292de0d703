"""Loading a model, or a card's share of one."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float32

from converters import ModelFiles
from ds4jax.experts.loading import pager_for, resident_pool, streaming_pool
from ds4jax.memory.plan import Card
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute
from ds4jax.runtime.drafters.head import LoadedHead
from ds4jax.runtime.stage import Runner
from ds4jax.runtime.weights import FileWeights

Profile = Float32[np.ndarray, "layers experts"]


class LoadedCard(NamedTuple):
    runner: Runner
    draft_head: LoadedHead | None
    digest: str  # of the whole model


def loaded_bytes(card: Card, profile: Profile) -> int:
    plan = card.plan
    experts = sum(pool.loaded_bytes(profile) for pool in plan.pools) if plan.streaming else plan.pool_bytes
    return plan.dense_bytes + experts


def load_card(
    files: ModelFiles,
    draft: ModelFiles | None,
    card: Card,
    compute: Compute,
    profile: Profile,
    advance: Callable[[int], None],
    token_shape: tuple[int, ...],
    *,
    prefetch: bool,
    check: bool,
) -> LoadedCard:
    """The whole module is built, with hollow weights where they are another card's, and those parts are dropped."""
    plan, device, last = card.plan, card.device, card.layers.stop == len(files.expert_layouts)
    # The pools go first: each needs one unbroken stretch of memory.
    pools = tuple(
        streaming_pool(pager_for(files, pool, device, advance), pool, profile, device, compute.backend, advance)
        if plan.streaming
        else resident_pool(files, pool, device, compute.backend, advance)
        for pool in plan.pools
    )
    weights = FileWeights(files, device, advance, card.tensors)
    with jax.default_device(device):
        model = ARCHITECTURES[files.architecture](files.config, weights, compute)
        head = LoadedHead(draft, model, compute, device, advance, context=plan.context) if draft and last else None
    model.blocks = nnx.List(model.blocks[layer] for layer in card.layers)
    if card.layers.start:
        model.embed = None  # type: ignore[assignment]
    if not last:
        model.head = None  # type: ignore[assignment]
    for pager in filter(None, (pool.pager for pool in pools)):
        weakref.finalize(model, pager.close).atexit = False
    runner = Runner(
        model,
        pools,
        device,
        token_shape=token_shape,
        long_chunk=plan.long_chunk,
        prefetch=prefetch and plan.pool_bytes < plan.expert_bytes,
        check=check,
        tables=weights.tables,
    )
    return LoadedCard(runner, head, weights.digest())
