"""What a request's schema, tools and thinking budget ask of its answer."""

from converters import Ds4jaxError
from ds4jax.chat.requests import ChatRequest
from ds4jax.messages import Constraint
from ds4jax.text import ChatFormat, Tokenizer
from ds4jax.text.calls.base import json_rule
from ds4jax.text.trial import try_grammar

MAX_GRAMMAR_CHARACTERS = 65_536


def _grammar(request: ChatRequest, chat: ChatFormat) -> str | None:
    required, rules = request.tool_choice == "required", {}
    if request.schema is not None and not required:
        rules["answer"] = f"answer: {json_rule(request.schema)}"
    if request.tools and request.tool_choice != "none" and (required or rules or not request.parallel_calls):
        tools = [tool for tool in request.tools if request.tool_name in (None, tool["name"])]
        if not required:  # A call that is the model's own choice is not refused for its tool's schema.
            tools = [{"name": tool["name"], "parameters": {}} for tool in tools]
        several = request.parallel_calls and request.tool_name is None
        rules["calls"] = chat.calls.grammar(tools, several=several)
    return "\n".join([f"start: {' | '.join(rules)}", *rules.values()]) if rules else None


def constraint_of(request: ChatRequest, tokenizer: Tokenizer, chat: ChatFormat, *, thinking: bool) -> Constraint | None:
    """Raises if it cannot be enforced."""
    if (grammar := _grammar(request, chat)) is not None:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise Ds4jaxError(f"the schema is too large to enforce: the limit is {MAX_GRAMMAR_CHARACTERS:,} characters")
        try_grammar(f"{grammar}\nmarker: <[0]>")
        if "\ncalls:" in grammar:
            grammar += f"\nmarker: <[{tokenizer.marker(chat.calls.marker)}]>"
    elif not thinking or request.thinking_budget is None:
        return None
    waits = request.schema is None and request.tool_choice != "required"
    end_of_reasoning = tokenizer.marker(chat.end_of_reasoning or "") if thinking else None
    return Constraint(grammar, waits, end_of_reasoning, request.thinking_budget)
