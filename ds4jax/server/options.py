"""Fields that the APIs share, or that clients carry from one API to another."""

import base64
import json
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field

from ds4jax.options import SamplingParams
from ds4jax.server.errors import Json
from ds4jax.server.fields import FieldError, convert
from ds4jax.server.settings import Settings

type Effort = Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORTS = {"high": "high", "xhigh": "high", "max": "max"}  # the others mean low
BANNED = -100.0  # as a bias
PACKED = "ds4jax-1:"


class TextPart(Struct, tag="text"):
    text: str


class InputText(TextPart, tag="input_text"): ...


class OutputText(TextPart, tag="output_text"): ...


class RefusalPart(TextPart, tag="refusal"):
    text: str = field(name="refusal")


type AnyText = TextPart | InputText | OutputText | RefusalPart
type Content = str | list[AnyText]


def text_of(content: Content, separator: str = "\n") -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


def first[T](*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def listed(strings: str | list[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else strings


class Sampling(Struct):
    """Beside the fields of `SamplingParams`."""

    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] = []
    stop_sequences: str | list[str] = []
    ds4jax_forced_acceptance: float | None = None


def sampling(body: Json, settings: Settings) -> Json:
    """Like `thinking` and `openai_tools`, it returns fields of a `ChatRequest`."""
    given = convert(body, Sampling)
    limits = given.max_completion_tokens, given.max_output_tokens, given.max_tokens
    biases = convert(body.get("logit_bias") or {}, dict[int, Any] | list[tuple[int, Any]], "logit_bias")
    return {
        "filters": convert(body, SamplingParams),
        "max_tokens": first(*limits, settings.max_tokens),
        "seed": given.seed,
        "stop": listed(given.stop) + listed(given.stop_sequences),
        "logit_bias": {
            token: BANNED if bias is False else convert(bias, float, f"logit_bias.{token}")
            for token, bias in dict(biases).items()
        },
        "forced_acceptance": given.ds4jax_forced_acceptance,
    }


class ThinkingBlock(Struct, frozen=True):
    type: Literal["", "enabled", "disabled", "adaptive", "between_tools"] = ""
    budget_tokens: int | None = None


class ReasoningBlock(Struct, frozen=True):
    max_tokens: int | None = None


class EffortHolder(Struct):
    effort: Effort = ""


class TemplateOptions(Struct, frozen=True):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class Thinking(Struct):
    model: str = ""
    thinking: ThinkingBlock | bool = ThinkingBlock()
    think: bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking_budget: int | None = None
    reasoning_effort: Effort = ""
    reasoning: ReasoningBlock = ReasoningBlock()


def thinking(body: Json, settings: Settings) -> Json:
    """A switch counts most, then an effort, then the model's name."""
    given = convert(body, Thinking)
    if isinstance(block := given.thinking, bool):
        block = ThinkingBlock("enabled" if block else "disabled")
    effort = given.reasoning_effort
    for name in "reasoning", "output_config":
        effort = effort or convert(body.get(name, {}), EffortHolder, name).effort
    wanted = first(
        block.type != "disabled" if block.type else None,
        given.think,
        given.enable_thinking,
        given.chat_template_kwargs.enable_thinking,
        given.chat_template_kwargs.thinking,
        effort != "none" if effort else None,
        {"deepseek-chat": False, "deepseek-reasoner": True}.get(given.model),
        settings.thinking,
    )
    budget = first(block.budget_tokens, given.thinking_budget, given.reasoning.max_tokens)
    return {"thinking": wanted, "effort": EFFORTS.get(effort, "low"), "thinking_budget": budget}


class SchemaHolder(Struct):
    schema: Json


def output_schema(form: Any, path: str) -> Json | None:
    kind = convert(form, dict, path).get("type", "json_schema" if form else "text")
    match convert(kind, Literal["text", "json_object", "json_schema"], f"{path}.type"):
        case "text":
            return None
        case "json_object":
            form = {"schema": {"type": "object"}} | form
        case "json_schema" if "json_schema" in form:  # chat puts the schema one level deeper than the others do
            form, path = form["json_schema"], f"{path}.json_schema"
    return convert(form, SchemaHolder, path).schema


class Named(Struct):
    name: str


class Function(Named):
    description: str | None = None
    parameters: Json | None = None

    def declared(self) -> Json:
        """As a tool of a `ChatRequest`."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}


class ToolOptions(Struct):
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True


class AllowedTools(Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def openai_tools(body: Json, tools: list[Json], name_of: Callable[[Json, str], str]) -> Json:
    """`name_of` takes a reference to a tool, and its path."""
    given, path = convert(body, ToolOptions), "tool_choice"
    fields = {"tools": tools, "parallel_calls": given.parallel_tool_calls}
    if isinstance(choice := given.tool_choice, str):
        return fields | {"tool_choice": choice}
    if convert(choice.get("type"), Literal["function", "custom", "allowed_tools"], f"{path}.type") != "allowed_tools":
        return fields | {"tool_choice": "required", "tool_name": name_of(choice, path)}
    if "allowed_tools" in choice:
        choice, path = choice["allowed_tools"], f"{path}.allowed_tools"
    allowed = convert(choice, AllowedTools, path)
    names = {name_of(tool, f"{path}.tools[{i}]") for i, tool in enumerate(allowed.tools)}
    if unknown := names - {tool["name"] for tool in tools}:
        raise FieldError(f"{path}.tools", f"names {min(unknown)!r}, which is not among the tools")
    return fields | {"tools": [tool for tool in tools if tool["name"] in names], "tool_choice": allowed.mode}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def assistant(content: str | None, reasoning: str, calls: list[Json]) -> Json:
    more = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {key: value for key, value in more.items() if value}


def pack(reasoning: str) -> str:
    """For a field that clients hand back untouched. It is not secret, and proves nothing."""
    return PACKED + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Empty if another server wrote it."""
    try:
        return base64.b64decode(packed.removeprefix(PACKED)).decode() if packed.startswith(PACKED) else ""
    except ValueError:
        return ""
