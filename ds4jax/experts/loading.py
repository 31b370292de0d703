"""Making pools, and filling those that hold every expert."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from converters import ModelFiles
from ds4jax.experts.host import HostCache
from ds4jax.experts.link import CudaLink, Link
from ds4jax.experts.pager import Contents, Pager
from ds4jax.experts.pool import Pool
from ds4jax.experts.slots import HALF_LIFE_TOKENS, Slots
from ds4jax.experts.traffic import Traffic
from pallas_kernels import Backend
from pallas_kernels.quant import ExpertLayout


class PoolPlan(NamedTuple):
    layout: ExpertLayout
    layers: tuple[int, ...]
    slots: int
    host_slots: int


def load_pool(
    files: ModelFiles,
    plan: PoolPlan,
    *,
    streaming: bool,
    device: jax.Device,
    backend: Backend,
    traffic: Traffic,
    advance: Callable[[int], None],
) -> Pool:
    """`advance` is told of the bytes loaded."""
    experts, layout = files.config["expert_count"], plan.layout
    link = CudaLink() if device.platform == "gpu" else Link()
    half_life = HALF_LIFE_TOKENS * len(plan.layers)  # a token makes one request in each layer
    host = HostCache(files, layout.record_words, plan.host_slots, link, half_life)
    pager = Pager(Slots(plan.slots, half_life), host, link, traffic if streaming else Traffic())
    contents = Contents.blank((plan.slots, layout.record_words), device)
    if streaming:
        return Pool(contents, layout, plan.layers, experts, backend, pager)
    # Empty slots are given out in order, so asking for every expert in turn lays them out as `Pool` expects.
    page_in = jax.jit(pager.page_in, donate_argnums=0)
    for layer in plan.layers:
        contents, _ = jax.block_until_ready(page_in(contents, np.int32(layer), np.ones(experts, bool)))
        if error := pager.take_error():
            raise error
        advance(experts * layout.record_bytes)
    return Pool(contents, layout, plan.layers, experts, backend, None)
