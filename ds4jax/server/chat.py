"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ds4jax.chat.requests import Call, ChatRequest, Logprob, Reasoning, Text
from ds4jax.server import options
from ds4jax.server.choices import Choices
from ds4jax.server.errors import Json
from ds4jax.server.exchange import Frames, Part, token_logprobs
from ds4jax.server.fields import Body, FieldError, convert, refuse
from ds4jax.server.options import Content, Function, Named, text_of
from ds4jax.server.settings import Settings


class Tool[F](Struct, tag="function"):
    function: F


class CalledFunction(Named):
    arguments: str | Json = ""


class ToolCall(Tool[CalledFunction]):
    id: str


class User(Struct, tag_field="role", tag=str.lower):
    content: Content

    def plain(self) -> Json:
        """As a message of a `ChatRequest`."""
        return {"role": self.__struct_config__.tag, "content": text_of(self.content)}


class System(User): ...


class Developer(User): ...


class ToolResult(User, tag="tool"):
    tool_call_id: str

    def plain(self) -> Json:
        return super().plain() | {"tool_call_id": self.tool_call_id}


class Assistant(Struct, tag_field="role", tag="assistant"):
    content: Content = ""
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: list[ToolCall] = []
    function_call: Any = None
    audio: Any = None

    def __post_init__(self) -> None:
        refuse("function_call", self.function_call, "use tool_calls")
        refuse("audio", self.audio, "the model reads only text")
        self.reasoning = self.reasoning_content or convert(self.reasoning, str, "reasoning")

    def plain(self) -> Json:
        calls = [options.tool_call(c.id, c.function.name, c.function.arguments or "{}") for c in self.tool_calls]
        return options.assistant(text_of(self.content, ""), self.reasoning, calls)


class Chat(Choices):
    id_prefix, chunk_kind, whole_kind = "chatcmpl-", "chat.completion.chunk", "chat.completion"
    nothing = {"delta": {}}

    def read(self, body: Body, settings: Settings) -> ChatRequest:
        body.refuse("functions", "use tools")
        body.refuse("function_call", "use tool_choice", "none")
        body.refuse("modalities", "the model writes only text", ["text"])
        body.refuse("audio", "the model writes only text")
        refuse("web_search_options", "web_search_options" in body.fields, "the server runs no tools")
        self.read_choices(body)
        logprobs, top_logprobs = body.get("logprobs", bool), body.get("top_logprobs", int, 0)
        if top_logprobs and not logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        messages = body.get("messages", list[System | Developer | User | Assistant | ToolResult], ...)
        tools = [tool.function.declared() for tool in body.get("tools", list[Tool[Function]], [])]
        return ChatRequest(
            messages=[message.plain() for message in messages],
            schema=options.output_schema(body, "response_format"),
            top_logprobs=top_logprobs if logprobs else None,
            **options.openai_tools(body, tools, lambda tool, path: convert(tool, Tool[Named], path).function.name),
            **options.thinking(body, settings),
            **options.sampling(body, settings),
        )

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        return None if self.request.top_logprobs is None else {"content": token_logprobs(logprobs), "refusal": None}

    def _calls(self, choice: int) -> list[Json]:
        return [options.tool_call(*part.first) for part in self.parts[choice] if isinstance(part.first, Call)]

    def begin(self) -> Frames:
        for choice in range(self.n):
            yield self.chunk(choice, {"delta": {"role": "assistant", "content": ""}})

    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames:
        match event:
            case Reasoning():
                yield self.chunk(part.choice, {"delta": {"reasoning_content": event.text}})
            case Text():
                logprobs = self._logprobs(event.logprobs)
                yield self.chunk(part.choice, {"delta": {"content": event.text}, "logprobs": logprobs})
            case Call():
                index = len(self._calls(part.choice)) - 1
                for piece in options.tool_call(event.id, event.name, ""), {"function": {"arguments": event.arguments}}:
                    yield self.chunk(part.choice, {"delta": {"tool_calls": [{"index": index, **piece}]}})

    def answer(self, choice: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        calls = self._calls(choice)
        message = options.assistant(text or (None if calls else ""), self.joined(choice, Reasoning), calls)
        return {"message": message, "logprobs": self._logprobs(logprobs)}
