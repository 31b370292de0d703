"""Where every byte will sit, decided before anything is allocated."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float32

from converters import Ds4jaxError, ModelFiles
from ds4jax.checks import budget_bytes, chunk_setting, parallel_setting
from ds4jax.experts.loading import PoolPlan
from ds4jax.models.base import Footprint

MIB, GIB = 2**20, 2**30
AUTO_CONTEXTS = (32768, 16384, 8192, 4096, 2048)  # the first whose state is within its share
STATE_SHARE = 0.25  # of the memory that the dense weights leave
AUTO_PARALLEL = 8  # with three drafts each, as many tokens as decode's kernels take
PARALLEL_SHARE = 0.1  # of the same, for further sequences; or `HOST_SHARE` of what all the experts leave
AUTO_CHUNKS = (32768, 16384, 8192, 4096, 2048, 512, 128)  # the first that leaves room
AUTO_MAX_CHUNK = {"gpu": 8192, "cpu": 512}
LONG_CHUNK_CHOICES = 24  # for each expert, on average: such a chunk needs nearly all of them
SLACK_BYTES = GIB // 4  # logits, decode's temporaries, fragmentation
PROCESS_BYTES = 15 * GIB // 4  # of RAM beside a GPU: what loading and compiling add to the process
HOST_SHARE = 0.75  # of free RAM, when the budget is "auto"
WHOLE_HOST_SHARE = 0.9  # likewise, if that holds every expert: steps then never wait for the host


class DraftBytes(NamedTuple):
    weights: int = 0
    cache: int = 0  # for each sequence


NO_DRAFT = DraftBytes()


class StagePlan(NamedTuple):
    """One device's share of a model."""

    device: jax.Device
    layers: range
    tensors: frozenset[str]
    plan: "Plan"


@dataclasses.dataclass(frozen=True)
class Plan:
    context: int
    chunk: int
    long_chunk: int  # the fewest tokens for which whole layers are loaded ahead
    dense_bytes: int  # with a draft head, whose experts are resident
    state_bytes: int  # of all sequences
    scratch_bytes: int
    pools: tuple[PoolPlan, ...]
    streaming: bool
    process_bytes: int  # of RAM, besides the above
    parallel: int = 1  # sequences decoded together
    stages: tuple[StagePlan, ...] = ()  # if the model is split: the figures above are then their sums
    kv_resident: int | None = None  # tokens whose keys and values the device holds, if not all
    kv_ram_bytes: int = 0  # of all sequences, pinned

    @property
    def pool_bytes(self) -> int:
        return sum(pool.slots * pool.layout.record_bytes for pool in self.pools)

    @property
    def expert_bytes(self) -> int:
        return sum(pool.keys * pool.layout.record_bytes for pool in self.pools)

    @property
    def device_bytes(self) -> int:
        return self.dense_bytes + self.state_bytes + self.scratch_bytes + self.pool_bytes

    @property
    def host_bytes(self) -> int:
        """For experts, and for reading them."""
        return sum(pool.host_bytes for pool in self.pools)

    def loaded_bytes(self, profile: Float32[np.ndarray, "layers experts"]) -> int:
        experts = sum(pool.loaded_bytes(profile) for pool in self.pools) if self.streaming else self.pool_bytes
        return self.dense_bytes + experts


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{math.ceil(size_bytes / MIB)} MiB"


def dense_size(files: ModelFiles) -> int:
    return sum(4 * math.prod(tensor.packed_shape) for tensor in files.tensors.values())


def state_size(footprint: Footprint) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(footprint.state))


def default_context(files: ModelFiles, footprint_at: Callable[[int], Footprint], device_bytes: int) -> int:
    """For a user who asked for none: a long context must not crowd out the experts."""
    contexts = [min(context, files.config["context_length"]) for context in AUTO_CONTEXTS]
    budget = STATE_SHARE * (device_bytes - dense_size(files))
    return next((context for context in contexts if state_size(footprint_at(context)) <= budget), contexts[-1])


