"""The owner of a state on the device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

from ds4jax.collector import collecting_seldom
from ds4jax.console import Wait
from ds4jax.memory.pages import PAGE_TOKENS, Pages, blank_cache
from ds4jax.messages import Image
from ds4jax.models.base import Batch, LayerCache, places
from ds4jax.options import DraftOptions
from ds4jax.runtime import programs, revisions
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.decoder import Decoder
from ds4jax.runtime.drafters.base import Drafter
from ds4jax.runtime.drafters.lookup import Lookup
from ds4jax.runtime.faults import StateLost
from ds4jax.runtime.loading import LoadedModel
from ds4jax.runtime.positions import positions_of
from ds4jax.runtime.sampler import Logprobs
from ds4jax.runtime.scoring import score
from ds4jax.runtime.steps import Carry
from ds4jax.runtime.work import Copy, Decode, Prefill, Read, Start, Work, Write

PIECE = 512  # the most tokens that a drafter is shown at once: the plan has room for that beside a chunk
CHUNKS_PER_STAGE = 4  # in a lone sequence's work, for each stage but one: the stages overlap only within it
TRACING, COMPILING, RUNNING = range(30), range(30, 90), range(90, 100)  # a warm-up's progress, in percent

type Task = tuple[Callable[..., None], Any]  # a part of a warm-up, and its argument
type Progress = Callable[[int, int], None]  # is told how much is done, and of how much


@programs.program(donate_argnums=1)
def _observe(drafter: Drafter, cache: LayerCache, taps: list[Carry], batch: Batch) -> LayerCache:
    size = min(PIECE, batch.tokens.shape[1])

    def show(index: Array, cache: LayerCache) -> LayerCache:
        return drafter.observe(cache, places(taps, index * size, size), batch.part(index * size, size))

    return lax.fori_loop(0, -(-batch.lengths.max() // size), show, cache)


only = jax.jit(lambda logits: logits[0, 0])
_draft_pages = functools.cache(lambda tree, leaves, device: Pages([jax.tree.unflatten(tree, leaves)], device))


class ModelRunner:
    """Does work on a table of slots, for one thread at a time. After any exception, every slot is empty."""

    def __init__(self, model: LoadedModel, slots: int = 1, drafts: DraftOptions | None = None) -> None:
        """Nothing is allocated until it is needed. Without `drafts`, even a model with a head has no drafter."""
        self.model, self.slots, self.chunks = model, slots, model.chunks
        usual = model.head.size if model.head else 0
        size = 0 if not drafts else usual if drafts.spec is None else drafts.spec
        self._drafter: Drafter | None = (model.head or Lookup()) if size > 1 else None
        self._taps, self._pages = self._drafter.taps if self._drafter else (), [model.pages]
        if self._drafter:
            leaves, tree = jax.tree.flatten(self._drafter.cache_shapes(1, PAGE_TOKENS))
            self._pages.append(_draft_pages(tree, tuple(leaves), model.device))
        self._decoder = Decoder(model, slots, self._drafter, max(1, size), drafts.spec_min_p if drafts else 0)
        self._rams = [(ram, ram.lend(self, slots)) for ram in model.kv_rams]
        self.layout = "+".join(map(str, self._pages))  # of a snapshot's bytes
        self.depth = max(1, CHUNKS_PER_STAGE * (len(model.pipeline.plans) - 1))
        self._revision = revisions.revision(model)

    @property
    def stamp(self) -> str:
        """Of all that the layers' state depends on, but for the tokens."""
        return self.model.identity.state + self._revision

    @property
    def origin(self) -> str:
        """Likewise, for a snapshot's bytes."""
        return f"{self.stamp} {self.model.identity.head * (self._drafter is self.model.head)} {self.layout}"

    def renew(self) -> bool:
        """Whether the module has been edited or replaced since the last call. If so, every slot is now empty."""
        before, self._revision = self._revision, revisions.revision(self.model)
        if changed := before != self._revision:
            self.reset()
        return changed

    @functools.cached_property
    def caches(self) -> list[LayerCache]:
        """Each layer's, and last the drafter's."""
        caches, drafter = self.model.blank_caches(self.slots), self._drafter
        for ram, memory in self._rams:
            ram.attach(caches, memory)
        shapes = drafter.cache_shapes(self.slots, self.model.plan.context) if drafter else LayerCache((), ())
        return [*caches, blank_cache(shapes, self.model.device)]

    def reset(self) -> None:
        """Stops the decode loop, and frees the state."""
        self._decoder.reset()
        vars(self).pop("caches", None)

    @contextlib.contextmanager
    def _working(self, *, feeding: bool = False) -> Iterator[None]:
        """A step consumes the state, so one that does not finish loses it."""
        try:
            if not feeding:
                self._decoder.settle()
            yield
        except BaseException:
            self.reset()
            raise

    def execute(self, work: Work) -> Any:
        """Returns when the work is done.

        `Prefill` gives its targets' `Logprobs`, for each chunk that has any. `Decode` gives `Decoded`. `Read` gives
        bytes, or None if not finite.
        """
        with self._working(), self.model.peers.together():
            match work:
                case Prefill():
                    scores = list(self._scores(work))
                    jax.block_until_ready(self.caches)
                    return scores
                case Start():
                    self._decoder.start(work)
                case Decode():
                    return self._decoder.step(self.caches, work)
                case Read():
                    return self._move(work)
        return None

    def size_bytes(self, part: int, length: int) -> int:
        return sum(pages.size_bytes(part, length) for pages in self._pages)

    def _move(self, work: Read) -> bytes | None:
        place, offset, found = (work.slot, work.part, work.length), 0, []
        for pages, own in zip(self._pages, (slice(-1), slice(-1, None)), strict=False):
            if isinstance(work, Copy):
                self.caches[own] = pages.copy(self.caches[own], work.source, *place)
            elif isinstance(work, Write):
                data = work.data and memoryview(work.data)[offset : (offset := offset + pages.size_bytes(*place[1:]))]
                self.caches[own] = pages.write(self.caches[own], *place, data)
            else:
                found.append(pages.read(self.caches[own], *place))
        return None if None in found else b"".join(found)  # type: ignore[arg-type]

    def _batch(self, slot: int, start: int, tokens: Sequence[int], size: int, images: Sequence[Image] = ()) -> Batch:
        """A model that takes images is always given positions, so that text needs no programs of its own."""
        arrays: list[Any] = [np.array([x], np.int32) for x in (tokens, start, len(tokens), slot)]
        arrays[0] = np.pad(arrays[0], ((0, 0), (0, size - len(tokens))))
        batch, vision = Batch(*arrays[: 3 + (self.slots > 1)]), self.model.vision
        if not vision:
            return batch
        known: Any = positions_of(images, start - vision.earlier, start + size)[None]
        meets = any(image.start <= start + len(tokens) and start < image.end for image in images)
        return batch._replace(
            rope_positions=known[:, vision.earlier :],
            earlier_rope_positions=known[:, : vision.earlier],
            embeddings=vision.encoder.embeddings(images, start, len(tokens), size)
            if meets and vision.encoder
            else None,
        )

    def prefill(self, work: Prefill) -> Iterator[Carry]:
        """Yields each chunk's output, which is freed when the next starts. It must be run to its end."""
        pipeline, starts = self.model.pipeline, [0, *itertools.accumulate(length for length, _ in work.cuts)]
        pieces = [*(work.tokens[start:end] for start, end in itertools.pairwise(starts)), work.following]

        def forecast(piece: Sequence[int], following: Sequence[int]) -> None:
            if following and len(pipeline.plans) == 1:  # or else other stages run while one waits for the disk
                pipeline.stages[0].model.prefetch(piece, following)

        with self._working():
            chunks = zip(starts, pieces, work.cuts, strict=False)
            batches = [self._batch(work.slot, work.start + at, own, size, work.images) for at, own, (_, size) in chunks]
            depths = [upper.first] * work.brief if (upper := self.chunks.upper) else []
            outputs = pipeline.prefill(self.caches, batches, self._taps, depths)
            forecast([], pieces[0])
            for batch, (piece, following) in zip(batches, itertools.pairwise(pieces), strict=True):
                forecast(piece, following)
                try:
                    carry, taps = next(outputs)
                    if self._drafter and len(taps) == len(self._taps):
                        self.caches[-1] = _observe(
                            self._drafter, self.caches[-1], taps, batch._replace(embeddings=None)
                        )
                except Exception as error:
                    if self.chunks.shrink(error, batch.tokens.shape[1]):
                        raise StateLost("a chunk ran out of memory") from None
                    raise
                yield carry
                for leaf in jax.tree.leaves(carry):
                    leaf.delete()

    def _scores(self, work: Prefill) -> Iterator[Logprobs]:
        first = len(work.targets) - len(work.tokens)  # the place among the targets of a chunk's first, if it had one
        for carry, (length, _) in zip(self.prefill(work), work.cuts, strict=True):
            if first + length > 0:
                yield score(self.model, carry, max(0, -first), work.targets[max(0, first) : first + length])
            first += length

    def settle(self) -> None:
        """Ends a run of `feed`, so that the next may be at another position."""
        with self._working():
            pass

    def feed(self, position: int, token: int, images: Sequence[Image] = ()) -> Float32[Array, " vocab"]:
        """A step of a lone slot with no drafter, on a token that the caller chose. Nothing is drawn."""
        with self._working(feeding=True):
            if self._decoder.on_device:
                return self._decoder.feed(self.caches, position, token, list(images))
            return only(self.model.pipeline.decode(self.caches, self._batch(0, position, [token], 1, images), ())[0])

    @collecting_seldom()
    def warm_up(
        self,
        sizes: Iterable[int],
        *,
        decode: bool,
        logits: bool = False,
        scores: bool = False,
        progress: Progress = lambda done, total: None,
    ) -> None:
        """Runs the programs for chunks of these sizes on padding, which changes nothing; and the decode loop's.

        All are traced first, so that they compile side by side. Those that have run before are left out. `progress`
        may do other work, but must count on no slot's contents afterwards.
        """

        def prepare(size: int) -> None:
            self.model.pipeline.prepare(self.caches, self._batch(0, 0, [], size), self._taps, decode=False)

        def run(size: int) -> None:
            for carry in self.prefill(Prefill(0, 0, [], [(0, min(size, self.chunks.largest))])):
                jax.block_until_ready(only(self.model.pipeline.logits(carry, 0, 1)) if logits else carry)
                if scores:
                    score(self.model, carry, 0, [0])

        decoder, warm = self._decoder, self.model.warm.setdefault((self.slots, self.layout, logits, scores), set())
        sizes, loops = sorted({*sizes} - warm), [x for x in decoder.programs * decode if x not in warm]
        tracing: list[Task] = [(lambda loop: decoder.prepare(self.caches, loop), loop) for loop in loops]
        tracing += [(prepare, size) for size in sizes]
        running: list[Task] = [(run, size) for size in sizes]
        running += [(lambda loop: decoder.warm_up(self.caches, loop), loop) for loop in loops]

        def tell(phase: range, done: int, total: int) -> None:
            wait(percent := phase.start + len(phase) * done // total, 100)
            progress(percent, 100)

        def carry_out(phase: range, tasks: list[Task]) -> None:
            for done, (function, argument) in enumerate(tasks):
                tell(phase, done, len(tasks))
                while True:
                    with contextlib.suppress(StateLost), self._working():
                        function(argument)
                        break

        with Wait("compiling") as wait:
            carry_out(TRACING, tracing)
            for done, _ in enumerate(as_completed(unfinished := programs.unfinished() if tracing else set())):
                tell(COMPILING, done, len(unfinished))
            carry_out(RUNNING, running)
        warm.update(sizes, loops)

    def warm_up_all(self, progress: Progress) -> None:
        """Every program that any work can need."""
        self.warm_up(self.chunks.sizes, decode=True, scores=True, progress=progress)
        works: list[Work] = [Write(0, 0, 0), Read(0, 0, 0), Copy(0, 0, 0)]
        if vision := self.model.vision:
            works += [Prefill(0, 0, [], [(0, size)], images=[Image(b"", 1, 1, b"")]) for size in self.chunks.sizes]
        with waiting("warming up") as wait:
            for work in wait.each(works):
                self.execute(work)
            if vision and vision.encoder:
                vision.encoder.encode(np.zeros((vision.rules.token_pixels,) * 2 + (3,), np.uint8))

    def keep_alive(self) -> None:
        """While there is no work. Only a `SharedRunner` has anything to do."""
