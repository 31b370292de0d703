"""From an operation to its kernels' machine code, for a card that need not be present.

Pallas and Mosaic make the PTX, and give it out only as a dump. It begins with a line for each buffer, which tells which
parameter that became. Those lines are not PTX, so Mosaic stops there, and does not go on to build a launcher.
"""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
from jax.experimental import topologies
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.binaries import overlap
from pallas_kernels.binaries.tasks import Binary, Call, Task
from pallas_kernels.simt import launch, lowering

# Only the architecture matters.
_CARD = """
platform_name: "CUDA"
device_description_str: "sm_{major}{minor}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  driver_version: "13.0.0" runtime_version: "13.0.0"
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 80 fpus_per_core: 128 clock_rate_ghz: 1.7
  memory_bandwidth: 900000000000 l2_cache_size: 6291456 device_memory_size: 1099511627776
}}
"""
# Shared memory is declared, if it can be. For a kernel that is given some at its launch, XLA gives up most of the L1
# cache, and products then take half as long again.
MAX_STATIC_BYTES = 48 << 10
_SHARED = r"(?:\.extern )?\.shared \.align \d+ \.b8 (\w+)(?:\[\])?;"
_BUFFER = r"^\s*buffer (\d+), (%\w+);"


def leave_the_gpu_alone() -> None:
    """For a process that only assembles, before JAX starts."""
    os.environ.pop("MOSAIC_GPU_DUMP_TO", None)
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", CUDA_VISIBLE_DEVICES="", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


@functools.cache
def card(architecture: str) -> jax.Device:
    major, minor = map(int, architecture.split("."))
    config = _CARD.format(major=major, minor=minor, features="ACCELERATED_FEATURES" if major > 8 else "NONE")
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


@contextlib.contextmanager
def _captured() -> Iterator[IO[str]]:
    """What C++ prints."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        saved = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            yield log
        finally:
            os.dup2(saved, 1)
            os.close(saved)


def _name_buffers(*memrefs: ir.Value) -> None:
    for place, memref in enumerate(memrefs):
        address = llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memref))
        lowering.ptx(f"buffer {place}, $0;", [address])


def _ptx(call: Call, device: jax.Device, overlaps: bool) -> str:
    (kernel, operands, in_place), place = call, jax.sharding.SingleDeviceSharding(device)
    leaves, tree = jax.tree.flatten(operands)

    def body(block: jax.Array, *refs: Any) -> None:
        lowering.emit(_name_buffers, jax.tree.leaves(refs[: len(refs) - len(kernel.scratch)]))
        if overlaps and kernel.early:
            kernel.early(block, *refs)
        if overlaps:
            overlap.await_earlier()
        kernel.body(block, *refs)

    def run(*arrays: jax.Array) -> Any:
        given = [jax.new_ref(x) if i in in_place else x for i, x in enumerate(arrays)]
        return kernel._replace(body=body).in_pallas(*jax.tree.unflatten(tree, given)), [given[i][...] for i in in_place]

    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in leaves)
    lowered, failure = jax.jit(run, donate_argnums=in_place).lower(*shapes), None
    with _captured() as log:
        try:
            lowered.compile({"xla_gpu_autotune_level": 0})
        except jax.errors.JaxRuntimeError as error:
            failure = error
        log.seek(0)
        if not (found := re.search(r"^\.version.*?^\}", log.read(), re.MULTILINE | re.DOTALL)):
            raise RuntimeError(f"Mosaic made no PTX of {kernel.name}: {failure}")
    return re.sub(r"(?m)^\s*\.loc\s.*\n", "", found[0])


def buffers_of(ptx: str) -> list[int]:
    """For each parameter, the buffer whose line has its address."""
    sources = dict(re.findall(r"(?m)^\s*(?:ld\.param|cvta|mov)\S*\s+(%rd\d+), \[?([%\w]+)\]?;", ptx))
    places = {}
    for place, source in re.findall(_BUFFER, ptx, re.MULTILINE):
        while source.startswith("%"):
            source = sources[source]
        places[source] = int(place)
    return [places[name] for name in re.findall(r"(?m)^\s*\.param .* (\w+_param_\d+)", ptx)]


def cuda_program(name: str) -> str:
    return shutil.which(name, path=f"{mgpu.core.cuda_root}/bin") or name


def assembled(ptx: str, ptxas: str) -> tuple[bytes, str]:
    """The machine code, and the report. Mosaic may name a later version of PTX than CUDA 12 knows, but uses none."""
    (target,) = re.findall(r"\.target (\w+)", ptx)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        result = subprocess.run([ptxas, "-v", f"-arch={target}", source, "-o", cubin], capture_output=True, text=True)
        if known := re.search(r"Unsupported (\.version \S+); current version is '(.*)'", result.stderr):
            return assembled(ptx.replace(known[1], f".version {known[2]}", 1), ptxas)
        if result.returncode:
            raise RuntimeError(f"ptxas refused it: {result.stderr}")
        return cubin.read_bytes(), result.stderr


def _binary(number: int, call: Call, device: jax.Device, overlaps: bool) -> Binary:
    kernel, ptx = call.kernel, _ptx(call, device, overlaps)
    (entry,), given_bytes = re.findall(r"\.entry (\w+)", ptx), kernel.shared_bytes
    name, ptxas = f"{entry}_{number:x}", cuda_program("ptxas")
    text = re.sub(_BUFFER, "", ptx, flags=re.MULTILINE).replace(entry, name)
    if 0 < given_bytes <= MAX_STATIC_BYTES:
        text, count = re.subn(_SHARED, rf".shared .align {launch.SHARED_ALIGNMENT} .b8 \1[{given_bytes}];", text)
        given_bytes *= not count and ".shared" in text
    shape = kernel.blocks, given_bytes, overlaps and bool(kernel.early), buffers_of(ptx)
    return Binary(
        number, name, *shape, *assembled(text.replace("\n)", f", .param .s64 {overlap.PARAMETER})", 1), ptxas)
    )


def assemble(task: Task) -> list[Binary]:
    device = card(task.architecture)
    with jax.default_device(device), launch.portable(task.portable), jax.enable_x64(task.x64):
        return [_binary(number, call, device, task.overlaps) for number, call in task.calls().items()]
