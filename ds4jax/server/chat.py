"""OpenAI's chat completions."""

import abc
import json
from collections.abc import Sequence

from ds4jax.chat.requests import Call, ChatRequest, Logprob, Reasoning, Text
from ds4jax.server import options
from ds4jax.server.errors import ApiError, Json
from ds4jax.server.exchange import Exchange, Frames, Part, token_logprobs
from ds4jax.server.fields import Fields
from ds4jax.server.settings import Settings

ROLES = ("system", "developer", "user", "assistant", "tool")
FINISH_REASONS = {"stop": "stop", "calls": "tool_calls", "length": "length"}


class Choices(Exchange):
    """What chat has in common with the completion of plain text."""

    id_prefix: str
    chunk_kind: str

    def __init__(self, body: Fields, settings: Settings) -> None:
        super().__init__(body, settings)
        self._wants_usage = body.child("stream_options").get("include_usage", bool)

    @abc.abstractmethod
    def nothing(self) -> Json:
        """A choice that adds nothing to the answer."""

    def chunk(self, *choices: Json) -> Json:
        filled = [{"index": 0, "logprobs": None, "finish_reason": None} | choice for choice in choices]
        head = {"id": self.id_prefix + self.key, "object": self.chunk_kind, "created": self.created}
        return head | {"model": self.model, "choices": filled}

    def last(self, choice: Json) -> Json:
        return self.chunk(choice | {"finish_reason": FINISH_REASONS[self.finish.reason]}) | {"timings": self.timings()}

    def usage(self) -> Json:
        usage = self.finish.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.answer_tokens,
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def all_logprobs(self) -> list[Logprob]:
        return [logprob for part in self.parts for logprob in part.logprobs]

    def keep_alive(self) -> Frames:
        yield self.chunk(self.nothing())

    def end(self) -> Frames:
        yield self.last(self.nothing())
        if self._wants_usage:
            yield self.chunk() | {"usage": self.usage(), "timings": self.timings()}
        yield "[DONE]"

    def fail(self, failure: ApiError) -> Frames:
        return failure.for_openai(), "[DONE]"


def _function(tool: Fields) -> Fields:
    tool.choice("type", ("function",), "function")
    return tool.child("function")


def _call(call: Fields) -> Json:
    function = _function(call)
    arguments = function.get("arguments", str, dict) or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return options.tool_call(call.need("id", str), function.need("name", str), text)


def _message(message: Fields) -> Json:
    role = message.choice("role", ROLES)
    if role != "assistant":
        message.need("content", str, list)
        result = {"tool_call_id": message.need("tool_call_id", str)} if role == "tool" else {}
        return {"role": role, "content": message.text("content"), **result}
    message.refuse("function_call", "use tool_calls")
    message.refuse("audio", "the model reads only text")
    more = {
        "reasoning_content": message.get("reasoning_content", str) or message.get("reasoning", str),
        "tool_calls": [_call(call) for call in message.children("tool_calls")],
    }
    return {"role": role, "content": message.text("content", "")} | {key: value for key, value in more.items() if value}


class Chat(Choices):
    id_prefix, chunk_kind = "chatcmpl-", "chat.completion.chunk"

    def read(self, body: Fields, settings: Settings) -> ChatRequest:
        body.refuse("functions", "use tools")
        body.refuse("function_call", "use tool_choice", "none")
        body.refuse("modalities", "the model writes only text", ["text"])
        body.refuse("audio", "the model writes only text")
        body.refuse("echo", "the prompt is not sent back")
        if body.get("web_search_options", dict) is not None:
            raise body.error("web_search_options", "is not supported: the server runs no tools")
        top, wanted = body.get("top_logprobs", int, default=0), body.get("logprobs", bool)
        if top and not wanted:
            raise body.error("top_logprobs", "needs logprobs to be true")
        tools = [options.function(_function(tool)) for tool in body.children("tools")]
        return ChatRequest(
            messages=[_message(message) for message in body.children("messages", needed=True)],
            schema=options.output_schema(body.child("response_format")),
            top_logprobs=top if wanted else None,
            **options.openai_tools(body, tools, lambda tool: _function(tool).need("name", str)),
            **options.thinking(body, settings),
            **options.sampling(body, settings),
        )

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        return None if self.request.top_logprobs is None else {"content": token_logprobs(logprobs), "refusal": None}

    def _calls(self) -> list[Json]:
        return [options.tool_call(*part.first) for part in self.parts if isinstance(part.first, Call)]

    def nothing(self) -> Json:
        return {"delta": {}}

    def begin(self) -> Frames:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}})

    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames:
        match event:
            case Reasoning():
                yield self.chunk({"delta": {"reasoning_content": event.text}})
            case Text():
                yield self.chunk({"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs)})
            case Call():
                index = len(self._calls()) - 1
                for piece in options.tool_call(event.id, event.name, ""), {"function": {"arguments": event.arguments}}:
                    yield self.chunk({"delta": {"tool_calls": [{"index": index, **piece}]}})

    def whole(self) -> Json:
        calls = self._calls()
        message: Json = {"role": "assistant", "content": self.joined(Text) or (None if calls else "")}
        if reasoning := self.joined(Reasoning):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        choice = {"message": message, "logprobs": self._logprobs(self.all_logprobs())}
        return self.last(choice) | {"object": "chat.completion", "usage": self.usage()}
