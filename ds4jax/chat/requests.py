"""A request and its reply, in the terms that every API shares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from converters import Ds4jaxError
from ds4jax.messages import Cancel, Timings
from ds4jax.options import SamplingParams


class TooLong(Ds4jaxError):
    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(f"the prompt's {prompt_tokens:,} tokens leave no room in the context of {context:,}")
        self.prompt_tokens, self.context = prompt_tokens, context


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """Values come straight from clients: `Replies` checks them all.

    A message is as in OpenAI's chat API, with `content` a string: `role` (system, developer, user, assistant or
    tool); for an assistant, maybe `reasoning_content` and `tool_calls`; and for a tool, `tool_call_id`.
    """

    messages: Sequence[Mapping[str, Any]] = ()
    raw: str | Sequence[int] | None = None  # in place of messages: text or ids to continue, with no chat format
    tools: Sequence[Mapping[str, Any]] = ()  # each has a `name`, and maybe `description` and `parameters`
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # with "required": the one tool to call
    parallel_calls: bool = True
    schema: Mapping[str, Any] | None = None  # a JSON schema that the answer must follow
    thinking: bool = True
    effort: Literal["low", "high", "max"] = "low"
    thinking_budget: int | None = None
    max_tokens: int | None = None  # may lie beyond the context
    stop: Sequence[str] = ()  # looked for in the answer, not in reasoning or calls
    filters: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    seed: int | None = None
    top_logprobs: int | None = None  # None asks for no probabilities, and 0 for the drawn token's alone
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)  # by token id, from −100 to 100
    forced_acceptance: float | None = None  # for benchmarks: the chance that a draft counts as right, whatever it is


class Prefilling(NamedTuple):
    """When the prefill starts, and after each chunk: so at least once before any text."""

    prompt_tokens: int
    done: int
    cached: int


class Reasoning(NamedTuple):
    text: str


class Logprob(NamedTuple):
    spelling: bytes
    logprob: float
    top: Sequence[tuple[bytes, float]] = ()


class Text(NamedTuple):
    text: str  # empty only if there are probabilities
    logprobs: Sequence[Logprob] = ()  # of the answer's tokens since the last `Text`


class Call(NamedTuple):
    """It comes when it is whole, so that a broken one never reaches a client."""

    id: str
    name: str
    arguments: str  # a JSON object


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # among those
    answer_tokens: int
    reasoning_tokens: int  # among those
    accepted_drafts: int = 0
    rejected_drafts: int = 0


class Finish(NamedTuple):
    """A reply's last event, whatever happens."""

    reason: Literal["stop", "calls", "length", "cancelled", "failed"]
    usage: Usage
    timings: Timings
    stop_string: str | None = None
    error: str = ""


type Event = Prefilling | Reasoning | Text | Call | Finish


class Replies(Protocol):
    """Both methods tokenise, which can take seconds, and may be called from several threads."""

    can_think: bool

    def start(self, request: ChatRequest, *emits: Callable[[Event], None]) -> Cancel:
        """Raises `TooLong`, `Busy` or another `Ds4jaxError`; or queues a reply for each of `emits`, which run on
        another thread. The replies share their prefill, and the seed goes up by one from each to the next.
        """

    def count_tokens(self, request: ChatRequest) -> int:
        """Of the prompt, even if it is longer than the context."""
