"""Opening a model, and deciding how to run it. Nothing is loaded yet."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from converters import Ds4jaxError, ModelFiles
from converters.architectures.yarn import stretched
from converters.arguments import file_path
from converters.downloads import Downloads, Source, catalogue_entry
from converters.draft import open_draft
from converters.hub_names import Role
from converters.mmproj import Mmproj
from converters.opening import open_found
from ds4jax.checks import kernels_off, limit_bytes, split_setting, whole
from ds4jax.console import Wait
from ds4jax.memory import machine
from ds4jax.memory.kv_ram import shrunk
from ds4jax.memory.outline import drafter_pays
from ds4jax.memory.plan import Plan, Room, default_context, make_plan, size_text
from ds4jax.models.base import Compute, Footprint
from ds4jax.options import LoadOptions
from ds4jax.runtime.drafters.loading import head_bytes
from ds4jax.runtime.edits import read_edits
from ds4jax.runtime.kernels import choose_backend, decoded_bytes, token_bytes
from ds4jax.runtime.split.peers import Peers
from ds4jax.runtime.split.planning import Planner, find_rooms
from ds4jax.runtime.split.settings import checked_devices, choose_devices
from ds4jax.runtime.vision import encoder_bytes, open_encoder, rules_of
from ds4jax.runtime.weights import footprint_of
from ds4jax.runtime.widened import widened
from ds4jax.text import read_text

# The bytes of device memory to set aside for training, from the files and the context.
type Reserve = Callable[[ModelFiles, int], int]


class Planned(NamedTuple):
    files: ModelFiles
    draft: ModelFiles | None
    device: jax.Device  # this process's first
    compute: Compute
    plan: Plan
    mmproj: Mmproj | None


def gpu_limits(options: LoadOptions) -> machine.GpuLimits:
    return machine.GpuLimits(limit_bytes("gpu_memory", options.gpu_memory), options.vram_reserve_mib * machine.MIB)


def open_with(model: Source, options: LoadOptions, downloads: Downloads) -> ModelFiles:
    """With the table and the chat template that the options name. What `downloads` has not fetched is hollow."""
    template = None if options.chat_template is None else read_text(options.chat_template)
    if template is not None and not template.strip():
        raise Ds4jaxError(f"{options.chat_template}: the chat template is empty")
    files = open_found(model, options.ple_gguf, downloads)
    files.vocabulary = dataclasses.replace(files.vocabulary, chat_template=template or files.vocabulary.chat_template)
    return files


def _with_rope_options(files: ModelFiles, options: LoadOptions) -> Mapping[str, Any]:
    kind, factor, original, config = options.rope_scaling, options.rope_scale, options.yarn_orig_ctx, files.config
    if kind or factor or original:
        if files.architecture != "qwen4exp":
            raise Ds4jaxError(f"rope_scaling, rope_scale and yarn_orig_ctx are for Qwen, not {files.architecture}")
        config = stretched(files.path, config, kind or "yarn", factor and float(factor), original and int(original))
    if files.architecture == "qwen4exp" and (context := options.context or 0) > (most := config["context_length"]):
        factor = math.ceil(context / config.get("rope.scaling.original_context_length", most))
        raise Ds4jaxError(
            f"context must be from 1 to {most:,}, not {context:,}; that needs YaRN, with rope_scale {factor}"
        )
    return config


def _own_draft(
    model: Source, files: ModelFiles, options: LoadOptions, room: Room, downloads: Downloads
) -> ModelFiles | None:
    """The head that a short name brings. Nobody asked for it, so the model runs without it if it cannot be had."""
    if not (options.auto_mtp and (entry := catalogue_entry(model)) and drafter_pays(entry, options, room)):
        return None
    try:
        return open_draft(downloads.path(model, Role.DRAFT), files)
    except Ds4jaxError as error:
        downloads.drop(model, Role.DRAFT)
        warnings.warn(f"running without the draft head: {downloads.plain(error)}", stacklevel=2)
        return None


@contextlib.contextmanager
def _explaining(reserved_bytes: int) -> Iterator[None]:
    try:
        yield
    except Ds4jaxError as error:
        if not reserved_bytes:
            raise
        raise Ds4jaxError(
            f"training needs {size_text(reserved_bytes)}, or less with a shorter context. Beside that, {error}"
        ) from None


@contextlib.contextmanager
def planned(model: Source, options: LoadOptions, reserve: Reserve | None = None) -> Iterator[Planned]:
    """Opens a model and any draft head, and decides how to run them. The model stays open unless an exception comes.

    What is on the hub is downloaded only once there is a plan for it. Free memory is then looked at again.
    """
    with Downloads() as downloads:
        with previewed(model, options, downloads, reserve) as opened:
            peers = Peers([stage.device for stage in opened.plan.stages])
            if not any(peers.gather(bool(downloads.pending))):
                yield opened
                return
            opened.files.close()
        with peers.together():
            downloads.fetch()
        with previewed(model, options, downloads, reserve) as opened:
            yield opened


@contextlib.contextmanager
def previewed(
    model: Source, options: LoadOptions, downloads: Downloads, reserve: Reserve | None = None
) -> Iterator[Planned]:
    """Likewise, but it downloads nothing: what `downloads` has not yet fetched is hollow."""
    file_path("the model", model)  # before a device is started
    limits, starts = gpu_limits(options), split_setting("layer_split", options.layer_split)
    place = machine.find_device(options.device, limits, None if starts is None else len(starts) + 1)
    devices = choose_devices(starts, place)
    peers, files, draft, mmproj, resident = Peers(devices), None, None, None, options.kv_resident
    opening = contextlib.ExitStack()
    try:
        (wait := opening.enter_context(Wait("opening")))(0, 3)
        with peers.together():
            files = open_with(model, options, downloads)
            wait(1, 3)
            files.config = _with_rope_options(files, options)
            edits_bytes = read_edits(options, files).size_bytes
            devices = checked_devices(devices, starts, len(files.expert_layouts))
            if options.mtp is not None and not peers.alone:
                raise Ds4jaxError("mtp needs every card in one process: leave it out, and spec drafts by lookup")
            draft = None if options.mtp is None else open_draft(downloads.path(options.mtp, Role.DRAFT), files)
            mmproj = open_encoder(model, files, options, downloads)
        rooms = find_rooms(devices, limits, peers)
        if not draft and len(rooms) == 1:
            draft = _own_draft(model, files, options, rooms[0], downloads)
        dtype = options.dtype if options.dtype != "auto" else "bfloat16" if place.platform == "gpu" else "float32"
        compute = Compute("reference", jnp.dtype(dtype), None if options.kv == "auto" else options.kv)
        files, draft = widened(files, compute.dtype), draft and widened(draft, compute.dtype)

        @functools.cache
        def footprint_at(context: int) -> Footprint:
            try:
                footprint = footprint_of(files, compute, 1, context)
            except ValueError as error:
                raise Ds4jaxError(f"kv {options.kv} does not suit this model: {error}") from None
            if resident and not footprint.sparse:
                raise Ds4jaxError(
                    f"kv_resident is for Qwen, not {files.architecture}: DeepSeek's cache is already small, "
                    "and Granite reads all of its own for every token"
                )
            return shrunk(footprint, resident) if resident and resident < context else footprint

        wait(2, 3)
        widths, head_at = footprint_at(1).kernel_widths, functools.partial(head_bytes, draft, files, options.mtp_vocab)
        free_bytes = sum(room.device_bytes for room in rooms) - head_at(compute, 1).weights
        context = options.context or default_context(files, footprint_at, free_bytes)
        context = whole("context", context, 1, files.config["context_length"])
        oldest = min(filter(machine.is_local, devices), key=lambda gpu: float(getattr(gpu, "compute_capability", 0)))
        backend = choose_backend(oldest, options.dtype, widths, kernels_off("kernels", options.kernels))
        on_references = footprint_of(files, Compute("reference", "float32"), 1, context)
        per_token = token_bytes(footprint_at(context), on_references, backend, check=options.check)
        tapped = head_at(compute, 1).tapped
        set_aside = decoded_bytes(files, backend, check=options.check) + edits_bytes
        set_aside += (reserved := reserve(files, context) if reserve else 0)
        rules = mmproj and rules_of(mmproj, options.image_max_tokens)
        encoder = encoder_bytes(mmproj, rules, place.platform, compute.dtype) if mmproj and rules else (0, 0)

        def planned_at(context: int) -> Footprint:
            own = footprint_at(context)._replace(scratch_bytes_per_token=per_token, encoder_bytes=encoder)
            return own.holding(tapped)

        rooms = [r._replace(device_bytes=max(0, r.device_bytes - set_aside), set_aside=set_aside) for r in rooms]
        options = dataclasses.replace(options, context=context)
        if len(rooms) > 1:
            with peers.together():
                planner = Planner(files, planned_at, rooms, head_at(compute, context))
                plan = planner.plan(starts or planner.balanced(context), options)
        else:
            with _explaining(reserved):
                plan = make_plan(files, planned_at, options, rooms[0], head_at(compute, context))
        opening.close()
        yield Planned(files, draft, place, dataclasses.replace(compute, backend=backend), plan, mmproj)
    except BaseException:
        if files:
            files.close()
        raise
    finally:
        opening.close()
        if draft:
            draft.close()
        if mmproj:
            mmproj.close()
