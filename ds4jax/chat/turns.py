"""Remembering the tokens of the model's own turns, so that the next prompt begins with what the cache holds.

A client returns a turn as text and JSON, which may give other tokens than were drawn. A turn's key covers the whole
conversation up to it: elsewhere its tokens would match no cache, and one conversation cannot reach into another.
"""

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ds4jax.chat.store import TokenStore
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.messages import Conversation, Message


class Turns:
    def __init__(self, tokenizer: Tokenizer, chat: ChatFormat, folder: Path | None) -> None:
        self._tokenizer, self._chat, self._store = tokenizer, chat, TokenStore(folder)
        # One thread uses the store. The scheduler then never waits for it, and a read follows every earlier write.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="turns")

    def recall(self, conversation: Conversation) -> tuple[Conversation, bytes]:
        """Returns the conversation with the tokens that are known, and its key."""
        kept, keys = conversation.keeps_reasoning, {}
        key = _digest(self._tokenizer.fingerprint, [conversation.tools, kept])
        for i, message in enumerate(conversation.messages):
            key = _extended(key, message, kept)
            if message.role == "assistant":
                keys[i] = key
        known = {}
        with contextlib.suppress(RuntimeError):  # A request may come during `close`.
            known = self._worker.submit(self._store.get, list(keys.values())).result() if keys else {}
        messages = [m._replace(sampled=known.get(keys.get(i, b""), ())) for i, m in enumerate(conversation.messages)]
        return conversation._replace(messages=messages), key

    def remember(self, conversation: Conversation, key: bytes, turn: Message, tokens: list[int]) -> None:
        """Returns at once. Takes a turn that answers the conversation, and all of whose added tokens are markup."""
        is_begun = conversation.begun or conversation.begun_reasoning
        if tokens and not is_begun and conversation.thinking == conversation.keeps_reasoning:
            with contextlib.suppress(RuntimeError):  # A reply may end after `close`.
                self._worker.submit(self._write, key, turn, tokens, conversation.keeps_reasoning)

    def close(self) -> None:
        self._worker.shutdown()
        self._store.close()

    def _write(self, key: bytes, turn: Message, tokens: list[int], kept: bool) -> None:
        trimmed = turn._replace(content=turn.content.strip(), reasoning=turn.reasoning.strip())
        # Calls can come back in any order of keys, so theirs are always needed.
        is_usual = not turn.calls and tokens == self._tokenizer.encode_parts(self._chat.turn(trimmed, reasoning=kept))
        self._store.put(_extended(key, turn, kept), [] if is_usual else tokens)


def _extended(key: bytes, message: Message, kept: bool) -> bytes:
    """Leaves out what clients change: ids, the form of JSON, and white space around an assistant's texts."""
    if message.role != "assistant":
        return _digest(key, [message.role, message.content])
    calls = json.loads(json.dumps([(call.name, call.arguments) for call in message.calls]), parse_float=_number)
    return _digest(key, [message.role, message.content.strip(), message.reasoning.strip() if kept else "", calls])


def _number(text: str) -> float | int:
    """JavaScript writes 1.0 as 1."""
    return int(value) if (value := float(text)).is_integer() else value


def _digest(key: bytes, value: Any) -> bytes:
    return hashlib.sha256(key + json.dumps(value, sort_keys=True).encode()).digest()
