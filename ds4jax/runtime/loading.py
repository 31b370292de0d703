"""Loading a model onto its devices. Every state that runs on it shares the weights, the pools and the programs."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from converters import Ds4jaxError, ModelFiles
from converters.arguments import file_path
from converters.draft import open_draft
from converters.model import settings_text
from ds4jax.experts.loading import PoolPlan, resident_pools, streaming_pools
from ds4jax.experts.profile import KEPT_BYTES, Profile, Uses, kept_path, read_kept, read_profile, uses_of, write_profile
from ds4jax.experts.server import ExpertServer
from ds4jax.experts.traffic import Traffic
from ds4jax.folders import trim
from ds4jax.memory import machine
from ds4jax.memory.kv_ram import KvRam, shrunk
from ds4jax.memory.pages import PAGE_TOKENS, Pages, blank_cache
from ds4jax.memory.plan import Plan, StagePlan, size_text
from ds4jax.memory.ram_pages import RamPages
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Blueprint, Compute, LayerCache, Model
from ds4jax.options import LoadOptions
from ds4jax.runtime.chunks import Chunks
from ds4jax.runtime.drafters.loading import DraftPools, Trained, load_head
from ds4jax.runtime.edits import Edits, read_edits
from ds4jax.runtime.identity import Identity, identify
from ds4jax.runtime.kernels import kernels_text
from ds4jax.runtime.mailbox import Mailbox
from ds4jax.runtime.opening import Planned
from ds4jax.runtime.pipeline import Pipeline
from ds4jax.runtime.split.pages import SplitPages
from ds4jax.runtime.split.peers import Peers
from ds4jax.runtime.stage import Stage
from ds4jax.runtime.steps import Pools
from ds4jax.runtime.vision import Vision, load_vision
from ds4jax.runtime.weights import FileWeights, footprint_of


@dataclasses.dataclass
class LoadedModel:
    files: ModelFiles
    plan: Plan
    compute: Compute
    pipeline: Pipeline
    peers: Peers
    identity: Identity
    head: Trained | None
    kv_rams: list[KvRam]
    kept_profile: Path | None
    vision: Vision | None
    draft_pools: DraftPools

    def __post_init__(self) -> None:
        self.device, self.vocab = self.peers.home, self.files.config["vocab_size"]
        shapes = (footprint := footprint_of(self.files, self.compute, 1, PAGE_TOKENS)).state
        self.chunks = Chunks(self.plan.chunk, self.plan.streaming, footprint.upper)
        self.spare_mailboxes = list[Mailbox]()
        self.runs_ahead = self.device.platform == "gpu"  # a step is queued before the last one's tokens are read
        self.warm: dict[Any, set[Any]] = {}  # for each kind of state, the programs that have run
        kind = RamPages if self.plan.kv_resident else Pages
        self.pages = (
            SplitPages(shapes, self.plan.stages, self.peers, kind) if self.plan.stages else kind(shapes, self.device)
        )

    def __str__(self) -> str:
        plan, checked = self.plan, any(stage.checker for stage in self.pipeline.stages.values())
        slots, experts = sum(pool.slots for pool in plan.pools), sum(pool.keys for pool in plan.pools)
        in_ram = sum(pool.host_slots for pool in plan.pools)
        kernels = "checked " * checked + kernels_text(self.compute.backend)
        held = f"streamed through {slots:,} slots" if plan.streaming else "resident"
        at_once = f", {plan.parallel} at once" if plan.parallel > 1 else ""
        in_slots = f" ({plan.kv_resident:,} resident)" if plan.kv_resident else ""
        devices = ", ".join(f"{stage.device.device_kind} from layer {stage.layers[0]}" for stage in plan.stages)
        return (
            f"{self.files.architecture} on {devices or self.device.device_kind}, {kernels} in {self.compute.dtype}, "
            f"context {plan.context:,}{in_slots}{at_once}; {experts:,} experts {held} ({size_text(plan.pool_bytes)})"
            + (f", and RAM holds {'all' if in_ram == experts else f'{in_ram:,}'}" if in_ram else "")
            + "; it takes images" * bool(self.vision)
        )

    def blank_caches(self, batch: int) -> list[LayerCache]:
        footprint = footprint_of(self.files, self.compute, batch, self.plan.context)
        shapes = (shrunk(footprint, self.plan.kv_resident) if self.plan.kv_resident else footprint).state
        return [blank_cache(shapes[layer], stage.device) for stage in self.pipeline.plans for layer in stage.layers]

    def traffic(self) -> Traffic | None:
        """Of this process's stages; None if all experts are resident."""
        if not self.plan.streaming:
            return None
        return sum(
            self.pipeline.survey(lambda pool: Traffic() + pool.count_traffic() if pool.cache else Traffic()), Traffic()
        )

    def uses(self) -> Uses:
        own = functools.reduce(dict.__or__, self.pipeline.survey(uses_of))
        return dict(itertools.chain(*(rows.items() for rows in self.peers.gather(own))))

    def keep_profile(self) -> None:
        """For the next start, unless the user named a profile or asked for none. A failure costs only speed."""
        if self.kept_profile:
            with contextlib.suppress(Ds4jaxError, OSError, jax.errors.JaxRuntimeError):
                self.kept_profile.parent.mkdir(parents=True, exist_ok=True)
                write_profile(self.kept_profile, self.uses())
                trim(self.kept_profile.parent, KEPT_BYTES)


