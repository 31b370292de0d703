"""From a conversation to the prompt that a model was trained to answer."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Protocol

from converters.model import Vocabulary
from ds4jax.text.deepseek import DeepSeekFormat
from ds4jax.text.template import TemplateFormat
from ds4jax.text.tokenizer import Tokenizer


class ChatFormat(Protocol):
    can_think: bool

    def render(self, messages: Sequence[Mapping[str, str]], *, thinking: bool) -> list[int]:
        """Returns the prompt for the assistant's next turn. `thinking` has no effect unless `can_think`.

        A message has a `role` (system, developer, user or assistant) and `content`, which is always plain text:
        it never becomes an added token. An assistant's content is its answer, without the reasoning.
        """


def chat_format(
    tokenizer: Tokenizer, vocabulary: Vocabulary, architecture: str, *, clock: Callable[[], datetime] = datetime.now
) -> ChatFormat:
    """Returns a model's chat format. `clock` serves templates that write today's date.

    A missing or broken template is reported by `render`, so that such a model can still score and continue text.
    """
    if architecture == "deepseek4":
        return DeepSeekFormat(tokenizer)
    return TemplateFormat(tokenizer, vocabulary, clock)
