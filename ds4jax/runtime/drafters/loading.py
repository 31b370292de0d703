"""Planning for a drafter that has weights of its own, and loading it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import jax

from converters import ModelFiles
from converters.architectures.dspark import NAME as DSPARK
from ds4jax.experts.loading import resident_pools, settling
from ds4jax.experts.pool import Pool
from ds4jax.memory.plan import DraftBytes, dense_size, whole_pools
from ds4jax.models import DRAFT_HEADS, dspark
from ds4jax.models.base import Compute, Footprint, Model
from ds4jax.runtime import programs
from ds4jax.runtime.drafters.dspark import Dspark
from ds4jax.runtime.drafters.head import Head
from ds4jax.runtime.steps import Pools, Tap
from ds4jax.runtime.weights import FileWeights, footprint_of

type Trained = Head | Dspark  # each has its module as `layer`, and the `size` of a step that suits it


class DraftPools:
    """A drafter's that stream, if any. Every runner's steps consume them, one at a time."""

    def __init__(self, pools: Pools, device: jax.Device) -> None:
        self.pools, self._device, self._lock = list(pools), device, threading.Lock()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[list[Pool]]:
        """As a stage's."""
        with self._lock if self.pools else contextlib.nullcontext(), settling(self.pools, self._device):
            yield self.pools


def head_bytes(
    files: ModelFiles | None, main: ModelFiles, vocab: int | None, compute: Compute, context: int
) -> DraftBytes:
    if files is None:
        return DraftBytes()
    rows, words = main.tensors["output"].packed_shape
    experts = sum(pool.expert_bytes for pool in whole_pools(files))
    weights = dense_size(files) + experts + (4 * words * vocab if vocab and vocab < rows else 0)
    if files.architecture != DSPARK:
        return DraftBytes(weights, footprint_of(files, compute, 1, context).state_bytes)
    rings, taps = dspark.ring_shapes(dspark.config_of(files.config), 1, compute), files.config["dspark.taps"]
    tapped = 4 * len(taps) * files.config["embedding_length"]
    return DraftBytes(weights, Footprint((rings,)).state_bytes, tapped, min(taps), whole_pools(files))


def load_head(
    files: ModelFiles,
    main: Model,
    compute: Compute,
    vocab: int | None,
    device: jax.Device,
    advance: Callable[[int], None],
    *,
    streamed: bool,
) -> Trained:
    """`advance` is told of the bytes loaded. Experts that are `streamed` are left out."""
    keys, plans = files.config, () if streamed else whole_pools(files)
    kind = dspark.Dspark if files.architecture == DSPARK else DRAFT_HEADS[files.architecture]
    with resident_pools(files, plans, device, compute.backend, advance) as pools:
        module = kind(keys, FileWeights(files, device, advance), compute, main, vocab)
    if isinstance(module, dspark.Dspark):
        taps = tuple(Tap(layer, dspark.tap) for layer in keys["dspark.taps"])
        return Dspark(programs.flatten([module])[0], pools, taps, 1 + keys["dspark.block_size"])
    footprint = functools.partial(footprint_of, files, compute)
    return Head(programs.flatten([module])[0], pools[0], footprint, (Tap(len(main.blocks) - 1),), module.cost)