def _serve(model: Model, pools: Pools, plans: Sequence[PoolPlan], profile: Profile) -> None:
    """Those that stream, for as long as the model lives."""
    if orders := {pool.pager: own.fill_order(profile) for pool, own in zip(pools, plans, strict=True) if pool.pager}:
        weakref.finalize(model, ExpertServer(orders).close).atexit = False


def _load_stage(
    planned: Planned,
    share: StagePlan,
    options: LoadOptions,
    edits: Edits,
    profile: Profile,
    advance: Callable[[int], None],
) -> tuple[Stage, Trained | None, str]:
    """The whole module is built, with hollow weights where they are another stage's, and those parts are dropped."""
    (files, draft, _, compute, *_), (device, layers, tensors, plan) = planned, share
    weights = FileWeights(files, device, advance, tensors, compute.backend)
    footprint, last = footprint_of(files, compute, 1, 1), layers.stop == len(files.expert_layouts)
    # The pools go first: each needs one unbroken stretch of memory.
    filling: contextlib.AbstractContextManager[Pools]
    if plan.streaming:
        pools = streaming_pools(files, plan.pools, profile, device, compute.backend, advance, options.pool_workers)
        filling = contextlib.nullcontext(pools)
    else:
        filling = resident_pools(files, plan.pools, device, compute.backend, advance)
    with filling as pools, jax.default_device(device):
        model = ARCHITECTURES[files.architecture](files.config, weights, compute)
        model.blueprint, model.owners = Blueprint(files.architecture, files.config, compute), footprint.owners
        operands, streamed = (model, compute, options.mtp_vocab, device, advance), bool(plan.draft_pools)
        head = load_head(draft, *operands, streamed=streamed) if draft and last else None
        model = edits.applied(model)
    model.blocks = nnx.List(model.blocks[layer] for layer in layers)
    if layers.start:
        model.embed = None  # type: ignore[assignment]
    if not last:
        model.head = None  # type: ignore[assignment]
    _serve(model, pools, plan.pools, profile)
    stage = Stage(
        model,
        pools,
        device,
        carry=footprint.carry,
        long_chunk=plan.long_chunk,
        prefetch=options.prefetch and plan.can_miss,
        check=options.check,
        tables=weights.tables,
    )
    return stage, head, weights.digest()


def _stream_drafter(planned: Planned, model: Model, advance: Callable[[int], None]) -> Pools:
    """Its file is opened again, and stays open with the pools' RAM for as long as the model lives."""
    files, draft, device, compute, plan, _ = planned
    if not (draft and plan.draft_pools):
        return ()
    draft, blank = open_draft(draft.path, files), max((pool.blank_profile for pool in plan.draft_pools), key=len)
    weakref.finalize(model, draft.close).atexit = False
    pools = streaming_pools(draft, plan.draft_pools, blank, device, compute.backend, advance)
    _serve(model, pools, plan.draft_pools, blank)
    return pools


def load_model(planned: Planned, options: LoadOptions, progress: Callable[[int, int], None] | None) -> LoadedModel:
    """`progress` is called with the bytes loaded, and their total. The files are closed once nothing reads them."""
    files, draft, device, compute, plan, mmproj = planned
    shape, done_bytes = (len(files.expert_layouts), files.config["expert_count"]), 0
    shares = plan.stages or (StagePlan(device, range(shape[0]), frozenset(files.tensors), plan),)
    peers = Peers([share.device for share in shares])
    local = {index: share for index, share in enumerate(shares) if machine.is_local(share.device)}

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += size_bytes
        if progress:
            progress(done_bytes, total_bytes)

    with peers.together():
        edits = read_edits(options, files)
        # Before the experts' RAM, which can do without being pinned.
        layers = footprint_of(files, compute, 1, plan.context).state
        kv_rams = [KvRam(layers, share) for share in local.values() if share.plan.kv_resident]
        path, keeps = options.expert_profile, options.auto_profile and plan.streaming and len(local) == len(shares)
        kept = kept_path(files) if keeps and not path else None
        profile = read_profile(file_path("expert_profile", path), shape) if path else read_kept(kept, shape)
        machine.keep_compiled_programs()
        if device.platform == "gpu":
            with contextlib.suppress(OSError):  # those who use it say what is lost
                machine.build_c_library()
        total_bytes = sum(share.plan.loaded_bytes(profile) for share in local.values())
        advance(0)
        loaded = {i: _load_stage(planned, share, options, edits, profile, advance) for i, share in local.items()}
        first = local[0].device if 0 in local else None
        vision = load_vision(mmproj, files, options, first, compute.dtype) if mmproj else None
        last, head, digest = loaded[max(loaded)]
        draft_pools = DraftPools(_stream_drafter(planned, last.model, advance), device)
    sizes = (
        plan.context,
        plan.chunk,
        plan.parallel,
        plan.kv_resident,
        vision and vision.rules,
        [share.layers for share in shares],
    )
    settled = str((digest, edits.digest, settings_text(files), *sizes, plan.streaming, compute.dtype, compute.kv))
    if any(other != settled for other in peers.gather(settled)):
        raise Ds4jaxError("the processes were not all given the same model and options")
    if plan.streaming or files.tables:
        weakref.finalize(last.model, files.close).atexit = False
    else:
        files.close()
    pipeline = Pipeline(shares, {index: own[0] for index, own in loaded.items()}, peers, files.config["vocab_size"])
    identity = identify(digest, files, draft, compute, peers, edits.digest, mmproj)
    return LoadedModel(files, plan, compute, pipeline, peers, identity, head, kv_rams, kept, vision, draft_pools)
