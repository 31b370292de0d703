"""What every chat format does."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ds4jax.text.calls.base import CallFormat, marked
from ds4jax.text.messages import Conversation, Message, parse_messages, parse_tools
from ds4jax.text.tokenizer import Part, Tokenizer
from ds4jax.text.values import to_json

SCHEMA_HEADING = "## Response Format:"
OWN_SCHEMA_TEXT = f"{SCHEMA_HEADING}\n\nAnswer with JSON that follows this schema:\n"


class ChatFormat(abc.ABC):
    end_of_reasoning: str | None = None  # an added token, if the model can think
    pads_reasoning = False  # white space after that token is the format's, and not the answer's
    end_of_call: str | None = None  # an added token, if calls have one beside their marker

    def __init__(self, tokenizer: Tokenizer, calls: CallFormat) -> None:
        self._tokenizer, self.calls = tokenizer, calls

    @property
    def can_think(self) -> bool:
        return self.end_of_reasoning is not None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        thinking: bool,
        tools: Sequence[Mapping[str, Any]] = (),
        effort: str = "low",
    ) -> list[int]:
        """Returns the prompt for the assistant's next turn. `thinking` has no effect unless `can_think`.

        All that messages and tools hold is plain text: it never becomes an added token.
        """
        conversation = Conversation(parse_messages(messages), parse_tools(tools), thinking and self.can_think, effort)
        return self._tokenizer.encode_parts(self.parts(conversation))

    @abc.abstractmethod
    def parts(self, conversation: Conversation) -> list[Part]:
        """Returns the prompt, with at most three places up to which other prompts are likely to agree with it."""

    def _with_schema(self, conversation: Conversation) -> Conversation:
        """At the end of the system text."""
        if conversation.schema is None:
            return conversation
        preamble, text = conversation.preamble, OWN_SCHEMA_TEXT + to_json(conversation.schema)
        system = Message("system", "\n\n".join([*(message.content for message in preamble), text]))
        return conversation._replace(messages=[system, *conversation.messages[len(preamble) :]], schema=None)

    def turn(self, message: Message, *, reasoning: bool) -> Iterator[Part]:
        """Yields what the model would have drawn to say `message`, without the token that ends the turn."""
        if reasoning and self.end_of_reasoning:
            yield from (message.reasoning, self._tokenizer.marker(self.end_of_reasoning))
        yield message.content
        if message.calls:
            first, *rest = self.calls.write(message.calls).split(marked(self.calls.marker))
            yield first
            for text in rest:
                yield from (self._tokenizer.marker(self.calls.marker), text)
