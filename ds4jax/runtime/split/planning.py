"""A plan for each card, and where to split if that is left open."""

import dataclasses
import functools
import itertools
import math
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from converters import Ds4jaxError, ModelFiles
from converters.model import TensorInfo
from ds4jax.checks import budget_bytes
from ds4jax.memory import machine
from ds4jax.memory.plan import SLACK_BYTES, Card, Plan, dense_size, host_budget_of, make_plan, state_size
from ds4jax.models.base import Footprint
from ds4jax.runtime.split.peers import Peers, is_local
from pallas_kernels.quant import ExpertLayout

WAITING_CHUNKS = 2  # hidden states on a card besides the one in work: one that has come, and one that is leaving
TYPICAL_CHUNK = 2048  # for which "auto" sets scratch aside


class Room(NamedTuple):
    """What a card can take."""

    device: jax.Device
    device_bytes: int
    host: str  # cards with the same one share their RAM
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
        self, files: ModelFiles, footprint_at: Callable[[int], Footprint], rooms: Sequence[Room], draft_bytes: int
    ) -> None:
        self._files, self._footprint_at, self._rooms, self._draft_bytes = files, footprint_at, rooms, draft_bytes
        self._count, self._platform = len(files.expert_layouts), rooms[0].device.platform

    def _share(self, layers: range) -> Any:
        """A head that is tied to the embedding, or a draft head, needs a copy of it on the last card."""
        files, last = self._files, layers.stop == self._count
        embeds = layers.start == 0 or (last and (self._draft_bytes or "output" not in files.tensors))

        def owns(name: str) -> bool:
            if name.startswith("blk."):
                return int(name.split(".")[1]) in layers
            return bool(embeds) if name == "token_embd" else last

        tensors = {name: info for name, info in files.tensors.items() if owns(name)}
        return _Share(files.config, tensors, files.expert_layouts[layers.start : layers.stop])

    def _footprint(self, layers: range, context: int) -> Footprint:
        own = self._footprint_at(context).of_layers(layers)
        waiting = WAITING_CHUNKS * 4 * math.prod(own.token_shape)
        return own._replace(scratch_bytes_per_token=own.scratch_bytes_per_token + waiting)

    def balanced(self, context: int) -> tuple[int, ...]:
        """The split at which the card with room for the smallest fraction of its experts has room for the most."""

        def fixed_bytes(layer: int) -> int:
            own = range(layer, layer + 1)
            draft_bytes = self._draft_bytes * (own.stop == self._count)
            return dense_size(self._share(own)) + state_size(self._footprint(own, context)) + draft_bytes

        fixed = [fixed_bytes(layer) for layer in range(self._count)]
        scratch = min(context, TYPICAL_CHUNK) * self._footprint(range(0), context).scratch_bytes_per_token + SLACK_BYTES

        @functools.cache
        def best(card: int, start: int) -> tuple[float, tuple[int, ...]]:
            """For this card and those after it."""

            def fraction(stop: int) -> float:
                spare = self._rooms[card].device_bytes - scratch - sum(fixed[start:stop])
                return spare / _expert_bytes(self._files, range(start, stop))

            if not (later := len(self._rooms) - 1 - card):
                return fraction(self._count), ()
            rests = {stop: best(card + 1, stop) for stop in range(start + 1, self._count - later + 1)}
            return max((min(fraction(stop), worst), (stop, *starts)) for stop, (worst, starts) in rests.items())

        return best(0, 0)[1]

    def _card(self, index: int, layers: range, **options: Any) -> Card:
        room, share = self._rooms[index], self._share(layers)
        options = {"host_cache": 0, "host_bytes": room.host_bytes} | options
        options |= {"device_bytes": room.device_bytes, "draft_bytes": self._draft_bytes * (layers.stop == self._count)}
        try:
            plan = make_plan(share, functools.partial(self._footprint, layers), platform=self._platform, **options)
        except Ds4jaxError as error:
            raise Ds4jaxError(f"card {index}, with layers {layers[0]} to {layers[-1]}: {error}") from None
        pools = tuple(pool._replace(layers=tuple(layers[i] for i in pool.layers)) for pool in plan.pools)
        return Card(room.device, layers, frozenset(share.tensors), dataclasses.replace(plan, pools=pools))

    def _ram(self, index: int, cards: Sequence[Card], host_cache: str | int) -> dict[str, Any]:
        """After any keys and values, a machine's cards that stream divide its RAM in proportion to their experts."""
        room, card = self._rooms[index], cards[index]
        near = [other.plan for other, its in zip(cards, self._rooms, strict=True) if its.host == room.host]
        free = room.host_bytes - sum(plan.kv_ram_bytes for plan in near)
        options = {"host_bytes": free + card.plan.kv_ram_bytes}
        if not card.plan.streaming:
            return options
        total = sum(plan.expert_bytes for plan in near if plan.streaming)
        keys = sum(pool.keys for plan in near if plan.streaming for pool in plan.pools)
        asked = budget_bytes("host_cache", host_cache, total / keys)
        budget = host_budget_of(host_cache, asked, all_bytes=total, free_bytes=free, platform=self._platform)
        return options | {"host_cache": f"{budget * card.plan.expert_bytes // total}B"}

    def plan(self, starts: tuple[int, ...], *, host_cache: str | int, set_aside: int, **options: Any) -> Plan:
        """The options are `make_plan`'s, for each card. All take the chunk and the batch that the tightest can."""
        spans = list(itertools.starmap(range, itertools.pairwise((0, *starts, self._count))))
        budget_bytes("host_cache", host_cache, 1)
        for option, field in (("parallel", "parallel"), ("prefill_chunk", "chunk")):
            options[option] = min(getattr(self._card(*card, **options).plan, field) for card in enumerate(spans))
        cards = [self._card(*card, **options) for card in enumerate(spans)]
        cards = [self._card(i, layers, **options, **self._ram(i, cards, host_cache)) for i, layers in enumerate(spans)]
        plans = [dataclasses.replace(card.plan, scratch_bytes=card.plan.scratch_bytes + set_aside) for card in cards]
        return dataclasses.replace(
            plans[0],
            dense_bytes=sum(plan.dense_bytes for plan in plans),
            state_bytes=sum(plan.state_bytes for plan in plans),
            scratch_bytes=sum(plan.scratch_bytes for plan in plans),
            pools=tuple(pool for plan in plans for pool in plan.pools),
            streaming=any(plan.streaming for plan in plans),
            kv_resident=next(filter(None, (plan.kv_resident for plan in plans)), None),
            kv_ram_bytes=sum(plan.kv_ram_bytes for plan in plans),
            cards=tuple(card._replace(plan=plan) for card, plan in zip(cards, plans, strict=True)),
        )
