"""A plan for each stage, and where to split if that is left open."""

import dataclasses
import functools
import itertools
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from converters import Ds4jaxError, ModelFiles
from converters.model import TensorInfo
from ds4jax.memory import machine
from ds4jax.memory.plan import SLACK_BYTES, DraftBytes, Plan, Room, StagePlan, dense_size, host_budget_of, make_plan
from ds4jax.models.base import Footprint
from ds4jax.options import LoadOptions
from ds4jax.runtime.split.peers import Peers
from pallas_kernels.quant import ExpertLayout

WAITING_CHUNKS = 2  # hidden states on a stage besides the one in work: one that has come, and one that is leaving
TYPICAL_CHUNK = 2048  # for which "auto" sets scratch aside
SUMMED = "dense_bytes", "state_bytes", "scratch_bytes", "kv_ram_bytes"


def find_rooms(devices: Sequence[jax.Device], limits: machine.GpuLimits, peers: Peers) -> list[Room]:
    local = list(filter(machine.is_local, devices))
    host = machine.free_beside(local[0]), socket.gethostname()
    own = [(machine.free_device_bytes(device, limits), *host) for device in local]
    rooms = [Room(device, *room) for device, room in zip(devices, itertools.chain(*peers.gather(own)), strict=True)]
    if devices[0].platform == "gpu":
        return rooms
    hosts = [room.host for room in rooms]
    return [room._replace(device_bytes=room.device_bytes // hosts.count(room.host)) for room in rooms]


class _Share(NamedTuple):
    """What a plan reads of a model's files, for some of its layers."""

    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    expert_layouts: tuple[ExpertLayout, ...]


class Planner:
    def __init__(
        self, files: ModelFiles, footprint_at: Callable[[int], Footprint], rooms: Sequence[Room], draft: DraftBytes
    ) -> None:
        self._files, self._footprint_at, self._rooms, self._draft = files, footprint_at, rooms, draft
        self._count = len(files.expert_layouts)
        # A cache stays with its readers, and the layers that a drafter reads stay with the drafter.
        owners, most = footprint_at(1).owners or range(self._count), min(self._count - 1, draft.first_tap)
        self._starts = [layer for layer in range(1, most + 1) if min(owners[layer:]) >= layer]

    def _refuse(self, what: str) -> Ds4jaxError:
        starts = self._starts
        choices = f"1 to {starts[-1]}" if starts and starts[-1] == len(starts) else ", ".join(map(str, starts))
        return Ds4jaxError(
            f"layer_split cannot {what}: layers that share a cache, or that a drafter reads, stay on one card, so a "
            f"further card can begin only at layer {choices or 'none'}"
        )

    def _share(self, layers: range) -> Any:
        """A head that is tied to the embedding, or a draft head, needs a copy of it on the last stage."""
        files, last = self._files, layers.stop == self._count
        embeds = layers.start == 0 or (last and (self._draft.weights or "output" not in files.tensors))

        def owns(name: str) -> bool:
            if name.startswith("blk."):
                return int(name.split(".")[1]) in layers
            return bool(embeds) if name == "token_embd" else last

        tensors = {name: info for name, info in files.tensors.items() if owns(name)}
        return _Share(files.config, tensors, files.expert_layouts[layers.start : layers.stop])

    def _footprint(self, layers: range, context: int) -> Footprint:
        own = self._footprint_at(context).of_layers(layers)
        return own.holding(WAITING_CHUNKS * own.carry_bytes)

    def balanced(self, context: int) -> tuple[int, ...]:
        """The split at which the stage with room for the smallest fraction of its experts has room for the most."""

        def fixed_bytes(layer: int) -> int:
            own = range(layer, layer + 1)
            draft_bytes = (self._draft.weights + self._draft.cache) * (own.stop == self._count)
            return dense_size(self._share(own)) + self._footprint(own, context).state_bytes + draft_bytes

        fixed = [fixed_bytes(layer) for layer in range(self._count)]
        records = [layout.record_bytes for layout in self._files.expert_layouts]
        scratch = min(context, TYPICAL_CHUNK) * self._footprint(range(0), context).scratch_bytes_per_token + SLACK_BYTES

        @functools.cache
        def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
            """For this stage and those after it."""

            def fraction(stop: int) -> float:
                return (self._rooms[stage].device_bytes - scratch - sum(fixed[start:stop])) / sum(records[start:stop])

            if not (later := len(self._rooms) - 1 - stage):
                return fraction(self._count), ()
            stops = [stop for stop in self._starts[: len(self._starts) - later + 1] if stop > start]
            rests = {stop: best(stage + 1, stop) for stop in stops}
            return max((min(fraction(stop), worst), (stop, *starts)) for stop, (worst, starts) in rests.items())

        if len(self._rooms) > 1 + len(self._starts):
            raise self._refuse(f"use {len(self._rooms)} cards")
        return best(0, 0)[1]

    def _stage(self, index: int, layers: range, options: LoadOptions, **changes: Any) -> StagePlan:
        """`changes` are to its room."""
        room, share = self._rooms[index]._replace(**changes), self._share(layers)
        draft = self._draft._replace(pools=()) if layers.stop == self._count else DraftBytes()
        try:
            plan = make_plan(share, functools.partial(self._footprint, layers), options, room, draft)
        except Ds4jaxError as error:
            raise Ds4jaxError(f"card {index}, with layers {layers[0]} to {layers[-1]}: {error}") from None
        pools = tuple(pool._replace(layers=tuple(layers[i] for i in pool.layers)) for pool in plan.pools)
        return StagePlan(room.device, layers, frozenset(share.tensors), dataclasses.replace(plan, pools=pools))

    def _with_ram(self, index: int, stages: Sequence[StagePlan], options: LoadOptions) -> StagePlan:
        """After any keys and values, a machine's stages that stream divide its RAM in proportion to their experts."""
        room, (device, layers, _, own) = self._rooms[index], stages[index]
        near = [other.plan for other, its in zip(stages, self._rooms, strict=True) if its.host == room.host]
        free, gpu = room.host_bytes - sum(plan.kv_ram_bytes for plan in near), device.platform == "gpu"
        if own.streaming:
            total = sum(plan.expert_bytes for plan in near if plan.streaming)
            keys = sum(pool.keys for plan in near if plan.streaming for pool in plan.pools)
            budget = host_budget_of(options.host_cache, all_bytes=total, experts=keys, free_bytes=free, gpu=gpu)
            options = dataclasses.replace(options, host_cache=f"{budget * own.expert_bytes // total}B")
        return self._stage(index, layers, options, host_bytes=free + own.kv_ram_bytes)

    def plan(self, starts: tuple[int, ...], options: LoadOptions) -> Plan:
        """All stages take the chunk and the batch that the tightest can."""
        if wrong := {*starts} - {*self._starts}:
            raise self._refuse(f"be at layer {min(wrong)}")
        spans = list(itertools.starmap(range, itertools.pairwise((0, *starts, self._count))))

        def without_ram() -> list[StagePlan]:
            return [self._stage(*stage, dataclasses.replace(options, host_cache=0)) for stage in enumerate(spans)]

        options = dataclasses.replace(options, parallel=min(stage.plan.parallel for stage in without_ram()))
        options = dataclasses.replace(options, prefill_chunk=min(stage.plan.chunk for stage in without_ram()))
        stages = tuple(self._with_ram(index, without_ram(), options) for index in range(len(spans)))
        plans = [stage.plan for stage in stages]
        sums: dict[str, Any] = {name: sum(getattr(plan, name) for plan in plans) for name in SUMMED}
        return dataclasses.replace(
            plans[0],
            **sums,
            pools=tuple(pool for plan in plans for pool in plan.pools),
            streaming=any(plan.streaming for plan in plans),
            kv_resident=next(filter(None, (plan.kv_resident for plan in plans)), None),
            stages=stages,
        )
