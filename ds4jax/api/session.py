"""One sequence, to which the caller feeds tokens."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Array, Float32

from converters import Ds4jaxError
from converters.arguments import file_path
from ds4jax.api.exclusive import Exclusive, Uncopyable
from ds4jax.api.images import images_of
from ds4jax.checks import token_ids, whole
from ds4jax.memory.pages import PAGE_TOKENS
from ds4jax.memory.saved import Saving
from ds4jax.messages import Image, images_for
from ds4jax.models.base import Tokens
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.faults import StateLost
from ds4jax.runtime.runner import ModelRunner, Progress, only
from ds4jax.runtime.steps import Carry
from ds4jax.runtime.work import Prefill, Read, Write
from ds4jax.text.images import PAD, ImageSource, placed

LOGIT_ROWS = 128  # positions whose logits are on the device at once
MAX_MARKS = 4  # positions to which a session can go back with nothing computed


class Session(Uncopyable):
    """After an error or an interrupt, it is as it was before the call. It takes one call at a time."""

    _instead = "use `fork`; or `save`, and `Engine.restore`"

    def __init__(self, runner: ModelRunner, path: Path | None = None) -> None:
        """With the `path` of a saved one, it goes on from there."""
        self._runner, self._model, self._tokens = runner, runner.model, list[int]()
        self._images: list[Image] = []
        self._held = 0  # tokens in the runner's state. It computes the others again when it needs them.
        self._marks: dict[int, bytes] = {}  # the state's tail at some positions, the least recently used first
        self._exclusive = Exclusive(
            "the session is in use, by another thread or by an `all_logits` that is not finished"
        )
        if path:
            with self._model.peers.together():
                limits = {"context": self._model.plan.context, "vocab": self._model.vocab}
                rules = self._model.vision.rules if self._model.vision else None
                self._tokens, self._images, self._held = self._saving.load(
                    path, lambda *part: runner.execute(Write(0, *part)), rules=rules, **limits
                )

    @property
    def _saving(self) -> Saving:
        return Saving(self._model.pages, self._model.identity.model, self._runner.stamp)

    @property
    def position(self) -> int:
        """The number of tokens so far."""
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def prefill(self, tokens: Tokens, images: Iterable[ImageSource] = ()) -> Float32[Array, " vocab"]:
        """Appends tokens, and returns the logits after the last. There is an image for each run of pads, or none."""
        with self._appending(tokens, images) as ids, waiting("reading") as wait:
            for carry, length in self._chunks(ids, progress=wait):
                if self._held == self.position + len(ids):
                    logits = only(self._model.pipeline.logits(carry, length - 1, 1))
            return logits

    def decode(self, token: int) -> Float32[Array, " vocab"]:
        """Appends one token, and returns the logits after it."""
        with self._appending([token]) as ids:
            earlier = images_for(self._images, self.position, self.position)
            while True:
                self._catch_up()
                self._held = 0
                with contextlib.suppress(StateLost), waiting("decoding"):
                    logits, self._held = self._runner.feed(self.position, ids[0], earlier), self.position + 1
                    return logits

    def all_logits(
        self, tokens: Tokens, images: Iterable[ImageSource] = ()
    ) -> Iterator[Float32[np.ndarray, "positions vocab"]]:
        """Appends tokens, and yields the logits after each, a few positions at a time."""
        with self._appending(tokens, images) as ids:
            for carry, length in self._chunks(ids, every_output=True):
                rows = min([LOGIT_ROWS, *(size for size in self._runner.chunks.sizes if size >= length)])
                for first in range(0, length, rows):
                    yield np.asarray(self._model.pipeline.logits(carry, first, rows))[0, : length - first]

    def fork(self) -> "Session":
        """Another session with the same tokens, and a copy of the state. Neither affects the other from then on."""
        with self._exclusive.take(), self._recovering():
            self._catch_up()
            other = Session(ModelRunner(self._model))
            other._take_over(self._tokens, self._images, self._parts(), self._marks)
            return other

    def _parts(self) -> Iterator[bytes | None]:
        yield from (self._runner.execute(Read(0, part, self.position)) for part in range(self.position // PAGE_TOKENS))
        yield self._mark()

    def _take_over(
        self, tokens: list[int], images: list[Image], parts: Iterator[bytes | None], marks: dict[int, bytes]
    ) -> None:
        """A state that is not finite is not copied."""
        self._tokens, self._images = list(tokens), list(images)
        for part, data in enumerate(parts):
            if data is None:
                return self._runner.reset()
            self._runner.execute(Write(0, part, len(tokens), data))
        self._held, self._marks = len(tokens), dict(marks)

    def rewind(self, position: int) -> None:
        """Keeps only the first `position` tokens.

        A window or a recurrent state cannot go back. It is restored from the nearest earlier position of a `rewind` or
        a `fork`, and computed from there. So `rewind(session.position)` makes the way back to here free.
        """
        with self._exclusive.take():
            position, before = whole("position", position, 0, self.position), (self._tokens, self._images)
            if cut := next((image for image in self._images if image.start < position < image.end), None):
                raise Ds4jaxError(f"position {position:,} lies inside the image from {cut.start:,} to {cut.end:,}")
            try:
                with self._recovering():
                    self._tokens, self._images = before[0][:position], images_for(before[1], 0, position)
                    self._go_back()
            except BaseException:
                self._tokens, self._images = before
                raise

    def _go_back(self) -> None:
        self._marks = {mark: tail for mark, tail in self._marks.items() if mark <= self.position}
        if not self._model.pages.recurrent:
            self._runner.settle()
            self._held = min(self._held, self.position)
            return
        if self._held > self.position:
            self._held = max(self._marks, default=0)
            self._runner.execute(Write(0, self._held // PAGE_TOKENS, self._held, self._marks.get(self._held)))
        self._catch_up()
        self._mark()

    def _mark(self) -> bytes | None:
        """Returns the present tail, and keeps it."""
        kept = self._marks.pop(self.position, None)
        tail = kept or self._runner.execute(Read(0, self.position // PAGE_TOKENS, self.position))
        if tail and self._model.pages.recurrent:
            self._marks[self.position] = tail
        while len(self._marks) > MAX_MARKS:
            del self._marks[next(iter(self._marks))]
        return tail

    def save(self, path: str | os.PathLike[str]) -> None:
        """For `Engine.restore`. The file appears whole or not at all, and only its owner can read it."""
        path = file_path("path", path)
        with self._exclusive.take(), self._recovering():
            self._catch_up()
            with self._model.peers.together():
                self._saving.save(
                    path, self._tokens, self._images, lambda part: self._runner.execute(Read(0, part, self.position))
                )

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """Around any use of the state, which is computed again after an error, or a change of the model."""
        try:
            if self._runner.renew():
                self._held, self._marks = 0, {}
            yield
        except BaseException:
            self._runner.reset()
            self._held = 0
            raise

    @contextlib.contextmanager
    def _appending(self, tokens: Tokens, images: Iterable[ImageSource] = ()) -> Iterator[list[int]]:
        ids, new = token_ids(tokens, self._model.vocab).tolist(), images_of(self._model, images)
        with self._exclusive.take():
            if (total := self.position + len(ids)) > self._model.plan.context:
                raise Ds4jaxError(f"{total:,} tokens do not fit the context of {self._model.plan.context:,}")
            pad, before = self._model.files.vocabulary.tokens.index(PAD) if new else -1, self._images
            self._images = [*before, *placed(new, ids, pad, first=self.position)]
            try:
                with self._recovering():
                    yield ids
            except BaseException:
                self._images = before
                raise
            self._tokens += ids

    def _catch_up(self) -> None:
        """Computes again whatever the state lacks."""
        if self._held < self.position:
            with waiting("reading") as wait:
                list(self._chunks([], progress=wait))

    def _chunks(
        self, ids: list[int], *, every_output: bool = False, progress: Progress = lambda done, total: None
    ) -> Iterator[tuple[Carry, int]]:
        """Feeds whatever the state lacks, and then these ids. Yields each of their chunks' output and length.

        Unless `every_output` is wanted, only the last token's is sure to be the model's.
        """
        first, done, total = self._held, self.position, self.position + len(ids)
        while self._held < total:
            progress(self._held - first, total - first)
            tokens = (self._tokens + ids)[self._held : done if self._held < done else total]
            cuts = list(self._runner.chunks.cut(len(tokens)))
            brief = 0 if every_output and self._held >= done else self._runner.chunks.count_brief(cuts, len(tokens))
            try:
                images = images_for(self._images, self._held, self._held + len(tokens))
                outputs = self._runner.prefill(Prefill(0, self._held, tokens, cuts, images=images, brief=brief))
                for carry, (length, _) in zip(outputs, cuts, strict=True):
                    self._held += length
                    progress(self._held - first, total - first)
                    if self._held > done:
                        done = self._held
                        yield carry, length
            except StateLost:
                self._held = 0
