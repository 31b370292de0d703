"""Where every byte will sit, decided before anything is allocated."""

import dataclasses
import math
from collections.abc import Callable

import jax

from converters import Ds4jaxError, ModelFiles
from ds4jax.engine.checks import budget_bytes, whole
from ds4jax.experts.loading import PoolPlan
from ds4jax.models.base import Footprint

MIB, GIB = 2**20, 2**30
AUTO_CONTEXTS = (32768, 16384, 8192, 4096, 2048)  # the first whose state is within its share
STATE_SHARE = 0.25  # of the memory that the dense weights leave
MAX_CHUNK = 32768
AUTO_CHUNKS = {"gpu": (4096, 2048, 512, 128), "cpu": (512, 128)}  # the first that leaves room
RESERVE_BYTES = GIB // 2  # logits, compiled programs, fragmentation
HOST_SHARE = 0.75  # of free RAM, when the budget is "auto"


@dataclasses.dataclass(frozen=True)
class Plan:
    context: int
    chunk: int
    dense_bytes: int
    state_bytes: int  # of one session
    scratch_bytes: int
    pools: tuple[PoolPlan, ...]
    streaming: bool

    @property
    def pool_bytes(self) -> int:
        return sum(pool.slots * pool.layout.record_bytes for pool in self.pools)


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{math.ceil(size_bytes / MIB)} MiB"


def _dense_bytes(files: ModelFiles) -> int:
    return sum(4 * math.prod(tensor.packed_shape) for tensor in files.tensors.values())


def _state_bytes(footprint: Footprint) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(footprint.state))


def default_context(files: ModelFiles, footprint_at: Callable[[int], Footprint], device_bytes: int) -> int:
    """For a user who asked for none: a long context must not crowd out the experts."""
    contexts = [min(context, files.config["context_length"]) for context in AUTO_CONTEXTS]
    budget = STATE_SHARE * (device_bytes - _dense_bytes(files))
    return next((context for context in contexts if _state_bytes(footprint_at(context)) <= budget), contexts[-1])


def _advice(*, beside_dense_bytes: int, room_bytes: int, least_bytes: int) -> str:
    if room_bytes > least_bytes + MIB:
        return f"an expert_cache of {room_bytes // MIB}MiB would fit"
    if beside_dense_bytes > RESERVE_BYTES + least_bytes:
        return "try a smaller context or prefill_chunk"
    return "the model cannot run here"


def make_plan(
    files: ModelFiles,
    footprint: Footprint,
    *,
    context: int,
    expert_cache: str | int,
    host_cache: str | int,
    prefill_chunk: str | int,
    streaming: bool,
    platform: str,
    device_bytes: int,
    host_bytes: int,
) -> Plan:
    """`device_bytes` and `host_bytes` are what is free. `streaming` pages experts in on demand even if all fit."""
    experts, layouts = files.config["expert_count"], files.expert_layouts
    layers_of = {kind: tuple(i for i, layout in enumerate(layouts) if layout == kind) for kind in layouts}
    all_bytes = experts * sum(layout.record_bytes for layout in layouts)
    least_bytes = sum(layout.record_bytes for layout in layers_of)
    mean_bytes = all_bytes / (experts * len(layouts))
    pool_budget = budget_bytes("expert_cache", expert_cache, mean_bytes)
    host_budget = budget_bytes("host_cache", host_cache, mean_bytes)
    if pool_budget is not None and pool_budget < least_bytes:
        raise Ds4jaxError(f"expert_cache {expert_cache} holds no expert: give it at least {size_text(least_bytes)}")

    dense, state = _dense_bytes(files), _state_bytes(footprint)
    chunks = AUTO_CHUNKS[platform] if prefill_chunk == "auto" else [whole("prefill_chunk", prefill_chunk, 1, MAX_CHUNK)]
    needed = least_bytes if pool_budget is None else min(pool_budget, all_bytes)
    for chunk in (min(size, context) for size in chunks):
        scratch = chunk * footprint.scratch_bytes_per_token + RESERVE_BYTES
        room = device_bytes - dense - state - scratch
        if room >= max(needed, min(scratch, all_bytes)):
            break
    if room < needed:
        memory = "GPU memory" if platform == "gpu" else "RAM"
        advice = _advice(beside_dense_bytes=device_bytes - dense, room_bytes=room, least_bytes=least_bytes)
        raise Ds4jaxError(
            f"{size_text(device_bytes)} of {memory} is free, but dense weights need {size_text(dense)}, the context "
            f"{size_text(state)}, scratch {size_text(scratch)} and experts {size_text(needed)}: {advice}"
        )

    if pool_budget is None:
        pool_budget = room if platform == "gpu" else max(least_bytes, int(HOST_SHARE * room))
    streaming = streaming or pool_budget < all_bytes
    if host_budget is None:  # on a CPU the pool is the cache in RAM
        host_budget = int(HOST_SHARE * host_bytes) if platform == "gpu" and pool_budget < all_bytes else 0
    elif streaming and min(host_budget, all_bytes) > host_bytes:
        raise Ds4jaxError(f"host_cache {host_cache} is more than the {size_text(host_bytes)} of RAM that is free")

    def share(count: int, budget: int, spent: int = 0) -> int:
        """Every layout keeps the same fraction of its experts."""
        return min(count, count * (budget - spent) // max(1, all_bytes - spent))

    pools = tuple(
        PoolPlan(
            layout,
            layers,
            slots=1 + share(experts * len(layers) - 1, pool_budget, least_bytes),
            host_slots=share(experts * len(layers), host_budget) if streaming else 0,
        )
        for layout, layers in layers_of.items()
    )
    return Plan(context, chunk, dense, state, scratch, pools, streaming)
