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
from ds4jax.checks import budget_bytes
from ds4jax.memory import machine
from ds4jax.memory.machine import is_local
from ds4jax.memory.plan import (
    NO_DRAFT,
    SLACK_BYTES,
    DraftBytes,
    Plan,
    StagePlan,
    dense_size,
    host_budget_of,
    make_plan,
    state_size,
)
from ds4jax.models.base import Footprint
from ds4jax.runtime.split.peers import Peers
from pallas_kernels.quant import ExpertLayout

WAITING_CHUNKS = 2  # hidden states on a stage besides the one in work: one that has come, and one that is leaving
TYPICAL_CHUNK = 2048  # for which "auto" sets scratch aside


class Room(NamedTuple):
    """What a stage can take."""

    device: jax.Device
    device_bytes: int
    host: str  # stages with the same one share their RAM
    host_bytes: int


def find_rooms(devices: Sequence[jax.Device], limits: machine.GpuLimits, peers: Peers) -> list[Room]:
    host = socket.gethostname(), machine.free_host_bytes()
    own = [(machine.free_device_bytes(device, limits), *host) for device in devices if is_local(device)]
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


def _expert_bytes(files: ModelFiles, layers: range) -> int:
    return files.config["expert_count"] * sum(files.expert_layouts[layer].record_bytes for layer in layers)


class Planner:
    def __init__(
        self, files: ModelFiles, footprint_at: Callable[[int], Footprint], rooms: Sequence[Room], draft: DraftBytes
    ) -> None:
        self._files, self._footprint_at, self._rooms, self._draft = files, footprint_at, rooms, draft
        self._count, self._platform = len(files.expert_layouts), rooms[0].device.platform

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
        waiting = WAITING_CHUNKS * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(own.carry))
        return own._replace(scratch_bytes_per_token=own.scratch_bytes_per_token + waiting)

    def balanced(self, context: int) -> tuple[int, ...]:
        """The split at which the stage with room for the smallest fraction of its experts has room for the most."""

        def fixed_bytes(layer: int) -> int:
            own = range(layer, layer + 1)
            draft_bytes = sum(self._draft) * (own.stop == self._count)
            return dense_size(self._share(own)) + state_size(self._footprint(own, context)) + draft_bytes

        fixed = [fixed_bytes(layer) for layer in range(self._count)]
        scratch = min(context, TYPICAL_CHUNK) * self._footprint(range(0), context).scratch_bytes_per_token + SLACK_BYTES

        @functools.cache
        def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
            """For this stage and those after it."""

            def fraction(stop: int) -> float:
                spare = self._rooms[stage].device_bytes - scratch - sum(fixed[start:stop])
                return spare / _expert_bytes(self._files, range(start, stop))

            if not (later := len(self._rooms) - 1 - stage):
                return fraction(self._count), ()
            rests = {stop: best(stage + 1, stop) for stop in range(start + 1, self._count - later + 1)}
            return max((min(fraction(stop), worst), (stop, *starts)) for stop, (worst, starts) in rests.items())

        return best(0, 0)[1]

    def _stage(self, index: int, layers: range, **options: Any) -> StagePlan:
        room, share = self._rooms[index], self._share(layers)
        options = {"host_cache": 0, "host_bytes": room.host_bytes} | options
        options |= {"device_bytes": room.device_bytes, "draft": self._draft if layers.stop == self._count else NO_DRAFT}
        try:
            plan = make_plan(share, functools.partial(self._footprint, layers), platform=self._platform, **options)
        except Ds4jaxError as error:
            raise Ds4jaxError(f"card {index}, with layers {layers[0]} to {layers[-1]}: {error}") from None
        pools = tuple(pool._replace(layers=tuple(layers[i] for i in pool.layers)) for pool in plan.pools)
        return StagePlan(room.device, layers, frozenset(share.tensors), dataclasses.replace(plan, pools=pools))

    def _ram(self, index: int, stages: Sequence[StagePlan], host_cache: str | int) -> dict[str, Any]:
        """After any keys and values, a machine's stages that stream divide its RAM in proportion to their experts."""
        room, stage = self._rooms[index], stages[index]
        near = [other.plan for other, its in zip(stages, self._rooms, strict=True) if its.host == room.host]
        free = room.host_bytes - sum(plan.kv_ram_bytes for plan in near)
        options = {"host_bytes": free + stage.plan.kv_ram_bytes}
        if not stage.plan.streaming:
            return options
        total = sum(plan.expert_bytes for plan in near if plan.streaming)
        keys = sum(pool.keys for plan in near if plan.streaming for pool in plan.pools)
        asked = budget_bytes("host_cache", host_cache, total / keys)
        budget = host_budget_of(host_cache, asked, all_bytes=total, free_bytes=free, platform=self._platform)
        return options | {"host_cache": f"{budget * stage.plan.expert_bytes // total}B"}

    def plan(self, starts: tuple[int, ...], *, host_cache: str | int, set_aside: int, **options: Any) -> Plan:
        """The options are `make_plan`'s, for each stage. All take the chunk and the batch that the tightest can."""
        spans = list(itertools.starmap(range, itertools.pairwise((0, *starts, self._count))))
        budget_bytes("host_cache", host_cache, 1)
        for option, field in (("parallel", "parallel"), ("prefill_chunk", "chunk")):
            options[option] = min(getattr(self._stage(*stage, **options).plan, field) for stage in enumerate(spans))
        stages = [self._stage(*stage, **options) for stage in enumerate(spans)]
        stages = [
            self._stage(i, layers, **options, **self._ram(i, stages, host_cache)) for i, layers in enumerate(spans)
        ]
        plans = [
            dataclasses.replace(stage.plan, scratch_bytes=stage.plan.scratch_bytes + set_aside) for stage in stages
        ]
        return dataclasses.replace(
            plans[0],
            dense_bytes=sum(plan.dense_bytes for plan in plans),
            state_bytes=sum(plan.state_bytes for plan in plans),
            scratch_bytes=sum(plan.scratch_bytes for plan in plans),
            pools=tuple(pool for plan in plans for pool in plan.pools),
            streaming=any(plan.streaming for plan in plans),
            kv_resident=next(filter(None, (plan.kv_resident for plan in plans)), None),
            kv_ram_bytes=sum(plan.kv_ram_bytes for plan in plans),
            stages=tuple(stage._replace(plan=plan) for stage, plan in zip(stages, plans, strict=True)),
        )
