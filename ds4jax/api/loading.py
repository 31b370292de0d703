"""From a model's name to an engine."""

import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from converters import Ds4jaxError
from ds4jax.api.engine import Engine
from ds4jax.checks import file_path
from ds4jax.experts.profile import read_profile
from ds4jax.memory import machine
from ds4jax.memory.kv_ram import KvRam
from ds4jax.memory.plan import Card
from ds4jax.models import ARCHITECTURES
from ds4jax.runtime.cards import load_card, loaded_bytes
from ds4jax.runtime.opening import planned
from ds4jax.runtime.split.peers import Peers, is_local
from ds4jax.runtime.split.pipeline import Pipeline
from ds4jax.text import Tokenizer

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VRAM_RESERVE_MIB = 512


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
        footprint = ARCHITECTURES[files.architecture].footprint(
            files.config, batch=1, context=plan.context, dtype=compute.dtype, kv=compute.kv
        )
        token_shape, done_bytes = footprint.token_shape, 0

        def advance(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            if progress:
                progress(done_bytes, total_bytes)

        with peers.together():
            # Before the experts' RAM, which can do without being pinned.
            kv_rams = [KvRam(footprint.state, card) for card in local.values() if card.plan.kv_resident]
            profile = read_profile(profile_path, shape) if profile_path else np.zeros(shape, np.float32)
            tokenizer = Tokenizer(files.vocabulary, files.architecture)
            machine.keep_compiled_programs()
            total_bytes = sum(loaded_bytes(card, profile) for card in local.values())
            loaded = [
                load_card(files, draft, card, compute, profile, advance, token_shape, prefetch=prefetch, check=check)
                for card in local.values()
            ]
        runner, head, digest = loaded[-1]
        sizes = plan.context, plan.chunk, plan.kv_resident, [card.layers for card in cards]
        settled = str((digest, *sizes, plan.streaming, compute.dtype, kv))
        if any(other != settled for other in peers.gather(settled)):
            raise Ds4jaxError("the processes were not all given the same model and options")
        runners = dict(zip(local, (card.runner for card in loaded), strict=True))
        runs = Pipeline(cards, runners, peers, token_shape, files.config["vocab_size"]) if plan.cards else runner
        engine = Engine(
            files, tokenizer, runs, plan, compute, digest=digest, draft_head=head, peers=peers, kv_rams=kv_rams
        )
    if plan.streaming or files.tables:
        weakref.finalize(runner.model, files.close).atexit = False
    else:
        files.close()
    return engine
