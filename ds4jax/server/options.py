"""Fields that the APIs share, or that clients carry from one API to another."""

import base64
import dataclasses
from collections.abc import Callable

from ds4jax.options import SamplingParams
from ds4jax.server.errors import Json
from ds4jax.server.fields import Fields
from ds4jax.server.settings import Settings

EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "low",
    "high": "high",
    "xhigh": "high",
    "max": "max",
}
THINKING_TYPES = ("enabled", "disabled", "adaptive", "between_tools")
PACKED = "ds4jax-1:"


def first[T](*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def sampling(body: Fields, settings: Settings) -> Json:
    """Like the functions below, it returns fields of a `ChatRequest`."""
    body.refuse("n", "a request gets one answer", 1)
    body.refuse("logit_bias", "logits cannot be biased")
    filters = {
        field.name: body.get(field.name, type(field.default), default=field.default)
        for field in dataclasses.fields(SamplingParams)
    }
    limits = [body.get(name, int) for name in ("max_completion_tokens", "max_output_tokens", "max_tokens")]
    return {
        "filters": SamplingParams(**filters),
        "max_tokens": first(*limits, settings.max_tokens),
        "seed": body.get("seed", int),
        "stop": body.strings("stop") + body.strings("stop_sequences"),
    }


def thinking(body: Fields, settings: Settings) -> Json:
    """A switch counts most, then an effort, then the model's name."""
    switch = body.get("thinking", dict, bool)
    block = Fields({"type": "enabled" if switch else "disabled"}) if type(switch) is bool else body.child("thinking")
    reasoning, template = body.child("reasoning"), body.child("chat_template_kwargs")
    kind = block.choice("type", THINKING_TYPES, "")
    effort = (
        body.choice("reasoning_effort", EFFORTS, "")
        or reasoning.choice("effort", EFFORTS, "")
        or body.child("output_config").choice("effort", EFFORTS, "")
    )
    wanted = first(
        kind != "disabled" if kind else None,
        body.get("think", bool),
        body.get("enable_thinking", bool),
        template.get("enable_thinking", bool),
        template.get("thinking", bool),
        effort != "none" if effort else None,
        {"deepseek-chat": False, "deepseek-reasoner": True}.get(body.get("model", str)),
        settings.thinking,
    )
    budget = first(block.get("budget_tokens", int), body.get("thinking_budget", int), reasoning.get("max_tokens", int))
    return {"thinking": wanted, "effort": EFFORTS[effort or "low"], "thinking_budget": budget}


def output_schema(form: Fields) -> Json | None:
    """Chat puts the schema one level deeper than the others do."""
    match form.choice("type", ("text", "json_object", "json_schema"), "json_schema" if form.values else "text"):
        case "json_object":
            return form.get("schema", dict, default={"type": "object"})
        case "json_schema":
            return (form.child("json_schema") if "json_schema" in form.values else form).need("schema", dict)
    return None


def function(tool: Fields, parameters: str = "parameters") -> Json:
    found = {"description": tool.get("description", str), "parameters": tool.get(parameters, dict)}
    return {"name": tool.need("name", str)} | {key: value for key, value in found.items() if value is not None}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def openai_tools(body: Fields, tools: list[Json], name_of: Callable[[Fields], str]) -> Json:
    fields = {"tools": tools, "parallel_calls": body.get("parallel_tool_calls", bool, default=True)}
    if not isinstance(body.get("tool_choice", str, dict), dict):
        return fields | {"tool_choice": body.choice("tool_choice", ("auto", "none", "required"), "auto")}
    choice = body.child("tool_choice")
    if choice.choice("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        return fields | {"tool_choice": "required", "tool_name": name_of(choice)}
    allowed = choice.child("allowed_tools") if "allowed_tools" in choice.values else choice
    names = {name_of(tool) for tool in allowed.children("tools", needed=True)}
    if unknown := names - {tool["name"] for tool in tools}:
        raise allowed.error("tools", f"names {min(unknown)!r}, which is not among the tools")
    kept = [tool for tool in tools if tool["name"] in names]
    return fields | {"tools": kept, "tool_choice": allowed.choice("mode", ("auto", "required"), "auto")}


def pack(reasoning: str) -> str:
    """For a field that clients hand back untouched. It is not secret, and proves nothing."""
    return PACKED + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Empty if another server wrote it."""
    try:
        return base64.b64decode(packed.removeprefix(PACKED)).decode() if packed.startswith(PACKED) else ""
    except ValueError:
        return ""
