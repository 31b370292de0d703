"""Replies to conversations, on a scheduler of tokens."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from converters import Ds4jaxError
from ds4jax.chat.constraints import constraint_of
from ds4jax.chat.reader import Reader
from ds4jax.chat.reply import Reply
from ds4jax.chat.requests import ChatRequest, Event, TooLong
from ds4jax.chat.turns import Turns
from ds4jax.messages import Backend, Cancel, Finished, Progress, Request
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.messages import Conversation
from ds4jax.text.tokenizer import Part

USUAL_CHARACTERS_A_TOKEN = 8  # Text has about half as many, so a prompt that fits is seldom counted twice.
SLICE_CHARACTERS = 16_384
MAX_CHARACTERS = 2**24  # in a prompt


class Service:
    """`start` and `count_tokens` tokenise, which can take seconds, and may be called from several threads."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, chat: ChatFormat, *, folder: Path | None = None) -> None:
        """With a `folder`, the tokens of past turns outlast a restart."""
        self._backend, self._tokenizer, self._chat = backend, tokenizer, chat
        self._turns, self.can_think = Turns(tokenizer, chat, folder), chat.can_think

    def start(self, request: ChatRequest, *emits: Callable[[Event], None]) -> Cancel:
        """Raises `TooLong`, `Busy` or another `Ds4jaxError`; or queues a reply for each of `emits`, which any thread
        may call. The replies share their prefill, and the seed goes up by one from each to the next.
        """
        (parts, conversation, key), context = self._prompt(request), self._backend.context
        self._refuse_hopeless(parts, context)
        prompt, places = self._encode(parts)
        if (room := context - len(prompt)) < 1:
            raise TooLong(len(prompt), context)

        thinking = conversation is not None and conversation.opens_reasoning
        constraint = constraint_of(request, self._tokenizer, self._chat, thinking=thinking)
        remember = None if conversation is None else functools.partial(self._turns.remember, conversation, key)
        readers = (Reader(self._tokenizer, self._chat, request, emit, thinking=thinking) for emit in emits)
        replies = [Reply(self._tokenizer, *pair, len(prompt), remember) for pair in zip(readers, emits, strict=True)]
        if request.max_tokens == 0:
            for reply in replies:
                reply.report(Progress(0, 0))
                reply.report(Finished("length"))
            return lambda: None
        asked = functools.partial(
            Request,
            prompt,
            min(room, request.max_tokens or room),
            sorted({place for place in places if 0 < place < len(prompt)}),
            request.filters,
            top_logprobs=request.top_logprobs,
            constraint=constraint,
            logit_bias=dict(request.logit_bias),
            forced_acceptance=request.forced_acceptance,
        )
        seeds = (None if request.seed is None else (request.seed + i) % 2**64 for i in range(len(emits)))
        cancels = self._backend.submit(*((asked(seed=seed), r.report) for seed, r in zip(seeds, replies, strict=True)))
        for reply, own in zip(replies, cancels, strict=True):
            reply.cancel = own

        def cancel() -> None:
            for own in cancels:
                own()

        return cancel

    def count_tokens(self, request: ChatRequest) -> int:
        """Of the prompt, even if it is longer than the context."""
        parts, _, _ = self._prompt(request)
        return len(self._encode(parts)[0])

    def close(self) -> None:
        """Closes the backend, whose last reports come here, and then writes what is still to be remembered."""
        with contextlib.closing(self._turns):
            self._backend.close()

    def _prompt(self, request: ChatRequest) -> tuple[Sequence[Part], Conversation | None, bytes]:
        request.check(self._tokenizer.size)
        if request.raw is not None:
            return [request.raw] if isinstance(request.raw, str) else request.raw, None, b""
        conversation, key = self._turns.recall(request.conversation(can_think=self.can_think))
        return self._chat.parts(conversation), conversation, key

    def _encode(self, parts: Sequence[Part]) -> tuple[list[int], list[int]]:
        if (characters := sum(len(part) for part in parts if isinstance(part, str))) > MAX_CHARACTERS:
            raise Ds4jaxError(f"the prompt has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}")
        return self._tokenizer.encode_with_places(parts)

    def _refuse_hopeless(self, parts: Sequence[Part], context: int) -> None:
        """Counts a very long prompt until it has filled the context twice, and then estimates its length."""
        texts = [part for part in parts if isinstance(part, str)]
        if (characters := sum(map(len, texts))) <= max(USUAL_CHARACTERS_A_TOKEN * context, SLICE_CHARACTERS):
            return
        tokens = counted = 0
        for text in texts:
            for start in range(0, len(text), SLICE_CHARACTERS):
                piece = text[start : start + SLICE_CHARACTERS]
                tokens, counted = tokens + len(self._tokenizer.encode(piece)), counted + len(piece)
                if tokens > 2 * context:
                    raise TooLong(tokens * characters // counted, context)
