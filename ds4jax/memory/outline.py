"""The plan for a file in the catalogue, from its few figures. Neither the file nor its header is needed."""

import dataclasses
import statistics
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from converters import Ds4jaxError, TensorInfo
from converters.catalogue import Entry
from ds4jax.memory.forecast import Work
from ds4jax.memory.machine import CONTEXT_BYTES, LATER_BYTES
from ds4jax.memory.plan import (
    AUTO_CHUNKS,
    AUTO_CONTEXTS,
    AUTO_MAX_CHUNK,
    PROCESS_BYTES,
    SLACK_BYTES,
    WHOLE_HOST_SHARE,
    DraftBytes,
    Plan,
    Room,
    default_context,
    make_plan,
)
from ds4jax.models.base import Footprint, LayerCache
from ds4jax.options import LoadOptions
from pallas_kernels.quant import FORMATS, ExpertLayout

F32 = FORMATS["F32"]
WIDTH = 4  # of a packed row of F32 that needs no padding


class Needs(NamedTuple):
    least_card_bytes: int  # to run at all
    whole_card_bytes: int  # to hold every expert, and so need little RAM
    ram_bytes: int  # to read no expert from the disk, on a card that does not


def _footprint(entry: Entry, context: int) -> Footprint:
    fixed, per_token = entry.family.state_bytes
    state: Any = jax.ShapeDtypeStruct((fixed + per_token * context,), np.uint8)
    return Footprint((LayerCache((state,), ()),), entry.family.scratch_bytes)


def _files(entry: Entry) -> Any:
    """What a plan reads of a model's files: here one dense matrix, and each pool's experts in two sizes."""
    family = entry.family
    record_bytes = family.padding * entry.expert_bytes / (family.layers * family.experts)
    sizes = [slot * share for slot in family.pools for share in (1, 2 / statistics.mean(family.pools) - 1)]
    hiddens = (WIDTH * round(record_bytes * size / (3 * 4 * WIDTH**2)) for size in sizes)
    kinds = [ExpertLayout.of(F32, F32, F32, embed=WIDTH, hidden=hidden) for hidden in hiddens]
    return SimpleNamespace(
        config={"expert_count": family.experts, "expert_used_count": family.active, "context_length": AUTO_CONTEXTS[0]},
        tensors={"dense": TensorInfo(F32, (entry.dense_bytes // (4 * WIDTH), WIDTH))},
        expert_layouts=tuple(kinds[layer % len(kinds)] for layer in range(family.layers)),
    )


def outline_plan(entry: Entry, options: LoadOptions, room: Room, draft_bytes: int = 0) -> Plan:
    def footprint_at(context: int) -> Footprint:
        return _footprint(entry, context)

    files = _files(entry)
    context = options.context or default_context(files, footprint_at, room.device_bytes - draft_bytes)
    # A head's cache is one layer's, so a quarter of the model's is more than enough.
    draft = DraftBytes(draft_bytes, footprint_at(context).state_bytes // 4 if draft_bytes else 0)
    return make_plan(files, footprint_at, dataclasses.replace(options, context=context), room, draft)


def outline_work(entry: Entry) -> Work:
    family = entry.family
    read_bytes = int(entry.dense_bytes * (1 - family.embedding_share))
    return Work(family.architecture, family.active, read_bytes, family.active_weights)


def drafter_pays(entry: Entry, options: LoadOptions, room: Room) -> bool:
    """Only on a GPU that holds the head and every expert. Otherwise each draft that is checked brings misses of its
    own, which at the acceptance reported for these heads cost more than the draft saves.
    """
    if not entry.family.drafter.is_measured or room.device.platform != "gpu":
        return False
    try:
        return not outline_plan(entry, options, room, entry.family.drafter.size_bytes).streaming
    except Ds4jaxError:
        return False


def needs(entry: Entry, options: LoadOptions) -> Needs:
    """With the default context, unless the options have one."""
    footprint = _footprint(entry, options.context or AUTO_CONTEXTS[0])
    card = entry.dense_bytes + footprint.state_bytes + SLACK_BYTES + CONTEXT_BYTES + LATER_BYTES
    card += (options.vram_reserve_mib << 20) + AUTO_CHUNKS[-2] * footprint.scratch_bytes_per_token
    experts = int(entry.family.padding * entry.expert_bytes)
    whole = card + experts + (AUTO_MAX_CHUNK["gpu"] - AUTO_CHUNKS[-2]) * footprint.scratch_bytes_per_token
    return Needs(card, whole, int(statistics.mean(entry.family.pools) * experts / WHOLE_HOST_SHARE) + PROCESS_BYTES)
