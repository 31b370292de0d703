"""Chat through the Jinja template that came with the model."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.errors import Ds4jaxError
from converters.model import Vocabulary
from ds4jax.text.messages import parse_messages
from ds4jax.text.tokenizer import Tokenizer, check_text

# While the template runs, the text of an added token inside a message is masked: each of its bytes becomes a
# surrogate, which no valid message holds. The added tokens left in the output are then the template's own.
MASK_BASE = 0xDC00
MASKED = re.compile("[\udc00-\udcff]+")


class TemplateFormat:
    can_think = False

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, clock: Callable[[], datetime]) -> None:
        self._tokenizer = tokenizer
        self._source = vocabulary.chat_template
        self._globals = {
            "bos_token": "" if vocabulary.bos is None else vocabulary.tokens[vocabulary.bos],
            "eos_token": vocabulary.tokens[vocabulary.stops[0]] if vocabulary.stops else "",
            "strftime_now": lambda pattern: clock().strftime(pattern),
            "raise_exception": _refuse,
        }

    def render(self, messages: Sequence[Mapping[str, str]], *, thinking: bool) -> list[int]:
        masked = [
            {"role": role, "content": self._tokenizer.added_pattern.sub(_mask, content)}
            for role, content in parse_messages(messages)
        ]
        if not self._source:
            raise Ds4jaxError("the model has no chat template")
        try:
            prompt = self._template.render(messages=masked, add_generation_prompt=True)
            check_text(MASKED.sub(_unmask, prompt), "its output")
        except Exception as error:  # A template is a program from the model's file, and can raise anything.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise Ds4jaxError(f"the model's chat template failed: {cause}") from error
        if not prompt:
            raise Ds4jaxError("the model's chat template gave an empty prompt")
        parts = self._tokenizer.split_added(prompt)
        return self._tokenizer.encode_parts(MASKED.sub(_unmask, p) if isinstance(p, str) else p for p in parts)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        # Templates are written for the settings of `transformers`, whose `tojson` neither sorts keys nor escapes HTML.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        return environment.from_string(self._source or "", globals=self._globals)


def _mask(match: re.Match[str]) -> str:
    return "".join(chr(MASK_BASE + byte) for byte in match[0].encode())


def _unmask(match: re.Match[str]) -> str:
    return bytes(ord(character) - MASK_BASE for character in match[0]).decode()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
