"""Anthropic's messages."""

import json
from collections.abc import Iterator

from ds4jax.chat.requests import Call, ChatRequest, Reasoning, Text, Usage
from ds4jax.server import options
from ds4jax.server.errors import ApiError, Json
from ds4jax.server.exchange import Exchange, Frames, Part
from ds4jax.server.fields import Fields
from ds4jax.server.settings import Settings

TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}


def _system(holder: Fields, name: str) -> list[Json]:
    return [{"role": "system", "content": text}] if (text := holder.text(name)) else []


def _user(blocks: list[Fields]) -> Iterator[Json]:
    """Results come first, as the API requires."""
    texts = []
    for block in blocks:
        if block.need("type", str) == "tool_result":
            yield {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": block.text("content")}
        else:
            texts.append(block.part_text())
    if texts or not blocks:
        yield {"role": "user", "content": "\n".join(texts)}


def _assistant(blocks: list[Fields]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.need("type", str):
            case "thinking":
                thoughts.append(block.get("thinking", str) or options.unpack(block.get("signature", str, default="")))
            case "redacted_thinking":
                pass
            case "tool_use":
                arguments = json.dumps(block.get("input", dict, default={}), ensure_ascii=False)
                calls.append(options.tool_call(block.need("id", str), block.need("name", str), arguments))
            case _:
                texts.append(block.part_text())
    more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts)} | {key: value for key, value in more.items() if value}


def _tool(tool: Fields) -> Json:
    tool.refuse("type", "only tools with their own input_schema are", "custom")
    return options.function(tool, "input_schema")


def read_request(body: Fields, settings: Settings) -> ChatRequest:
    body.refuse("mcp_servers", "the server runs no tools")
    body.refuse("container", "the server runs no tools")
    messages = _system(body, "system")
    for message in body.children("messages", needed=True):
        message.need("content", str, list)
        match message.choice("role", ("user", "assistant", "system")):
            case "user":
                messages += _user(message.parts("content"))
            case "assistant":
                messages.append(_assistant(message.parts("content")))
            case "system":
                messages += _system(message, "content")
    choice, output = body.child("tool_choice"), body.child("output_config")
    kind = choice.choice("type", TOOL_CHOICES, "auto")
    return ChatRequest(
        messages=messages,
        tools=[_tool(tool) for tool in body.children("tools")],
        tool_choice=TOOL_CHOICES[kind],  # type: ignore[arg-type]
        tool_name=choice.need("name", str) if kind == "tool" else None,
        parallel_calls=not choice.get("disable_parallel_tool_use", bool),
        schema=options.output_schema(
            output.child("format") if output.get("format", dict) else body.child("output_format")
        ),
        **options.thinking(body, settings),
        **options.sampling(body, settings),
    )


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # here the three add up to the prompt
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class Messages(Exchange):
    def read(self, body: Fields, settings: Settings) -> ChatRequest:
        self._hides_thinking = body.child("thinking").get("display", str) == "omitted"
        return read_request(body, settings)

    def _message(self, usage: Usage) -> Json:
        head = {"id": f"msg_{self.key}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _stop(self) -> Json:
        string = self.finish.stop_string if self.finish.reason == "stop" else None
        return {"stop_reason": "stop_sequence" if string else STOP_REASONS[self.finish.reason], "stop_sequence": string}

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
        usage = _usage(self.finish.usage)
        yield {"type": "message_delta", "delta": self._stop(), "usage": usage, "timings": self.timings()}
        yield {"type": "message_stop"}

    def fail(self, failure: ApiError) -> Frames:
        yield failure.for_anthropic()

    def whole(self) -> Json:
        content = [self._block(part) for part in self.parts]
        return self._message(self.finish.usage) | self._stop() | {"content": content, "timings": self.timings()}
