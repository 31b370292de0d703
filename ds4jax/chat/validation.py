"""Checking every field of a request, which may hold anything that JSON can."""

import dataclasses

from converters import Ds4jaxError
from ds4jax.chat.requests import ChatRequest
from ds4jax.checks import checked_seed, one_of, real, token_ids, whole
from ds4jax.messages import MAX_TOP_LOGPROBS
from ds4jax.options import SamplingParams
from ds4jax.text import StopStrings
from ds4jax.text.messages import Conversation, parse_messages, parse_tools
from ds4jax.text.tokenizer import check_text
from ds4jax.text.values import checked_json, listed, mapping

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_CHARACTERS = 2**24  # in a prompt; as many ids in a raw one
MAX_ERROR_CHARACTERS = 300


def checked(request: ChatRequest, vocab: int) -> ChatRequest:
    """Checks all but the messages, which `conversation_of` does."""
    try:
        return _checked(request, vocab)
    except Ds4jaxError as error:  # It may quote a value of any size.
        raise Ds4jaxError(str(error)[:MAX_ERROR_CHARACTERS]) from None


def conversation_of(request: ChatRequest, *, can_think: bool) -> Conversation:
    """A last message of the assistant's is continued, unless it has calls or the answer has a set form."""
    *earlier, last = messages = parse_messages(request.messages)
    conversation = Conversation(messages, request.tools, request.thinking and can_think, request.effort)
    is_free = request.schema is None and request.tool_choice != "required"
    if earlier and last.role == "assistant" and not last.calls and is_free:
        return conversation._replace(messages=earlier, begun=last.content)
    return conversation


def _checked(request: ChatRequest, vocab: int) -> ChatRequest:
    for name in ("thinking", "parallel_calls"):
        if not isinstance(value := getattr(request, name), bool):
            raise Ds4jaxError(f"{name} must be true or false, not {value!r}")
    for name in ("max_tokens", "thinking_budget"):
        if (value := getattr(request, name)) is not None:
            whole(name, value, 0)
    if request.top_logprobs is not None:
        whole("top_logprobs", request.top_logprobs, 0, MAX_TOP_LOGPROBS)
    one_of("effort", request.effort, ("low", "high", "max"))
    if not isinstance(request.filters, SamplingParams):
        raise Ds4jaxError(f"filters must be SamplingParams, not {type(request.filters).__name__}")
    checked_seed(request.seed)
    for token, bias in request.logit_bias.items():
        real(f"logit_bias for token {whole('a token of logit_bias', token, 0, vocab - 1)}", bias, -100, 100)
    if request.forced_acceptance is not None:
        real("ds4jax_forced_acceptance", request.forced_acceptance, 0, 1)

    stops = listed([request.stop] if isinstance(request.stop, str) else request.stop, "stop", MAX_STOPS)
    StopStrings(stops)
    if any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        raise Ds4jaxError(f"a stop string may have at most {MAX_STOP_CHARACTERS} characters")

    tools = parse_tools(request.tools)
    if one_of("tool_choice", request.tool_choice, ("auto", "none", "required")) == "required" and not tools:
        raise Ds4jaxError("tool_choice asks for a call, but there are no tools")
    if request.tool_name is not None:
        if request.tool_choice != "required":
            raise Ds4jaxError("a tool can be named only if tool_choice is 'required'")
        if request.tool_name not in [tool["name"] for tool in tools]:
            raise Ds4jaxError(f"tool_choice names a tool that is not declared: {request.tool_name!r}")

    if request.raw is not None:
        _check_raw(request, vocab)
    schema = None if request.schema is None else checked_json(mapping(request.schema, "the schema"), "the schema")
    return dataclasses.replace(request, tools=tools, stop=stops, schema=schema, filters=request.filters.checked())


def _check_raw(request: ChatRequest, vocab: int) -> None:
    if request.messages or request.tools:
        raise Ds4jaxError("a raw prompt comes with no messages or tools")
    if isinstance(request.raw, str):
        check_text(request.raw, "the prompt")
    elif not all(type(token) is int for token in listed(request.raw, "a prompt that is not text", MAX_CHARACTERS)):
        raise Ds4jaxError("the prompt must be text or a flat list of token ids")
    elif request.raw:
        token_ids(request.raw, vocab)
    if not request.raw:
        raise Ds4jaxError("the prompt is empty")
