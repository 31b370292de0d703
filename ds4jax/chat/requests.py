"""A request and its reply, in the terms that every API shares."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from converters import Ds4jaxError
from ds4jax.checks import checked_seed, real, token_ids, whole
from ds4jax.messages import MAX_TOP_LOGPROBS, Timings
from ds4jax.options import SamplingParams
from ds4jax.text import StopStrings
from ds4jax.text.messages import Conversation, parse_messages, parse_tools
from ds4jax.text.values import listed

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256


class TooLong(Ds4jaxError):
    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(f"the prompt's {prompt_tokens:,} tokens leave no room in the context of {context:,}")
        self.prompt_tokens, self.context = prompt_tokens, context


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """Its fields have their types, but their values come straight from clients.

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

    def check(self, vocab: int) -> None:
        """All but the messages and tools, which `conversation` checks."""
        whole("max_tokens", self.max_tokens or 0, 0)
        whole("thinking_budget", self.thinking_budget or 0, 0)
        whole("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        real("ds4jax_forced_acceptance", self.forced_acceptance or 0, 0, 1)
        for token, bias in self.logit_bias.items():
            real(f"logit_bias for token {whole('a token of logit_bias', token, 0, vocab - 1)}", bias, -100, 100)
        checked_seed(self.seed)
        self.filters.checked()
        StopStrings(listed(self.stop, "stop", MAX_STOPS))
        if any(len(stop) > MAX_STOP_CHARACTERS for stop in self.stop):
            raise Ds4jaxError(f"a stop string may have at most {MAX_STOP_CHARACTERS} characters")
        if self.tool_choice == "required" and not self.tools:
            raise Ds4jaxError("tool_choice asks for a call, but there are no tools")
        if self.tool_name not in (None, *(tool["name"] for tool in self.tools)):
            raise Ds4jaxError(f"tool_choice names a tool that is not declared: {self.tool_name!r:.200}")
        if self.raw is not None and not self.raw:
            raise Ds4jaxError("the prompt is empty")
        if self.raw and not isinstance(self.raw, str):
            token_ids(self.raw, vocab)

    def conversation(self, *, can_think: bool) -> Conversation:
        """A last message of the assistant's is continued, unless it has calls or the answer has a set form."""
        *earlier, last = messages = parse_messages(self.messages)
        conversation = Conversation(messages, parse_tools(self.tools), self.thinking and can_think, self.effort)
        is_free = self.schema is None and self.tool_choice != "required"
        if earlier and last.role == "assistant" and not last.calls and is_free:
            return conversation._replace(messages=earlier, begun=last.content)
        return conversation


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
