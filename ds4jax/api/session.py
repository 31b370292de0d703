"""One sequence's state, and feeding tokens to it."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from converters import Ds4jaxError
from ds4jax.checks import file_path, token_ids
from ds4jax.memory.saved import Saving
from ds4jax.runtime.chunks import Chunks, padded
from ds4jax.runtime.split.peers import Peers
from ds4jax.runtime.split.pipeline import Runs
from ds4jax.runtime.stage import StateLost
from ds4jax.runtime.steps import Hidden, State

LOGIT_ROWS = 128  # positions whose logits are on the device at once


class Snapshot(NamedTuple):
    """Enough to take the session that it came from back to an earlier position."""

    tokens: list[int]
    recurrent: list[Any]

    @property
    def size_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.recurrent))


_copy_together = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
_only = jax.jit(lambda logits: logits[0])


def _copy(tree: Any) -> Any:
    """In one call for each card."""
    leaves, structure = jax.tree.flatten(tree)
    cards = itertools.groupby(leaves, lambda leaf: leaf.devices())
    return jax.tree.unflatten(structure, [leaf for _, own in cards for leaf in _copy_together(list(own))])


class Session:
    """After an error or an interrupt, it is as it was before the call."""

    def __init__(
        self,
        runner: Runs,
        peers: Peers,
        new_state: Callable[[], State],
        saving: Saving,
        chunks: Chunks,
        *,
        context: int,
        vocab: int,
    ) -> None:
        self._runner, self._peers, self._new_state, self._saving = runner, peers, new_state, saving
        self._context, self._chunking, self._vocab = context, chunks, vocab
        self._tokens: list[int] = []
        self._state: State | None = None  # None until it is needed, and after a step that did not finish

    @property
    def position(self) -> int:
        """The number of tokens so far."""
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def prefill(self, tokens: Sequence[int] | Int32[np.ndarray, " tokens"]) -> Float32[Array, " vocab"]:
        """Appends tokens, and returns the logits after the last."""
        with self._appending(self._checked(tokens)) as ids:
            for hidden, length in self._feed(ids):
                last = hidden, np.array([length], np.int32)
            return _only(self._runner.last_logits(*last))

    def decode(self, token: int) -> Float32[Array, " vocab"]:
        """Appends one token, and returns the logits after it."""
        with self._appending(self._checked([token])) as ids:
            return self._decode_step(ids[None], length=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """For `Engine.restore`. The file appears whole or not at all, and only its owner can read it."""
        path = file_path("path", path)
        with self._appending([]):
            state = self._state
        assert state
        with self._peers.together():
            self._saving.save(path, self._tokens, state)

    def _load(self, path: Path) -> None:
        with self._peers.together():
            loaded = self._saving.load(path, self._new_state, context=self._context, vocab=self._vocab)
        self._tokens, self._state = loaded

    def _decode_step(self, token: Int32[np.ndarray, "1 1"], length: int) -> Float32[Array, " vocab"]:
        return _only(self._step(self._runner.decode, token, np.array([length], np.int32)))

    def _step(self, run: Callable[..., tuple[Any, State]], *inputs: Any) -> Any:
        while True:
            try:
                result, self._state = run(self._state, *inputs)
                return result
            except StateLost:
                self._compute_state(self._tokens)

    def _compute_state(self, tokens: Sequence[int]) -> None:
        self._state = None
        self._state = self._new_state()
        for _ in self._feed(np.array(tokens, np.int32), past=[]):
            pass

    def _all_logits(self, tokens: Any) -> Iterator[Float32[np.ndarray, "positions vocab"]]:
        """Appends tokens, and yields the logits after each, a few positions at a time."""
        with self._appending(self._checked(tokens)) as ids:
            for hidden, length in self._feed(ids):
                rows = min(LOGIT_ROWS, hidden.shape[1])
                for first in range(0, length, rows):
                    yield np.asarray(self._runner.logits(hidden, first, rows))[0, : length - first]

    def _chunks(self, tokens: Any) -> Iterator[tuple[Hidden, int]]:
        """Appends tokens, and yields each chunk's last hidden state and length."""
        with self._appending(self._checked(tokens)) as ids:
            yield from self._feed(ids)

    def _pass_state(self, function: Callable[[State], State]) -> None:
        """Through a function that may consume it, but appends nothing."""
        with self._appending([]):
            self._step(lambda state: (None, function(state)))

    def _release(self) -> State:
        """Gives the state away. The session computes it again if it is used after that."""
        with self._appending([]):
            state, self._state = self._state, None
        assert state
        return state

    def _padding(self, prompts: Sequence[int], *, widths: Sequence[int]) -> Iterator[Hidden]:
        """Runs a chunk of padding alone, which changes nothing, of each size that prompts of these lengths need.

        Steps of `widths` tokens are compiled meanwhile.
        """
        sizes = {size for count in prompts for _, size in self._chunking.cut(count)}
        with self._appending([]):
            assert self._state
            self._runner.prepare(self._state, chunks=sizes, widths=widths)
            for size in sorted(sizes):
                done: list[tuple[Hidden, int]] = []
                while not done:
                    cuts = [(0, min(size, self._chunking.largest))]
                    done += self._prefill_chunks(np.zeros(0, np.int32), cuts, self._tokens)
                yield done[0][0]

    def _compile(self, prompts: Sequence[int], *, decode: bool) -> Float32[Array, " vocab"]:
        """Runs the programs for prompts of these lengths on padding alone, which changes nothing. Returns logits that
        mean nothing, for compiling whatever reads them.
        """
        none = np.zeros(1, np.int32)
        with self._appending([]):
            chunks = self._padding(prompts, widths=[1] * decode)
            outputs = [_only(self._runner.last_logits(hidden, none)) for hidden in chunks]
            if decode:
                outputs.append(self._decode_step(none[None], length=0))
            return jax.block_until_ready(outputs)[-1]

    def _snapshot(self) -> Snapshot:
        with self._appending([]):
            assert self._state
            return Snapshot(list(self._tokens), _copy([layer.recurrent for layer in self._state.layers]))

    def _restore(self, snapshot: Snapshot, released: State | None = None) -> None:
        """`released` is this session's state, after further steps."""
        state, self._state = released or self._state, None
        if state and self._tokens[: len(snapshot.tokens)] == snapshot.tokens:
            layers = zip(state.layers, _copy(snapshot.recurrent), strict=True)
            positions = jax.device_put(np.array([len(snapshot.tokens)], np.int32), state.positions.sharding)
            restored = State(positions, tuple(layer._replace(recurrent=recent) for layer, recent in layers))
            self._state = jax.block_until_ready(restored)
        self._tokens = list(snapshot.tokens)

    def _checked(self, tokens: Any) -> Int32[np.ndarray, " tokens"]:
        ids = token_ids(tokens, self._vocab)
        if (total := self.position + len(ids)) > self._context:
            raise Ds4jaxError(f"{total:,} tokens do not fit the context of {self._context:,}")
        return ids

    @contextlib.contextmanager
    def _appending(self, tokens: Any) -> Iterator[Any]:
        """A step consumes the state. If it does not finish, the next call computes the state again."""
        try:
            if self._state is None:
                self._compute_state(self._tokens)
            yield tokens
            self._tokens.extend(map(int, tokens))
        except BaseException:
            self._state = None
            raise

    def _feed(self, ids: Int32[np.ndarray, " tokens"], past: list[int] | None = None) -> Iterator[tuple[Hidden, int]]:
        """A chunk's hidden state is freed when the next chunk starts."""
        past = self.tokens if past is None else past
        while ids.size:
            for hidden, length in self._prefill_chunks(ids, list(self._chunking.cut(len(ids))), past):
                past += ids[:length].tolist()
                yield hidden, length
                if (ids := ids[length:]).size:
                    hidden.delete()

    def _prefill_chunks(
        self, ids: Int32[np.ndarray, " tokens"], cuts: list[tuple[int, int]], past: list[int]
    ) -> Iterator[tuple[Hidden, int]]:
        """Stops short after a fault that another try may not meet, with the state that `past` then gives."""
        assert self._state
        outputs = self._runner.prefill_each(self._state, padded(ids, cuts))
        parts = np.split(ids, np.cumsum([length for length, _ in cuts]))  # the last is empty
        for (length, size), pair in zip(cuts, itertools.pairwise(parts), strict=True):
            try:
                self._runner.prefetch(*pair)
                hidden, self._state = next(outputs)
            except Exception as error:
                if not isinstance(error, StateLost) and not self._chunking.shrink(error, size):
                    raise
                break
            yield hidden, length
        else:
            return
        self._compute_state(past)
