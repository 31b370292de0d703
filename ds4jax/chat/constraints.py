"""What a request's schema, tools and thinking budget ask of its answer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from converters import Ds4jaxError
from ds4jax.chat.requests import ChatRequest
from ds4jax.messages import Constraint
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.arguments import Expected
from ds4jax.text.calls.json_list import NO_ARGUMENTS
from ds4jax.text.schemas import Schema, check_size, enforceable, json_rule
from ds4jax.text.trial import try_grammar
from ds4jax.text.values import to_json


class Rules(NamedTuple):
    constraint: Constraint | None = None
    strict: Mapping[str, Schema] = {}  # the tools whose arguments are enforced
    warnings: tuple[str, ...] = ()  # of what is not

    def allow(self, name: str, arguments: Mapping[str, Any]) -> bool:
        """For a call that the grammar may not have seen."""
        if (schema := self.strict.get(name)) is None:
            return True
        import llguidance

        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: {json_rule(schema)}", log_level=0)
        text = to_json(_in_order(arguments, Expected(schema, schema)))
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


NO_RULES = Rules()


def _in_order(value: Any, expected: Expected) -> Any:
    """A grammar takes an object's properties only in its schema's order."""
    if isinstance(value, Mapping):
        keys = dict.fromkeys([*(name for name in expected.names if name in value), *value])
        return {key: _in_order(value[key], expected.at(key)) for key in keys}
    return [_in_order(item, expected.item) for item in value] if isinstance(value, list) else value


def _tried(request: ChatRequest, chat: ChatFormat, *, loosely: bool, strictly: bool) -> Rules:
    """With the grammar alone, which has no `marker` yet."""
    required, rules, strict, loosened = request.tool_choice == "required", {}, {}, set[str]()
    sizes: list[int] = []

    def enforced(schema: Mapping[str, Any]) -> Schema:
        own, words = enforceable(schema, loosely=loosely)
        loosened.update(words)
        sizes.append(len(to_json(own)))
        check_size(sum(sizes))
        return own

    if request.schema is not None and not required:
        rules["answer"] = f"answer: {json_rule(enforced(request.schema))}"
    offered, tools = [tool for tool in request.tools if request.tool_name in (None, tool["name"])], []
    for tool in offered if request.tool_choice != "none" else ():
        # A call that is the model's own choice is not refused for its tool's schema, unless that is strict.
        if (strictly and tool.get("strict")) or (required and chat.calls.json_arguments):
            strict[tool["name"]] = enforced(tool.get("parameters", NO_ARGUMENTS))
        tools.append(
            {"name": tool["name"], "parameters": strict.get(tool["name"], {}), "strict": tool["name"] in strict}
        )
    if tools and (required or rules or strict or not request.parallel_calls):
        rules["calls"] = chat.calls.grammar(tools, several=request.parallel_calls and request.tool_name is None)
    if not rules:
        return NO_RULES
    check_size(len(grammar := "\n".join([f"start: {' | '.join(rules)}", *rules.values()])))
    try_grammar(f"{grammar}\nmarker: <[0]>")
    if strict and not chat.calls.json_arguments:  # `allow` compiles each schema whole
        try_grammar("start: " + " | ".join(map(json_rule, strict.values())))
    return Rules(Constraint(grammar), strict, tuple(f"{word} is not enforced" for word in sorted(loosened)))


def _closest(request: ChatRequest, chat: ChatFormat) -> Rules:
    """An agent declares its tools in every turn, so one whose schema cannot be enforced is no reason to refuse."""
    try:
        return _tried(request, chat, loosely=False, strictly=True)
    except Ds4jaxError:
        pass
    try:
        return _tried(request, chat, loosely=True, strictly=True)
    except Ds4jaxError as error:
        if not any(tool.get("strict") for tool in request.tools):
            raise
        rules = _tried(request, chat, loosely=True, strictly=False)
        return rules._replace(warnings=(*rules.warnings, f"strict is not enforced: {error}"))


def rules_of(request: ChatRequest, tokenizer: Tokenizer, chat: ChatFormat, *, thinking: bool) -> Rules:
    """Raises if they cannot be enforced."""
    rules = _closest(request, chat)
    if (grammar := rules.constraint.grammar if rules.constraint else None) and "\ncalls:" in grammar:
        grammar += f"\nmarker: <[{tokenizer.marker(chat.calls.marker)}]>"
    if grammar is None and (not thinking or request.thinking_budget is None):
        return rules
    waits = request.schema is None and request.tool_choice != "required"
    end_of_reasoning = tokenizer.marker(chat.end_of_reasoning or "") if thinking else None
    return rules._replace(constraint=Constraint(grammar, waits, end_of_reasoning, request.thinking_budget))
