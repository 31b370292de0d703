"""The items and tools of OpenAI's responses, as messages and plain functions."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct, field

from ds4jax.server import options
from ds4jax.server.errors import Json
from ds4jax.server.fields import convert
from ds4jax.server.options import Content, Function, Named, text_of

FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ClientTool(NamedTuple):
    """As the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False


class Reference(Named, kw_only=True):
    namespace: str = ""

    @property
    def flat_name(self) -> str:
        """The name that the model knows."""
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Tool(Function):
    type: Literal["function", "custom"] = "function"
    format: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.type == "custom":
            self.parameters = FREEFORM
            if grammar := convert(self.format.get("definition", ""), str, "format.definition"):
                syntax = convert(self.format.get("syntax", "lark"), str, "format.syntax")
                rule = f"The input must follow this {syntax} grammar:\n{grammar}"
                self.description = _paragraphs(self.description, rule)


class Namespace(Named):
    tools: list[Tool]
    description: str = ""


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def read_tools(tools: list[Json]) -> Iterator[tuple[ClientTool, Json]]:
    for i, tool in enumerate(tools):
        match tool:
            case {"type": "web_search"} | {"type": "namespace", "tools": []}:  # Codex offers the first unasked
                continue
            case {"type": "namespace"}:
                group = convert(tool, Namespace, f"tools[{i}]")
            case _:
                group = Namespace("", [convert(tool, Tool, f"tools[{i}]")])
        if group.description:
            group.tools[0].description = _paragraphs(group.description, group.tools[0].description)
        for member in group.tools:
            name = Reference(member.name, namespace=group.name).flat_name
            yield ClientTool(member.name, group.name, member.type == "custom"), member.declared() | {"name": name}


class Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Passage(Struct):
    text: str


class Thought(Struct, tag="reasoning"):
    encrypted_content: str = ""
    content: list[Passage] = []
    summary: list[Passage] = []

    @property
    def text(self) -> str:
        content, summary = ("".join(part.text for part in parts) for parts in (self.content, self.summary))
        return options.unpack(self.encrypted_content) or content or summary


class FunctionCall(Reference, tag="function_call"):
    call_id: str
    arguments: str = ""


class CustomCall(Reference, tag="custom_tool_call"):
    call_id: str
    input: str


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: Content = ""


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"): ...


type Item = Message | Thought | FunctionCall | CustomCall | FunctionOutput | CustomOutput


def _answer(messages: list[Json], *keys: str) -> Json:
    """The items of one answer make one message. If that has any of these keys already, the item starts the next."""
    if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(key) for key in keys):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def read_messages(instructions: str, items: str | list[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    for item in convert([{"type": "message"} | item for item in items], list[Item], "input"):
        match item:
            case Message(role="assistant"):
                _answer(messages, "content")["content"] = text_of(item.content, "")
            case Message():
                messages.append({"role": item.role, "content": text_of(item.content)})
            case Thought(text=text) if text:
                _answer(messages, "reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case FunctionCall() | CustomCall():
                arguments = {"input": item.input} if isinstance(item, CustomCall) else item.arguments or "{}"
                call = options.tool_call(item.call_id, item.flat_name, arguments)
                _answer(messages).setdefault("tool_calls", []).append(call)
            case FunctionOutput():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
    return messages


def freeform_input(arguments: str) -> str:
    """If the model misnamed its one argument, that is still the input."""
    values = json.loads(arguments)
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments
