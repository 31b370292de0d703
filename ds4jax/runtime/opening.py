"""Opening a model, and deciding how to run it. Nothing is loaded yet."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from converters import Ds4jaxError, ModelFiles, open_model
from converters.draft import open_draft
from ds4jax.checks import file_path, limit_bytes, one_of, whole
from ds4jax.memory import machine
from ds4jax.memory.kv_ram import shrunk
from ds4jax.memory.plan import Plan, default_context, make_plan
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute, Footprint
from ds4jax.runtime.drafters.head import head_bytes
from ds4jax.runtime.kernels import choose_backend, decoded_bytes, kernels_off, token_bytes
from ds4jax.runtime.split.peers import Peers, is_local
from ds4jax.runtime.split.planning import Planner, find_rooms
from ds4jax.runtime.split.settings import checked_devices, choose_devices, split_setting

DTYPES = ("auto", "float32", "bfloat16")
KV_TYPES = ("auto", "int8")


@contextlib.contextmanager
def planned(
    model: str | os.PathLike[str],
    *,
    context: int | None,
    dtype: str,
    kv: str,
    device: str,
    gpu_memory: str,
    vram_reserve_mib: int,
    mtp: str | os.PathLike[str] | None,
    ple_gguf: str | os.PathLike[str] | None = None,
    kernels: str = "all",
    check: bool = False,
    layer_split: str | int | Sequence[int] | None = None,
    kv_resident: int | None = None,
    **budgets: Any,
) -> Iterator[tuple[ModelFiles, ModelFiles | None, jax.Device, Compute, Plan]]:
    """Opens a model and any draft head, and decides how to run them. The model stays open unless an exception comes."""
    one_of("dtype", dtype, DTYPES)
    off = kernels_off("kernels", kernels)
    if not isinstance(check, bool):
        raise Ds4jaxError(f"check must be True or False, not {check!r}")
    kv_type = None if one_of("kv", kv, KV_TYPES) == "auto" else kv
    if not isinstance(model, str | os.PathLike):
        raise Ds4jaxError(f"the model must be a path or a hub id, not {model!r}")
    reserve_bytes = whole("vram_reserve_mib", vram_reserve_mib, 0) * machine.MIB
    limits = machine.GpuLimits(limit_bytes("gpu_memory", gpu_memory), reserve_bytes)
    table_path = None if ple_gguf is None else file_path("ple_gguf", ple_gguf)
    starts = split_setting("layer_split", layer_split)
    resident = None if kv_resident is None else whole("kv_resident", kv_resident, 1)
    place = machine.find_device(device, limits, None if starts is None else len(starts) + 1)
    devices = choose_devices(starts, place)
    peers, files, draft = Peers(devices), None, None
    try:
        with peers.together():
            files = open_model(model, table_path)
            devices = checked_devices(devices, starts, len(files.expert_layouts))
            if mtp is not None and not peers.alone:
                raise Ds4jaxError("mtp needs every card in one process: leave it out, and spec drafts by lookup")
            draft = None if mtp is None else open_draft(mtp, files)
        architecture, rooms = ARCHITECTURES[files.architecture], find_rooms(devices, limits, peers)
        device_bytes = sum(room.device_bytes for room in rooms)
        if dtype == "auto":
            dtype = "bfloat16" if place.platform == "gpu" else "float32"

        @functools.cache
        def footprint_at(context: int) -> Footprint:
            try:
                footprint = architecture.footprint(files.config, batch=1, context=context, dtype=dtype, kv=kv_type)
            except ValueError as error:
                raise Ds4jaxError(f"kv {kv} does not suit this model: {error}") from None
            if resident and not footprint.sparse:
                raise Ds4jaxError(
                    f"kv_resident is for Qwen, not {files.architecture}: DeepSeek's cache is already small, "
                    "and Granite reads all of its own for every token"
                )
            return shrunk(footprint, resident) if resident and resident < context else footprint

        if context is None:
            context = default_context(files, footprint_at, device_bytes - head_bytes(draft))
        context = whole("context", context, 1, files.config["context_length"])
        oldest = min(filter(is_local, devices), key=lambda card: float(getattr(card, "compute_capability", 0)))
        backend = choose_backend(oldest, dtype, footprint_at(context).kernel_widths, off)
        on_references = architecture.footprint(files.config, batch=1, context=context, dtype="float32")
        per_token = token_bytes(footprint_at(context), on_references, backend, check=check)
        set_aside = decoded_bytes(files, backend, check=check)

        def planned_at(context: int) -> Footprint:
            return footprint_at(context)._replace(scratch_bytes_per_token=per_token)

        budgets |= {"context": context, "kv_resident": resident, "process_bytes": psutil.Process().memory_info().rss}
        rooms = [room._replace(device_bytes=max(0, room.device_bytes - set_aside)) for room in rooms]
        draft_bytes = head_bytes(draft, context, dtype, kv_type)
        if len(rooms) > 1:
            with peers.together():
                planner = Planner(files, planned_at, rooms, draft_bytes)
                plan = planner.plan(starts or planner.balanced(context), set_aside=set_aside, **budgets)
        else:
            budgets |= {"device_bytes": rooms[0].device_bytes, "host_bytes": rooms[0].host_bytes}
            plan = make_plan(files, planned_at, platform=place.platform, draft_bytes=draft_bytes, **budgets)
            plan = dataclasses.replace(plan, scratch_bytes=plan.scratch_bytes + set_aside)
        yield files, draft, place, Compute(backend, jnp.dtype(dtype), kv_type), plan
    except BaseException:
        if files:
            files.close()
        raise
    finally:
        if draft:
            draft.close()
