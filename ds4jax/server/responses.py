"""OpenAI's responses. Nothing is stored: a client sends its whole input each time."""

import itertools
from typing import Any

from ds4jax.chat.requests import Call, ChatRequest, Reasoning, Text
from ds4jax.server import options
from ds4jax.server.errors import ApiError, Json
from ds4jax.server.exchange import Exchange, Frames, Part, draft_counts, token_logprobs
from ds4jax.server.fields import Body, FieldError, convert
from ds4jax.server.response_input import ClientTool, Reference, freeform_input, read_messages, read_tools
from ds4jax.server.settings import Settings

ECHOED: Json = {"instructions": None, "metadata": {}, "tools": [], "tool_choice": "auto"}  # and their defaults


class Responses(Exchange):
    def __init__(self, body: Body, settings: Settings) -> None:
        super().__init__(body, settings)
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are done
        echoed = {name: body.sent[name] for name in ECHOED if body.sent.get(name) is not None}
        self._echoed = (ECHOED | echoed) | {
            "parallel_tool_calls": self.request.parallel_calls,
            "temperature": self.request.filters.temperature,
            "top_p": self.request.filters.top_p,
            "max_output_tokens": self.request.max_tokens,
        }

    def read(self, body: Body, settings: Settings) -> ChatRequest:
        for name in "previous_response_id", "conversation", "prompt", "background":
            body.refuse(name, "nothing is stored, so send the whole input and wait for the reply")
        body.refuse("n", "a request gets one answer", 1)
        body.get("metadata", Json)  # it is only echoed
        include, tools = body.strings("include"), list(read_tools(body.get("tools", list[Json], [])))
        self._tools = {function["name"]: tool for tool, function in tools}
        if len(self._tools) < len(tools):
            raise FieldError("tools", "has two of one name")
        self._summarises = body.get("reasoning.summary", str, "none") != "none"
        self._packs_reasoning = "reasoning.encrypted_content" in include
        functions = [function for _, function in tools]
        return ChatRequest(
            messages=read_messages(body.get("instructions", str), body.get("input", str | list[Json], ...)),
            schema=options.output_schema(body, "text.format"),
            top_logprobs=body.get("top_logprobs", int) or (0 if "message.output_text.logprobs" in include else None),
            **options.openai_tools(body, functions, lambda tool, path: convert(tool, Reference, path).flat_name),
            **options.thinking(body, settings),
            **options.sampling(body, settings),
        )

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": f"resp_{self.key}", "object": "response", "created_at": self.created, "model": self.model}
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None, "store": False}
        return head | self._echoed | state | {"output": list(self._output), **fields}

    def _tool(self, call: Call) -> ClientTool:
        return self._tools.get(call.name, ClientTool(call.name))

    def _id(self, part: Part) -> str:
        prefix = {Reasoning: "rs", Text: "msg", Call: "fc"}[type(part.first)]
        return f"{prefix}_{self.key}{part.index}"

    def _place(self, part: Part) -> tuple[str, str | None, Json]:
        """The names of the events for a part's text and for what holds that, and the fields that locate them."""
        place: Json = {"item_id": self._id(part), "output_index": part.index}
        match part.first:
            case Call() as call:
                return "custom_tool_call_input" if self._tool(call).custom else "function_call_arguments", None, place
            case Reasoning() if self._summarises:
                return "reasoning_summary_text", "reasoning_summary_part", place | {"summary_index": 0}
            case Reasoning():
                return "reasoning_text", "content_part", place | {"content_index": 0}
        return "output_text", "content_part", place | {"content_index": 0}

    def _content(self, part: Part) -> Json:
        """With what the part holds so far."""
        match part.first:
            case Call() as call if self._tool(call).custom:
                return {"input": part.text and freeform_input(part.text)}
            case Call():
                return {"arguments": part.text}
            case Reasoning():
                return {"type": "summary_text" if self._summarises else "reasoning_text", "text": part.text}
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": token_logprobs(part.logprobs)}

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._id(part), "status": status}
        content = [self._content(part)] if part.pieces else []
        match part.first:
            case Call() as call:
                tool = self._tool(call)
                item |= {"type": "custom_tool_call" if tool.custom else "function_call", "call_id": call.id}
                item |= {"namespace": tool.namespace} if tool.namespace else {}
                return item | {"name": tool.name} | self._content(part)
            case Reasoning():
                item |= {"encrypted_content": options.pack(part.text)} if self._packs_reasoning and content else {}
                item |= {"summary": content} if self._summarises else {"summary": [], "content": content}
                return item | {"type": "reasoning"}
        return item | {"type": "message", "role": "assistant", "content": content}

    def begin(self) -> Frames:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def keep_alive(self) -> Frames:
        # Without the prompt's bulk, since it repeats.
        yield self._event("in_progress", response=self._response("in_progress", instructions=None, tools=[]))

    def begin_part(self, part: Part) -> Frames:
        yield self._event("output_item.added", output_index=part.index, item=self._item(part, "in_progress"))
        _, holder, place = self._place(part)
        if holder:
            yield self._event(f"{holder}.added", **place, part=self._content(part))

    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames:
        name, _, place = self._place(part)
        match event:
            case Call():
                yield self._event(f"{name}.delta", **place, delta=next(iter(self._content(part).values())))
            case Reasoning():
                yield self._event(f"{name}.delta", **place, delta=event.text)
            case Text():
                yield self._event(f"{name}.delta", **place, delta=event.text, logprobs=token_logprobs(event.logprobs))

    def end_part(self, part: Part, *, cut_off: bool) -> Frames:
        (name, holder, place), content = self._place(part), self._content(part)
        fields = {key: value for key, value in content.items() if key not in ("type", "annotations")}
        yield self._event(f"{name}.done", **place, **fields)
        if holder:
            yield self._event(f"{holder}.done", **place, part=content)
        self._output.append(self._item(part, "incomplete" if cut_off and holder else "completed"))  # a call is whole
        yield self._event("output_item.done", output_index=part.index, item=self._output[-1])

    def end(self) -> Frames:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def fail(self, failure: ApiError) -> Frames:
        error = {"code": "server_error", "message": str(failure)}
        yield self._event("failed", response=self._response("failed", error=error))

    def whole(self) -> Json:
        counts, cut_off = self.finishes[0].usage, self.finishes[0].reason == "length"
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens, **draft_counts(counts)},
            "total_tokens": counts.prompt_tokens + counts.answer_tokens,
        }
        status, details = ("incomplete", {"reason": "max_output_tokens"}) if cut_off else ("completed", None)
        return self._response(status, incomplete_details=details, usage=usage, timings=self.timings())
