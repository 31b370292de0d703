"""Anthropic's messages."""

import json
from typing import Any, Literal

from msgspec import Struct, field

from ds4jax.chat.requests import Call, ChatRequest, Reasoning, Text, Usage
from ds4jax.server import options
from ds4jax.server.errors import ApiError, Json
from ds4jax.server.exchange import Exchange, Frames, Part, draft_counts
from ds4jax.server.fields import Body, convert, refuse
from ds4jax.server.options import AnyText, Content, Function, TextPart, text_of
from ds4jax.server.settings import Settings

TOOL_CHOICES: Json = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}


class Thought(Struct, tag="thinking"):
    thinking: str = ""
    signature: Any = ""

    def __post_init__(self) -> None:
        self.thinking = self.thinking or options.unpack(convert(self.signature, str, "signature"))


class RedactedThought(Struct, tag="redacted_thinking"): ...


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json = {}


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content = ""


class System(Struct, tag_field="role", tag="system"):
    content: Content

    def plain(self) -> list[Json]:
        """As messages of a `ChatRequest`."""
        return [{"role": "system", "content": text}] if (text := text_of(self.content)) else []


class User(Struct, tag_field="role", tag="user"):
    content: str | list[AnyText | ToolResult]

    def plain(self) -> list[Json]:
        """Results come first, as the API requires."""
        blocks = [TextPart(self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, ToolResult)]
        texts = [block for block in blocks if not isinstance(block, ToolResult)]
        messages = [{"role": "tool", "tool_call_id": r.tool_use_id, "content": text_of(r.content)} for r in results]
        return [*messages, {"role": "user", "content": text_of(texts)}] if texts or not results else messages


class Assistant(Struct, tag_field="role", tag="assistant"):
    content: str | list[AnyText | Thought | RedactedThought | ToolUse]

    def plain(self) -> list[Json]:
        blocks = [TextPart(self.content)] if isinstance(self.content, str) else self.content
        text = "".join(block.text for block in blocks if isinstance(block, TextPart))
        reasoning = "".join(block.thinking for block in blocks if isinstance(block, Thought))
        calls = [options.tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)]
        return [options.assistant(text, reasoning, calls)]


class Tool(Function):
    parameters: Json | None = field(default=None, name="input_schema")
    type: Any = None

    def __post_init__(self) -> None:
        refuse("type", self.type, "only tools with their own input_schema are", "custom")


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # here the three add up to the prompt
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens, **draft_counts(usage)},
    }


class Messages(Exchange):
    def read(self, body: Body, settings: Settings) -> ChatRequest:
        self._hides_thinking = body.get("thinking.display", str) == "omitted"
        body.refuse("mcp_servers", "the server runs no tools")
        body.refuse("container", "the server runs no tools")
        body.refuse("n", "a request gets one answer", 1)
        messages = System(body.get("system", Content, "")), *body.get("messages", list[System | User | Assistant], ...)
        choice = body.get("tool_choice.type", Literal["auto", "none", "any", "tool"], "auto")
        form = "output_config.format" if body.get("output_config.format", dict) else "output_format"
        return ChatRequest(
            messages=[plain for message in messages for plain in message.plain()],
            tools=[tool.declared() for tool in body.get("tools", list[Tool], [])],
            tool_choice=TOOL_CHOICES[choice],
            tool_name=body.get("tool_choice.name", str, ...) if choice == "tool" else None,
            parallel_calls=not body.get("tool_choice.disable_parallel_tool_use", bool),
            schema=options.output_schema(body, form),
            **options.thinking(body, settings),
            **options.sampling(body, settings),
        )

    def _message(self, usage: Usage) -> Json:
        head = {"id": f"msg_{self.key}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _stop(self) -> Json:
        finish = self.finishes[0]
        string = finish.stop_string if finish.reason == "stop" else None
        return {"stop_reason": "stop_sequence" if string else STOP_REASONS[finish.reason], "stop_sequence": string}

    def _signature(self, part: Part) -> str:
        return options.pack(part.text if self._hides_thinking else "")

    def _block(self, part: Part) -> Json:
        """With what the part holds so far."""
        match part.first:
            case Reasoning():
                shown = "" if self._hides_thinking else part.text
                return {"type": "thinking", "thinking": shown, "signature": self._signature(part) if part.text else ""}
            case Call(id=call_id, name=name):
                return {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(part.text or "{}")}
        return {"type": "text", "text": part.text}

    def begin(self) -> Frames:
        usage = Usage(self.prefill.prompt_tokens, self.prefill.cached, 0, 0)
        yield {"type": "message_start", "message": self._message(usage)}

    def keep_alive(self) -> Frames:
        yield {"type": "ping"}

    def begin_part(self, part: Part) -> Frames:
        yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}

    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames:
        head = {"type": "content_block_delta", "index": part.index}
        match event:
            case Reasoning() if not self._hides_thinking:
                yield head | {"delta": {"type": "thinking_delta", "thinking": event.text}}
            case Text():
                yield head | {"delta": {"type": "text_delta", "text": event.text}}
            case Call():
                yield head | {"delta": {"type": "input_json_delta", "partial_json": event.arguments}}

    def end_part(self, part: Part, *, cut_off: bool) -> Frames:
        if isinstance(part.first, Reasoning):
            signature = {"type": "signature_delta", "signature": self._signature(part)}
            yield {"type": "content_block_delta", "index": part.index, "delta": signature}
        yield {"type": "content_block_stop", "index": part.index}

    def end(self) -> Frames:
        usage = _usage(self.finishes[0].usage)
        yield {"type": "message_delta", "delta": self._stop(), "usage": usage, "timings": self.timings()}
        yield {"type": "message_stop"}

    def fail(self, failure: ApiError) -> Frames:
        yield failure.for_anthropic()

    def whole(self) -> Json:
        content = [self._block(part) for part in self.parts[0]]
        return self._message(self.finishes[0].usage) | self._stop() | {"content": content, "timings": self.timings()}
