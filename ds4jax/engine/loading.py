"""From a model's name to an engine."""

import os
import warnings
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp

from converters import Ds4jaxError, open_model
from ds4jax.engine import machine
from ds4jax.engine.checks import one_of, whole
from ds4jax.engine.engine import Engine
from ds4jax.engine.plan import default_context, make_plan
from ds4jax.engine.weights import FileWeights
from ds4jax.experts.loading import load_pool
from ds4jax.experts.traffic import Traffic
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute, Footprint
from ds4jax.text import Tokenizer
from pallas_kernels import MIN_COMPUTE_CAPABILITY, WIDTH_MULTIPLE

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = ("auto", "float32", "bfloat16")


def _choose_compute(device: jax.Device, dtype: str, kernel_widths: tuple[int, ...]) -> Compute:
    if device.platform != "gpu" or dtype == "float32":
        return Compute("reference", jnp.dtype(dtype))
    if float(device.compute_capability) < MIN_COMPUTE_CAPABILITY:
        reason = f"the {device.device_kind} is older than Ampere"
    elif any(width % WIDTH_MULTIPLE for width in kernel_widths):
        reason = f"the model's widths {kernel_widths} are not all multiples of {WIDTH_MULTIPLE}"
    else:
        return Compute("gpu", jnp.dtype(dtype))
    warnings.warn(f"the GPU kernels are off, so this will be slow: {reason}", stacklevel=3)
    return Compute("reference", jnp.dtype(dtype))


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    context: int | None = None,
    expert_cache: str | int = "auto",
    host_cache: str | int = "auto",
    prefill_chunk: str | int = "auto",
    dtype: str = "auto",
    device: str = "auto",
    streaming: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Engine:
    """Loads a checkpoint folder, a GGUF file (any shard), a safetensors folder or a hub id.

    Args:
        context: the most tokens in a session; by default 32,768, or less if the model or the memory requires.
        expert_cache: device memory for routed experts: "auto", a size such as "12GiB", or a count of experts.
        host_cache: RAM for those that do not fit there, likewise; 0 reads every miss from disk.
        prefill_chunk: the most tokens in one prefill step.
        dtype: "bfloat16", the default on a GPU; or "float32", which always runs on the references.
        device: "auto", "cuda" or "cpu".
        streaming: read experts on demand even if they all fit.
        progress: called with the bytes loaded, and their total.
    """
    one_of("dtype", dtype, DTYPES)
    if not isinstance(model, str | os.PathLike):
        raise Ds4jaxError(f"the model must be a path or a hub id, not {model!r}")
    place, files = machine.find_device(device), open_model(model)
    try:
        architecture, device_bytes = ARCHITECTURES[files.architecture], machine.free_device_bytes(place)
        if dtype == "auto":
            dtype = "bfloat16" if place.platform == "gpu" else "float32"

        def footprint_at(context: int) -> Footprint:
            return architecture.footprint(files.config, batch=1, context=context, dtype=dtype)

        if context is None:
            context = default_context(files, footprint_at, device_bytes)
        context = whole("context", context, 1, files.config["context_length"])
        footprint = footprint_at(context)
        plan = make_plan(
            files,
            footprint,
            context=context,
            expert_cache=expert_cache,
            host_cache=host_cache,
            prefill_chunk=prefill_chunk,
            streaming=streaming,
            platform=place.platform,
            device_bytes=device_bytes,
            host_bytes=machine.free_host_bytes(),
        )
        tokenizer = Tokenizer(files.vocabulary, files.architecture)
        compute = _choose_compute(place, dtype, footprint.kernel_widths)
        machine.keep_compiled_programs()
        loaded, total = 0, plan.dense_bytes + (0 if plan.streaming else plan.pool_bytes)

        def advance(size_bytes: int) -> None:
            nonlocal loaded
            loaded += size_bytes
            if progress:
                progress(loaded, total)

        traffic = Traffic()
        # The pools go first: each needs one unbroken stretch of memory.
        pools = tuple(
            load_pool(
                files,
                pool,
                streaming=plan.streaming,
                device=place,
                backend=compute.backend,
                traffic=traffic,
                advance=advance,
            )
            for pool in plan.pools
        )
        module = architecture(files.config, FileWeights(files, place, advance), compute)
        engine = Engine(files, tokenizer, module, pools, plan, compute, place, traffic)
    except BaseException:
        files.close()
        raise
    if plan.streaming:
        weakref.finalize(engine._runner, files.close)
    else:
        files.close()
    return engine
