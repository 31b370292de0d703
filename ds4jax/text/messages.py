"""Checking a conversation before it is rendered."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from converters.errors import Ds4jaxError
from ds4jax.text.tokenizer import check_text

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


def parse_messages(messages: Sequence[Mapping[str, str]]) -> list[Message]:
    """Keeps each message's role and content. Other keys, such as earlier reasoning, are dropped."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise Ds4jaxError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise Ds4jaxError("the conversation has no messages")
    return [_parse(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _parse(message: Mapping[str, str], name: str) -> Message:
    if not isinstance(message, Mapping):
        raise Ds4jaxError(f"{name} must be a mapping with a role and content, not {type(message).__name__}")
    for key in ("role", "content"):
        if key not in message:
            raise Ds4jaxError(f"{name} has no {key}")
        check_text(message[key], f"the {key} of {name}")
    if message["role"] not in ROLES:
        raise Ds4jaxError(f"{name} has the unknown role {message['role']!r}; known: {', '.join(ROLES)}")
    return Message(ROLES[message["role"]], message["content"])
