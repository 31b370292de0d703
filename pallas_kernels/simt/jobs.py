"""Several independent kernels in one launch: each gets a run of the blocks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.simt.launch import FEW_BLOCKS, Kernel
from pallas_kernels.simt.memory import prefetch

SMALL_BYTES = 64 << 10  # an operand no larger is always prefetched: a whole step has passed since the cache had it
PREFETCHED_BYTES, LEAST_SHARE_BYTES = 8 << 20, 4096  # of one operand: about what arrives while a small kernel runs


class Job(NamedTuple):
    """`body(block, *operands, *out, *scratch)`, where each argument may be a pytree of refs.

    An operand made by `jax.new_ref` is updated in place.
    """

    name: str
    blocks: int
    body: Callable[..., None]
    operands: tuple[Any, ...]
    out: tuple[jax.ShapeDtypeStruct, ...] = ()
    scratch: tuple[Any, ...] = ()
    weights: tuple[Array, ...] = ()  # operands that it reads whole, in about the order of its blocks
    overlaps: bool = True  # whether it may start while another kernel runs


def _prefetch_share(ref: jax.Ref, block: Array, blocks: int) -> None:
    """The start of this block's share. The job's other blocks ask for theirs."""
    unit = 16 // ref.dtype.itemsize
    size = ref.size // unit * unit
    share = max(pl.cdiv(size, blocks * unit), LEAST_SHARE_BYTES // 16) * unit
    most = min(share, max(LEAST_SHARE_BYTES, PREFETCHED_BYTES // blocks) // 16 * unit)
    prefetch(ref, 0, block * share, lax.min(size - block * share, most))


def run(*jobs: Job) -> list[tuple[Array, ...]]:
    """Returns each job's outputs. No job may read what another writes. Earlier jobs tend to start first."""
    operands, operands_tree = jax.tree.flatten([job.operands for job in jobs])
    out, out_tree = jax.tree.flatten([job.out for job in jobs])
    bounds = [0, *itertools.accumulate(job.blocks for job in jobs)]
    scratch = [array for job in jobs for array in job.scratch]

    def in_turn(block: Array, index: int, body: Callable[[Array], None]) -> None:
        mine = (block >= bounds[index]) & (block < bounds[index + 1]) if len(jobs) > 1 else True
        pl.when(mine)(lambda: body(block - bounds[index]))

    def prefetch_for(job: Job, refs: Any, block: Array) -> None:
        for array, ref in zip(*map(jax.tree.leaves, (job.operands, refs)), strict=True):
            if any(array is own for own in job.weights) or 16 <= ref.size * ref.dtype.itemsize <= SMALL_BYTES:
                _prefetch_share(ref, block, job.blocks)

    def early(block: Array, *refs: jax.Ref) -> None:
        for i, own in enumerate(jax.tree.unflatten(operands_tree, refs[: len(operands)])):
            in_turn(block, i, functools.partial(prefetch_for, jobs[i], own))

    weights_bytes = sum(array.nbytes for job in jobs for array in job.weights)
    is_small = bounds[-1] <= FEW_BLOCKS or 0 < weights_bytes <= PREFETCHED_BYTES
    name = "_and_".join(job.name for job in jobs)

    def launch(block: Array, *refs: jax.Ref) -> None:
        rest = iter(refs)
        inputs, outputs = (
            jax.tree.unflatten(tree, itertools.islice(rest, len(leaves)))
            for tree, leaves in ((operands_tree, operands), (out_tree, out))
        )
        for i, job in enumerate(jobs):
            arguments = *inputs[i], *outputs[i], *itertools.islice(rest, len(job.scratch))
            in_turn(block, i, lambda own: job.body(own, *arguments))  # noqa: B023

    starts_early = is_small and all(job.overlaps for job in jobs)
    kernel = Kernel(name, bounds[-1], out, scratch, launch, early if starts_early else None)
    return jax.tree.unflatten(out_tree, kernel(*operands))
