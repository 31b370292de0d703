"""From a model's name to an engine."""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from converters import Ds4jaxError, ModelFiles, open_model
from converters.draft import open_draft
from ds4jax.engine import machine
from ds4jax.engine.cards import load_card, loaded_bytes
from ds4jax.engine.checks import file_path, limit_bytes, one_of, whole
from ds4jax.engine.engine import Engine
from ds4jax.engine.kernels import choose_backend, decoded_bytes, kernels_off, token_bytes
from ds4jax.engine.kv_ram import KvRam, shrunk
from ds4jax.engine.plan import Card, Plan, default_context, make_plan
from ds4jax.engine.speculation.head import head_bytes
from ds4jax.engine.split.peers import Peers, is_local
from ds4jax.engine.split.pipeline import Pipeline
from ds4jax.engine.split.planning import Planner, find_rooms
from ds4jax.engine.split.settings import checked_devices, choose_devices, split_setting
from ds4jax.experts.profile import read_profile
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute, Footprint
from ds4jax.text import Tokenizer

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = ("auto", "float32", "bfloat16")
KV_TYPES = ("auto", "int8")
VRAM_RESERVE_MIB = 512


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
    if resident and starts != ():
        raise Ds4jaxError("kv_resident is for one card: leave out either it or layer_split")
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

        budgets |= {"context": context, "process_bytes": psutil.Process().memory_info().rss}
        rooms = [room._replace(device_bytes=max(0, room.device_bytes - set_aside)) for room in rooms]
        draft_bytes = head_bytes(draft, context, dtype, kv_type)
        if len(rooms) > 1:
            with peers.together():
                planner = Planner(files, planned_at, rooms, draft_bytes)
                plan = planner.plan(starts or planner.balanced(context), set_aside=set_aside, **budgets)
        else:
            budgets |= {"device_bytes": rooms[0].device_bytes, "host_bytes": rooms[0].host_bytes}
            budgets |= {"kv_resident": resident}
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


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    context: int | None = None,
    expert_cache: str | int = "auto",
    host_cache: str | int = "auto",
    prefill_chunk: str | int = "auto",
    parallel: str | int = 1,
    gpu_memory: str = "auto",
    vram_reserve_mib: int = VRAM_RESERVE_MIB,
    expert_profile: str | os.PathLike[str] | None = None,
    prefetch: bool = True,
    dtype: str = "auto",
    kv: str = "auto",
    kv_resident: int | None = None,
    device: str = "auto",
    layer_split: str | int | Sequence[int] | None = None,
    streaming: bool = False,
    mtp: str | os.PathLike[str] | None = None,
    ple_gguf: str | os.PathLike[str] | None = None,
    kernels: str = "all",
    check: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Engine:
    """Loads a checkpoint folder, a GGUF file (any shard), a safetensors folder or a hub id.

    Args:
        context: the most tokens in a session; by default 32,768, or less if the model or the memory requires.
        expert_cache: device memory for routed experts: "auto", a size such as "12GiB", or a count of experts.
        host_cache: RAM for those that do not fit there, likewise; 0 reads every miss from disk.
        prefill_chunk: the most tokens in one prefill step; or "auto" or "auto:N", for as many as fit.
        parallel: plan memory for decoding this many sequences together; or "auto", for up to 8 if there is room.
        gpu_memory: a cap, such as "16GiB", on all that the process takes of the card.
        vram_reserve_mib: GPU memory to leave free.
        expert_profile: a file from `Engine.save_expert_profile`, if it exists. Its most used experts fill the pool.
        prefetch: fetch a guess at each layer's misses while the layer before it runs, if RAM holds every expert.
        dtype: "bfloat16", the default on a GPU; or "float32", which always runs on the references.
        kv: "int8" keeps the caches that grow with the context in 8 bits; "auto" keeps them in `dtype`.
        kv_resident: keep Qwen's keys and values in pinned RAM, and only this many tokens' on the device.
        device: "auto", "cuda" or "cpu".
        layer_split: the first layer of each further card, as in 26 or "16,32"; or "auto", for all, by their memory.
        streaming: page experts in on demand even if they all fit.
        mtp: a GGUF with the model's draft head, for speculative decoding.
        ple_gguf: the GGUF with Qwen's n-gram table, if that does not lie beside the model's other shards.
        kernels: "all", "none", those to turn off as in "-attention,-moe", or the only ones to use as in "matmul,moe".
        check: compare each kernel with its reference as the model runs, and raise at the first that differs.
        progress: called with the bytes loaded, and their total.
    """
    profile_path = None if expert_profile is None else file_path("expert_profile", expert_profile)
    with planned(
        model,
        context=context,
        dtype=dtype,
        kv=kv,
        kv_resident=kv_resident,
        device=device,
        gpu_memory=gpu_memory,
        vram_reserve_mib=vram_reserve_mib,
        expert_cache=expert_cache,
        host_cache=host_cache,
        prefill_chunk=prefill_chunk,
        parallel=parallel,
        streaming=streaming,
        mtp=mtp,
        ple_gguf=ple_gguf,
        kernels=kernels,
        check=check,
        layer_split=layer_split,
    ) as (files, draft, place, compute, plan):
        shape = len(files.expert_layouts), files.config["expert_count"]
        cards = plan.cards or (Card(place, range(shape[0]), frozenset(files.tensors), plan),)
        peers = Peers([card.device for card in cards])
        local = {index: card for index, card in enumerate(cards) if is_local(card.device)}
        done_bytes, kv_ram = 0, None
        if plan.kv_resident:  # before the experts' RAM, which can do without being pinned
            footprint = ARCHITECTURES[files.architecture].footprint
            layers = footprint(files.config, batch=1, context=plan.context, dtype=compute.dtype, kv=compute.kv).state
            kv_ram = KvRam(layers, place, sorted({1, plan.parallel}))

        def advance(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            if progress:
                progress(done_bytes, total_bytes)

        with peers.together():
            profile = read_profile(profile_path, shape) if profile_path else np.zeros(shape, np.float32)
            tokenizer = Tokenizer(files.vocabulary, files.architecture)
            machine.keep_compiled_programs()
            total_bytes = sum(loaded_bytes(card, profile) for card in local.values())
            loaded = [
                load_card(files, draft, card, compute, profile, advance, prefetch=prefetch, check=check)
                for card in local.values()
            ]
        runner, head, digest, token_shape = loaded[-1]
        settled = str((digest, plan.context, plan.chunk, plan.streaming, compute.dtype, kv, [c.layers for c in cards]))
        if any(other != settled for other in peers.gather(settled)):
            raise Ds4jaxError("the processes were not all given the same model and options")
        runners = dict(zip(local, (card.runner for card in loaded), strict=True))
        runs = Pipeline(cards, runners, peers, token_shape, files.config["vocab_size"]) if plan.cards else runner
        engine = Engine(
            files, tokenizer, runs, plan, compute, digest=digest, draft_head=head, peers=peers, kv_ram=kv_ram
        )
    if plan.streaming or files.tables:
        weakref.finalize(runner.model, files.close).atexit = False
    else:
        files.close()
    return engine
