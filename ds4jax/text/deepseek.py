"""DeepSeek V4's chat format. The model ships no template, and those in GGUF files stray from its format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from converters.errors import Ds4jaxError
from ds4jax.text.messages import Message, parse_messages
from ds4jax.text.tokenizer import Tokenizer

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
END_THINK = "</think>"


class DeepSeekFormat:
    can_think = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Mapping[str, str]], *, thinking: bool) -> list[int]:
        return self._tokenizer.encode_parts(self._parts(parse_messages(messages), thinking))

    def _parts(self, messages: list[Message], thinking: bool) -> Iterator[str | int]:
        system = list(itertools.takewhile(lambda message: message.role == "system", messages))
        yield from (self._marker(BOS), _join(system))

        # There is no marker for system text, so a later system message joins the user's turn at its place.
        for is_answer, run in itertools.groupby(messages[len(system) :], lambda message: message.role == "assistant"):
            if is_answer:
                for answer in run:
                    yield from (self._marker(ASSISTANT), self._marker(END_THINK), answer.content, self._marker(EOS))
            else:
                yield from (self._marker(USER), _join(list(run)))

        yield from (self._marker(ASSISTANT), self._marker(THINK if thinking else END_THINK))

    def _marker(self, text: str) -> int:
        if text not in self._tokenizer.added:
            raise Ds4jaxError(f"the model's vocabulary lacks the chat marker {text}")
        return self._tokenizer.added[text]


def _join(messages: list[Message]) -> str:
    return "\n\n".join(message.content for message in messages)
