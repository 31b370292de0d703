"""Where every byte will sit, decided before anything is allocated."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import psutil

from converters import Ds4jaxError, ModelFiles
from converters.limits import MAX_LAYERS
from ds4jax.checks import budget_bytes, chunk_setting, parallel_setting
from ds4jax.experts.loading import PoolPlan
from ds4jax.experts.profile import Profile
from ds4jax.models.base import Footprint
from ds4jax.options import LoadOptions

MIB, GIB = 2**20, 2**30
AUTO_CONTEXTS = (32768, 16384, 8192, 4096, 2048)  # the first whose state is within its share
STATE_SHARE = 0.25  # of the memory that the dense weights leave
AUTO_PARALLEL = 8  # with three drafts each, as many tokens as decode's kernels take
PARALLEL_SHARE = 0.1  # of the same, for further sequences; or `HOST_SHARE` of what all the experts leave
AUTO_CHUNKS = (32768, 16384, 8192, 4096, 2048, 512, 128)  # the first that leaves room
AUTO_MAX_CHUNK = {"gpu": 8192, "cpu": 512}
SUB_CHUNK = 8192  # a layer takes a longer chunk in such parts, which are as quick and need less scratch
LONG_CHUNK_CHOICES = 24  # for each expert, on average: such a chunk needs nearly all of them
SLOT_PADDING = 0.15  # at most. Qwen's nine sizes of expert then take three pools, and 4% more memory
LAYER_SHARE = 0.15  # of the pools' bytes, at most, go to make each hold a whole layer
SLACK_BYTES = GIB // 4  # logits, decode's temporaries, fragmentation
PROCESS_BYTES = 15 * GIB // 4  # of RAM beside a GPU: what loading and compiling add to the process
HOST_SHARE = 0.75  # of free RAM, when the budget is "auto"
WHOLE_HOST_SHARE = 0.9  # likewise, if that holds every expert: steps then never wait for the host


class DraftBytes(NamedTuple):
    weights: int = 0
    cache: int = 0  # for each sequence
    tapped: int = 0  # for each token of a chunk
    first_tap: int = MAX_LAYERS  # the layer
    pools: tuple[PoolPlan, ...] = ()  # those of its experts, which `weights` counts, if they can be streamed


class Room(NamedTuple):
    """What is free for one device's layers."""

    device: jax.Device
    device_bytes: int
    host_bytes: int
    host: str = ""  # stages with the same one share their RAM
    set_aside: int = 0  # bytes of scratch for the kernels' references, which `device_bytes` leaves out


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
    dense_bytes: int  # with a drafter, and its experts unless they are streamed
    state_bytes: int  # of all sequences
    scratch_bytes: int
    pools: tuple[PoolPlan, ...]
    streaming: bool
    process_bytes: int  # of RAM, besides the above
    parallel: int  # sequences decoded together
    kv_resident: int | None  # tokens whose keys and values the device holds, if not all
    kv_ram_bytes: int  # of all sequences, pinned
    stages: tuple[StagePlan, ...] = ()  # if the model is split: the figures above are then their sums
    draft_pools: tuple[PoolPlan, ...] = ()  # if a drafter's experts are streamed

    @property
    def pool_bytes(self) -> int:
        return sum(pool.slots * pool.slot_bytes for pool in self.pools)

    @property
    def expert_bytes(self) -> int:
        return sum(pool.expert_bytes for pool in self.pools)

    @functools.cached_property
    def can_miss(self) -> bool:
        """A `streaming` plan's pools may still have room for every expert."""
        return self.pool_bytes < self.expert_bytes

    @property
    def draft_pool_bytes(self) -> int:
        return sum(pool.slots * pool.slot_bytes for pool in self.draft_pools)

    @property
    def device_bytes(self) -> int:
        return self.dense_bytes + self.state_bytes + self.scratch_bytes + self.pool_bytes + self.draft_pool_bytes

    @property
    def host_bytes(self) -> int:
        """For experts, and for reading them."""
        return sum(pool.host_bytes for pool in self.pools + self.draft_pools)

    def loaded_bytes(self, profile: Profile) -> int:
        experts = sum(pool.loaded_bytes(profile) for pool in self.pools) if self.streaming else self.pool_bytes
        return self.dense_bytes + experts + sum(pool.loaded_bytes(pool.blank_profile) for pool in self.draft_pools)


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{math.ceil(size_bytes / MIB)} MiB"


