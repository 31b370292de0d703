"""OpenAI's completions: text or token ids to continue, with no chat format."""

import codecs
from collections.abc import Sequence

from ds4jax.chat.requests import Call, ChatRequest, Logprob, Reasoning, Text
from ds4jax.server import options
from ds4jax.server.chat import Choices
from ds4jax.server.errors import Json
from ds4jax.server.exchange import LEAST_LOGPROB, Frames, Part
from ds4jax.server.fields import Fields
from ds4jax.server.settings import Settings


def _prompt(body: Fields) -> str | list[int]:
    prompt = body.need("prompt", str, list)
    if len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list) and not all(type(token) is int for token in prompt):
        raise body.error("prompt", "must be one string or one list of token ids")
    return prompt


def _token(spelling: bytes) -> str:
    """Tokens are keys here, so parts of a character must stay distinct."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Completions(Choices):
    id_prefix, chunk_kind = "cmpl-", "text_completion"

    def __init__(self, body: Fields, settings: Settings) -> None:
        super().__init__(body, settings)
        self._offsets: list[int] = []  # of each token, in characters of the answer
        self._characters, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, body: Fields, settings: Settings) -> ChatRequest:
        body.refuse("echo", "the prompt is not sent back")
        body.refuse("suffix", "the model cannot fill in the middle")
        body.refuse("best_of", "a request gets one answer", 1)
        return ChatRequest(
            raw=_prompt(body),
            thinking=False,
            schema=options.output_schema(body.child("response_format")),
            top_logprobs=body.get("logprobs", int),
            **options.sampling(body, settings),
        )

    def _choice(self, text: str, logprobs: Sequence[Logprob]) -> Json:
        """`logprobs` are the latest."""
        if self.request.top_logprobs is None:
            return {"text": text}
        columns = {
            "tokens": [_token(entry.spelling) for entry in logprobs],
            "token_logprobs": [max(LEAST_LOGPROB, float(entry.logprob)) for entry in logprobs],
            "top_logprobs": [
                {_token(spelling): max(LEAST_LOGPROB, float(logprob)) for spelling, logprob in entry.top}
                for entry in logprobs
            ],
            "text_offset": self._offsets[len(self._offsets) - len(logprobs) :],
        }
        return {"text": text, "logprobs": columns}

    def nothing(self) -> Json:
        return {"text": ""}

    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames:
        if isinstance(event, Text):
            for entry in event.logprobs:
                self._offsets.append(self._characters)
                self._characters += len(self._decoder.decode(entry.spelling))
            yield self.chunk(self._choice(event.text, event.logprobs))

    def whole(self) -> Json:
        return self.last(self._choice(self.joined(Text), self.all_logprobs())) | {"usage": self.usage()}