def _auto_parallel(state_bytes: int, room_bytes: int, expert_bytes: int) -> int:
    spare = max(PARALLEL_SHARE * room_bytes, HOST_SHARE * (room_bytes - expert_bytes - state_bytes))
    return min(AUTO_PARALLEL, 1 + max(0, int(spare // max(1, state_bytes))))


def _chunks(setting: str | int, platform: str, context: int) -> list[int]:
    """Those to try, the largest first."""
    auto, most = chunk_setting("prefill_chunk", setting)
    most = min(most or AUTO_MAX_CHUNK[platform], context)
    return [most, *(size for size in AUTO_CHUNKS if auto and size < most)]


def host_budget_of(setting: str | int, asked: int | None, *, all_bytes: int, free_bytes: int, platform: str) -> int:
    if platform != "gpu" and asked is None:
        return 0  # the pool is the cache in RAM
    room = max(0, free_bytes - PROCESS_BYTES * (platform == "gpu"))
    if asked is None:
        return all_bytes if all_bytes <= WHOLE_HOST_SHARE * room else int(HOST_SHARE * room)
    if min(asked, all_bytes) > room:
        raise Ds4jaxError(
            f"host_cache {setting} is too much for the {size_text(free_bytes)} of RAM that is free: "
            f"a host_cache of {room // MIB}MiB would fit"
        )
    return asked


def make_plan(
    files: ModelFiles,
    footprint_at: Callable[[int], Footprint],
    *,
    context: int,
    expert_cache: str | int,
    host_cache: str | int,
    prefill_chunk: str | int,
    streaming: bool,
    platform: str,
    device_bytes: int,
    host_bytes: int,
    draft: DraftBytes = NO_DRAFT,
    process_bytes: int = 0,
    parallel: str | int = 1,
    kv_resident: int | None = None,
) -> Plan:
    """`device_bytes` and `host_bytes` are what is free, and `process_bytes` is the RAM taken so far.

    `streaming` pages experts in on demand even if all fit.
    """
    experts, layouts = files.config["expert_count"], files.expert_layouts
    layers_of = {kind: tuple(i for i, layout in enumerate(layouts) if layout == kind) for kind in layouts}
    all_bytes = experts * sum(layout.record_bytes for layout in layouts)
    least_bytes = sum(layout.record_bytes for layout in layers_of)
    mean_bytes = all_bytes / (experts * len(layouts))
    pool_budget = budget_bytes("expert_cache", expert_cache, mean_bytes)
    host_asked = budget_bytes("host_cache", host_cache, mean_bytes)
    if pool_budget is not None and pool_budget < least_bytes:
        raise Ds4jaxError(f"expert_cache {expert_cache} holds no expert: give it at least {size_text(least_bytes)}")

    dense = dense_size(files) + draft.weights
    needed = least_bytes if pool_budget is None else min(pool_budget, all_bytes)
    each_bytes = sum(footprint_at(context).ram_bytes)
    free_ram = max(0, host_bytes - PROCESS_BYTES * (platform == "gpu"))
    sequences = parallel_setting("parallel", parallel) or min(
        _auto_parallel(
            state_size(footprint_at(context)) + draft.cache,
            device_bytes - dense,
            all_bytes if pool_budget is None else needed,
        ),
        1 + int(PARALLEL_SHARE * free_ram // each_bytes) if each_bytes else AUTO_PARALLEL,
    )
    if (kv_ram := sequences * each_bytes) > WHOLE_HOST_SHARE * free_ram:
        raise Ds4jaxError(
            f"kv_resident keeps {size_text(kv_ram)} of keys and values in RAM, but only "
            f"{size_text(WHOLE_HOST_SHARE * free_ram)} can be spared: lower the context"
            + " or parallel"
            * (sequences > 1)
        )
    host_bytes, device_bytes = host_bytes - kv_ram, device_bytes - kv_ram * (platform != "gpu")

    def sizes(context: int, chunk: int, sequences: int = sequences) -> tuple[int, int, int]:
        """The state, the scratch, and the room that they leave for experts."""
        footprint = footprint_at(context)
        staged = max(footprint.ram_bytes, default=0)  # one layer's keys and values
        state = sequences * (state_size(footprint) + draft.cache)
        scratch = chunk * footprint.scratch_bytes_per_token + staged + SLACK_BYTES
        return state, scratch, device_bytes - dense - state - scratch

    for chunk in _chunks(prefill_chunk, platform, context):
        state, scratch, room = sizes(context, chunk)
        if room >= max(needed, min(scratch, all_bytes) if pool_budget is None else 0):
            break
    if room < needed:
        shorter = [(size, min(size, chunk)) for size in (context >> n for n in range(context.bit_length()))]
        smaller = [(size, min(size, AUTO_CHUNKS[-1])) for size, _ in shorter]
        remedies = [(room - MIB - least_bytes, f"an expert_cache of {room // MIB}MiB")]
        remedies += [(sizes(context, n)[2] - needed, f"a prefill_chunk of {n}") for n in AUTO_CHUNKS if n < chunk]
        remedies += [(sizes(context, chunk, n)[2] - needed, f"a parallel of {n}") for n in range(sequences - 1, 0, -1)]
        remedies += [(sizes(*pair)[2] - needed, f"a context of {pair[0]}") for pair in shorter]
        remedies += [
            (sizes(*pair)[2] - needed, "a context of {} with a prefill_chunk of {}".format(*pair)) for pair in smaller
        ]
        advice = next((f"{remedy} would fit" for spare, remedy in remedies if spare >= 0), "the model cannot run here")
        raise Ds4jaxError(
            f"{size_text(device_bytes)} of {'GPU memory' if platform == 'gpu' else 'RAM'} is free, but dense weights "
            f"need {size_text(dense)}, the context {size_text(state)}, scratch {size_text(scratch)} and experts "
            f"{size_text(needed)}: {advice}"
        )

    if pool_budget is None:
        pool_budget = room if platform == "gpu" else max(least_bytes, int(HOST_SHARE * room))
    streaming, host_budget = streaming or pool_budget < all_bytes, 0
    if streaming:
        free = host_bytes if platform == "gpu" else room - min(pool_budget, all_bytes)
        host_budget = host_budget_of(host_cache, host_asked, all_bytes=all_bytes, free_bytes=free, platform=platform)

    def share(count: int, budget: int, spent: int = 0) -> int:
        """Every layout keeps the same fraction of its experts."""
        return min(count, count * (budget - spent) // max(1, all_bytes - spent))

    pools = tuple(
        PoolPlan(
            layout,
            layers,
            experts,
            slots=1 + share(experts * len(layers) - 1, pool_budget, least_bytes),
            host_slots=share(experts * len(layers), host_budget),
        )
        for layout, layers in layers_of.items()
    )
    long_chunk = math.ceil(LONG_CHUNK_CHOICES * experts / files.config["expert_used_count"])
    process_bytes += PROCESS_BYTES * (platform == "gpu")
    plan = Plan(context, chunk, long_chunk, dense, state, scratch, pools, streaming, process_bytes, sequences)
    return dataclasses.replace(plan, kv_resident=kv_resident, kv_ram_bytes=kv_ram) if kv_ram else plan