def dense_size(files: ModelFiles) -> int:
    return sum(4 * math.prod(tensor.packed_shape) for tensor in files.tensors.values())


def chunk_bytes(footprint: Footprint, chunk: int) -> int:
    """Its scratch. Beside a sub-chunk's lies the whole chunk's carry."""
    whole = chunk * footprint.carry_bytes + (chunk - SUB_CHUNK) * footprint.held_bytes_per_token
    return min(chunk, SUB_CHUNK) * footprint.scratch_bytes_per_token + whole * (chunk > SUB_CHUNK)


def share_slots(pools: Sequence[PoolPlan], budget: int) -> list[int]:
    """Every pool keeps the same fraction of its experts; but a layer's at least, if that costs the others little."""
    fraction = budget / sum(pool.expert_bytes for pool in pools)
    lacking = sum(max(0, pool.experts - fraction * pool.keys) * pool.slot_bytes for pool in pools)
    whole_layers = lacking <= LAYER_SHARE * budget and sum(pool.experts * pool.slot_bytes for pool in pools) <= budget
    slots, rest = {}, sorted(range(len(pools)), key=lambda index: pools[index].keys)
    while whole_layers and budget * len(pools[rest[0]].layers) < sum(pools[index].expert_bytes for index in rest):
        index = rest.pop(0)
        slots[index] = pools[index].experts
        budget -= slots[index] * pools[index].slot_bytes
    least, every = sum(pools[index].slot_bytes for index in rest), sum(pools[index].expert_bytes for index in rest)
    for index in rest:
        more = pools[index].keys - 1
        slots[index] = 1 + min(more, more * (budget - least) // max(1, every - least))
    return [slots[index] for index in range(len(pools))]


def default_context(files: ModelFiles, footprint_at: Callable[[int], Footprint], device_bytes: int) -> int:
    """For a user who asked for none: a long context must not crowd out the experts."""
    contexts = [min(context, files.config["context_length"]) for context in AUTO_CONTEXTS]
    budget = STATE_SHARE * (device_bytes - dense_size(files))
    return next((context for context in contexts if footprint_at(context).state_bytes <= budget), contexts[-1])


def host_budget_of(setting: str | int, *, all_bytes: int, experts: int, free_bytes: int, gpu: bool) -> int:
    asked, room = budget_bytes("host_cache", setting, all_bytes / experts), max(0, free_bytes - PROCESS_BYTES * gpu)
    if asked is None:  # on a CPU, the pool is the cache in RAM
        return gpu * (all_bytes if all_bytes <= WHOLE_HOST_SHARE * room else int(HOST_SHARE * room))
    if min(asked, all_bytes) > room:
        raise Ds4jaxError(
            f"host_cache {setting} is too much for the {size_text(free_bytes)} of RAM that is free: "
            f"a host_cache of {room // MIB}MiB would fit"
        )
    return asked


def whole_pools(files: ModelFiles, padding: float = 0) -> tuple[PoolPlan, ...]:
    """With room for all their experts. Layers share one if that leaves at most this share of a slot unused."""
    experts, layouts, sizes = files.config["expert_count"], files.expert_layouts, dict[int, int]()
    for size in sorted({layout.record_bytes for layout in layouts}, reverse=True):
        sizes[size] = next((slot for slot in sizes.values() if size >= (1 - padding) * slot), size)
    slots = [sizes[layout.record_bytes] for layout in layouts]
    members = (tuple(layer for layer, own in enumerate(slots) if own == slot) for slot in dict.fromkeys(slots))
    return tuple(PoolPlan(tuple(layouts[i] for i in own), own, experts, experts * len(own), 0) for own in members)


def make_plan(
    files: ModelFiles, footprint_at: Callable[[int], Footprint], options: LoadOptions, free: Room, draft: DraftBytes
) -> Plan:
    """The options must have a context. If the experts do not all fit, those of like size share a pool, so that it has
    room for a whole layer's; and a drafter's are streamed too, if they can be.
    """
    plan_with = functools.partial(_plan, files, footprint_at, options, free)
    with contextlib.suppress(Ds4jaxError):
        if not (plan := plan_with(draft._replace(pools=()), whole_pools(files))).streaming:
            return plan
    return plan_with(draft, whole_pools(files, SLOT_PADDING))


def _plan(
    files: ModelFiles,
    footprint_at: Callable[[int], Footprint],
    options: LoadOptions,
    free: Room,
    draft: DraftBytes,
    own: tuple[PoolPlan, ...],
) -> Plan:
    context, gpu = options.context, free.device.platform == "gpu"
    assert context
    encoder_ram, encoder_scratch = footprint_at(context).encoder_bytes
    free = free._replace(
        host_bytes=free.host_bytes - encoder_ram, device_bytes=free.device_bytes - encoder_ram * (not gpu)
    )
    all_bytes, keys = sum(pool.expert_bytes for pool in own + draft.pools), sum(pool.keys for pool in own + draft.pools)
    least_bytes = sum(pool.slot_bytes for pool in own + draft.pools)
    pool_budget = budget_bytes("expert_cache", options.expert_cache, all_bytes / keys)
    if pool_budget is not None and pool_budget < least_bytes:
        raise Ds4jaxError(
            f"expert_cache {options.expert_cache} holds no expert: give it at least {size_text(least_bytes)}"
        )

    dense = dense_size(files) + draft.weights - sum(pool.expert_bytes for pool in draft.pools)
    wanted = all_bytes if pool_budget is None else min(pool_budget, all_bytes)
    needed = least_bytes if pool_budget is None else wanted
    each_bytes, each_ram = footprint_at(context).state_bytes + draft.cache, sum(footprint_at(context).ram_bytes)
    left, free_ram = free.device_bytes - dense, max(0, free.host_bytes - PROCESS_BYTES * gpu)
    further = max(0, PARALLEL_SHARE * left, HOST_SHARE * (left - wanted - each_bytes)) // max(1, each_bytes)
    further = min(further, PARALLEL_SHARE * free_ram // each_ram) if each_ram else further
    sequences = parallel_setting("parallel", options.parallel) or min(AUTO_PARALLEL, 1 + int(further))
    if (kv_ram := sequences * each_ram) > (most_ram := WHOLE_HOST_SHARE * free_ram):
        raise Ds4jaxError(
            f"kv_resident keeps {size_text(kv_ram)} of keys and values in RAM, but only {size_text(most_ram)} "
            f"can be spared: lower the context{' or parallel' * (sequences > 1)}"
        )
    device_bytes = free.device_bytes - kv_ram * (not gpu)

    def sizes(context: int, chunk: int, sequences: int = sequences) -> tuple[int, int, int]:
        """The state, the scratch, and the room that they leave for experts."""
        footprint = footprint_at(context)
        staged = max(footprint.ram_bytes, default=0)  # one layer's keys and values
        state = sequences * (footprint.state_bytes + draft.cache)
        scratch = max(chunk_bytes(footprint, chunk) + staged, encoder_scratch) + SLACK_BYTES
        return state, scratch, device_bytes - dense - state - scratch

    auto, most = chunk_setting("prefill_chunk", options.prefill_chunk)
    most = min(most or AUTO_MAX_CHUNK[free.device.platform], context)
    for chunk in [most, *(size for size in AUTO_CHUNKS if auto and size < most)]:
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
            f"{size_text(device_bytes)} of {'GPU memory' if gpu else 'RAM'} is free, but dense weights "
            f"need {size_text(dense)}, the context {size_text(state)}, scratch {size_text(scratch)} and experts "
            f"{size_text(needed)}: {advice}"
        )

    if pool_budget is None:
        pool_budget = room if gpu else max(least_bytes, int(HOST_SHARE * room))
    streaming, host_budget = options.streaming or pool_budget < all_bytes or bool(draft.pools), 0
    if streaming:
        ram = free.host_bytes - kv_ram if gpu else room - min(pool_budget, all_bytes)
        host_budget = host_budget_of(options.host_cache, all_bytes=all_bytes, experts=keys, free_bytes=ram, gpu=gpu)

    sized = tuple(
        pool._replace(slots=slots, host_slots=min(pool.keys, pool.keys * host_budget // all_bytes))
        for pool, slots in zip(own + draft.pools, share_slots(own + draft.pools, pool_budget), strict=True)
    )
    long_chunk = math.ceil(LONG_CHUNK_CHOICES * files.config["expert_count"] / files.config["expert_used_count"])
    process, scratch = psutil.Process().memory_info().rss + PROCESS_BYTES * gpu + encoder_ram, scratch + free.set_aside
    held = options.kv_resident if kv_ram else None
    figures = context, chunk, long_chunk, dense, state, scratch, sized[: len(own)], streaming, process, sequences
    return Plan(*figures, held, kv_ram, draft_pools=sized[len(own) :])
