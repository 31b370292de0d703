"""The official clients, checking every reply against their own types."""

import contextlib
import importlib
import json
import math

import pytest

from ds4jax.chat.requests import Call, Logprob, Reasoning, Text, TooLong, Usage
from ds4jax.chat.service import Service
from ds4jax.messages import Busy
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler.grammar import Grammars
from ds4jax.scheduler.serving import SchedulerThread
from tests.server.scripted import READ, USER, Server, finish

KEY, ANSWER, THOUGHT = "s3cret", "Hello, wörld 🙂", "Let me think."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
CALLS = [Call("call_1", "weather", '{"city": "Zürich"}'), Call("call_2", "weather", '{"city": "02134"}')]
CALLING = [READ, Reasoning(THOUGHT), Text("Looking."), *CALLS, finish("calls")]
SECOND_TURN = [
    *USER,
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": THOUGHT,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in CALLS
        ],
    },
    *({"role": "tool", "tool_call_id": call.id, "content": "a < b"} for call in CALLS),
]
SCORED = [
    READ,
    Text("", [Logprob(b"\xc3", -0.5, [(b"\xc3", -0.5), (b"\xc4", -math.inf)])]),
    Text("é!", [Logprob(b"\xa9", -0.25), Logprob(b"!", -1.0)]),
    finish("length"),
]
TIMINGS = {
    "queue_seconds": 0.25,
    "prefill_seconds": 0.5,
    "decode_seconds": 2.0,
    "prefill_tokens_per_second": 20.0,
    "decode_tokens_per_second": 3.0,
}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the completions API
either_way = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


@pytest.fixture
def server(scripted_server):
    return scripted_server(api_keys=(KEY,))


@pytest.fixture
def openai():
    """Imported only here: it takes seconds, and every worker collects every file."""
    return importlib.import_module("openai")


@pytest.fixture
def anthropic():
    return importlib.import_module("anthropic")


def connect(maker, kind, url):
    # No proxy from the environment, and no certificates to load.
    http_client = maker.DefaultHttpxClient(trust_env=False, verify=False)
    return kind(base_url=url, api_key=KEY, max_retries=0, http_client=http_client, _strict_response_validation=True)


@pytest.fixture
def gpt(server, openai):
    with connect(openai, openai.OpenAI, f"{server.url}/v1") as client:
        yield client


@pytest.fixture
def claude(server, anthropic):
    with connect(anthropic, anthropic.Anthropic, server.url) as client:
        yield client


def chat(client, streamed, messages=USER, **fields):
    if not streamed:
        return client.chat.completions.create(model="any", messages=messages, **fields)
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="any", messages=messages, stream_options=usage, **fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def complete(client, streamed, **fields):
    usage = {"stream_options": {"include_usage": True}} if streamed else {}
    # Its type for a chunk demands a finish_reason, which only the last one has.
    client = client.with_options(_extra_kwargs={"_strict_response_validation": not streamed})
    reply = client.completions.create(model="any", prompt="Hi", stream=streamed, **usage, **fields)
    return list(reply) if streamed else [reply]


def respond(client, streamed, input=USER, **fields):
    if not streamed:
        return client.responses.create(model="any", input=input, **fields)
    with client.responses.stream(model="any", input=input, **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    for item in response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        parts = getattr(item, "content", None) or getattr(item, "summary", None)
        assert "".join(deltas) == (parts[0].text if parts else getattr(item, "input", None) or item.arguments)
    return response


def message(client, streamed, messages=USER, **fields):
    if not streamed:
        return client.messages.create(model="any", max_tokens=99, messages=messages, **fields)
    with client.messages.stream(model="any", max_tokens=99, messages=messages, **fields) as stream:
        return stream.get_final_message()


@either_way
def test_chat(gpt, streamed):
    reply = chat(gpt, streamed)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.message.reasoning_content, choice.finish_reason) == (ANSWER, THOUGHT, "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (30, 7, 37)
    assert (usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens) == (20, 3)
    assert reply.model == "maker/tiny" and (streamed or reply.timings == TIMINGS)


@either_way
def test_every_api_reports_drafts(gpt, claude, streamed):
    for details in (
        chat(gpt, streamed).usage.completion_tokens_details,
        complete(gpt, streamed)[-1].usage.completion_tokens_details,
        respond(gpt, streamed).usage.output_tokens_details,
        message(claude, streamed).usage.output_tokens_details,
    ):
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (4, 2)


@either_way
def test_chat_choices(server, gpt, streamed):
    shared = finish("length")._replace(usage=Usage(30, 29, 2, 0, 1, 5))  # its prompt came from the first choice
    server.model.scripts = {0: CALLING, 1: [*SCORED[:-1], shared], 2: [READ, CALLS[1], finish("calls")]}
    reply = chat(gpt, streamed, n=4, logprobs=True)
    assert [(choice.index, choice.message.content or "", choice.finish_reason) for choice in reply.choices] == [
        (0, "Looking.", "tool_calls"),
        (1, "é!", "length"),
        (2, "", "tool_calls"),
        (3, ANSWER, "stop"),
    ]
    calls = [[call.id for call in choice.message.tool_calls or ()] for choice in reply.choices]
    assert calls == [["call_1", "call_2"], [], ["call_2"], []]
    assert [entry.logprob for entry in reply.choices[1].logprobs.content] == [-0.5, -0.25, -1]
    usage, details = reply.usage, reply.usage.completion_tokens_details
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (30, 23, 53)
    assert (usage.prompt_tokens_details.cached_tokens, details.reasoning_tokens) == (20, 9)
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (13, 11)


@either_way
def test_completion_choices(server, gpt, streamed):
    words = [Text(word, [Logprob(word.encode(), -1.0)]) for word in ("one", " two", " three")]
    server.model.scripts = {0: SCORED, 1: [READ, *words, finish()]}
    chunks = complete(gpt, streamed, n=2, best_of=2, logprobs=0)
    for index, expected in enumerate([("é!", [0, 0, 1], "length"), ("one two three", [0, 3, 7], "stop")]):
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        offsets = [offset for piece in pieces if piece.logprobs for offset in piece.logprobs.text_offset]
        assert ("".join(piece.text for piece in pieces), offsets, pieces[-1].finish_reason) == expected
    assert chunks[-1].usage.total_tokens == 44


@either_way
def test_chat_calls_and_their_results(server, gpt, streamed):
    server.model.script, tools = CALLING, [{"type": "function", "function": WEATHER}]
    (choice,) = chat(gpt, streamed, tools=tools).choices
    assert choice.finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "a < b"} for call in choice.message.tool_calls]
    chat(gpt, streamed, [*USER, choice.message, *results], tools=tools)
    assert (server.model.requests[-1].messages, server.model.requests[-1].tools) == (SECOND_TURN, [WEATHER])


@either_way
def test_chat_logprobs(server, gpt, streamed):
    server.model.script = SCORED
    (choice,) = chat(gpt, streamed, logprobs=True, top_logprobs=2).choices
    entries = choice.logprobs.content
    assert [(entry.bytes, entry.logprob) for entry in entries] == [([0xC3], -0.5), ([0xA9], -0.25), ([33], -1)]
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -9999]
    assert (choice.message.content, choice.finish_reason, server.model.requests[0].top_logprobs) == ("é!", "length", 2)


@either_way
def test_completions(server, gpt, streamed):
    server.model.script = SCORED
    chunks = complete(gpt, streamed, logprobs=2)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    scores = [choice.logprobs for choice in choices if choice.logprobs]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("é!", "length")
    assert [token for score in scores for token in score.tokens] == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    assert [offset for score in scores for offset in score.text_offset] == [0, 0, 1]
    assert scores[0].top_logprobs[0] == {"bytes:\\xc3": -0.5, "bytes:\\xc4": -9999}
    assert (chunks[-1].usage.total_tokens, chunks[-1].timings, server.model.requests[0].raw) == (37, TIMINGS, "Hi")


@either_way
def test_responses(gpt, streamed):
    reply = respond(gpt, streamed)
    thought, usage = reply.output[0], reply.usage
    assert (reply.status, reply.output_text, thought.content[0].text) == ("completed", ANSWER, THOUGHT)
    assert (usage.input_tokens, usage.output_tokens, reply.timings, thought.summary) == (30, 7, TIMINGS, [])
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (20, 3)
    assert respond(gpt, streamed, reasoning={"summary": "auto"}).output[0].summary[0].text == THOUGHT


@either_way
@pytest.mark.parametrize("carrier", ["content", "summary", "encrypted_content"])
def test_responses_calls_and_their_results(server, gpt, streamed, carrier):
    server.model.script, tools = CALLING, [{"type": "function", **WEATHER}]
    summary = {"summary": "auto"} if carrier == "summary" else {}
    reply = respond(gpt, streamed, tools=tools, reasoning=summary, include=["reasoning.encrypted_content"])
    thought = {"type": "reasoning", carrier: reply.output[0].to_dict()[carrier]}
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "a < b"} for call in reply.output[2:]
    ]
    respond(gpt, streamed, [*USER, thought, *reply.output[1:], *results], tools=tools)
    assert (server.model.requests[-1].messages, server.model.requests[-1].tools) == (SECOND_TURN, [WEATHER])


@either_way
def test_namespaces_and_freeform_tools(server, gpt, streamed):
    patch, grammar = '*** Begin\n+  "x"\n', {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    calls = [Call("a", "mcp__sky__weather", "{}"), Call("b", "apply_patch", json.dumps({"input": patch}))]
    server.model.script = [READ, *calls, finish("calls")]
    tools = [
        {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [{"type": "function", **WEATHER}]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "web_search"},
    ]
    named, freeform = respond(gpt, streamed, tools=tools).output
    assert (named.type, named.namespace, named.name) == ("function_call", "mcp__sky__", "weather")
    assert (freeform.type, freeform.input) == ("custom_tool_call", patch)

    result = {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "done"}]}
    respond(gpt, streamed, [*USER, named, freeform, result], tools=tools)
    request = server.model.requests[-1]
    assert [Call(call["id"], **call["function"]) for call in request.messages[1]["tool_calls"]] == calls
    assert request.messages[2] == {"role": "tool", "tool_call_id": "b", "content": "done"}
    assert [tool["name"] for tool in request.tools] == [call.name for call in calls]
    assert request.tools[0]["description"] == "Sky.\n\nToday's." and "start: /.+/" in request.tools[1]["description"]


@either_way
def test_responses_cut_off_with_logprobs(server, gpt, streamed):
    server.model.script = SCORED
    reply = respond(gpt, streamed, include=["message.output_text.logprobs"])
    assert reply.status == reply.output[0].status == "incomplete"
    assert (reply.incomplete_details.reason, server.model.requests[0].top_logprobs) == ("max_output_tokens", 0)
    assert [entry.logprob for entry in reply.output[0].content[0].logprobs] == [-0.5, -0.25, -1]


@either_way
def test_messages(server, claude, streamed):
    reply = message(claude, streamed)
    (thought, text), usage = reply.content, reply.usage
    assert (thought.thinking, text.text, reply.stop_reason) == (THOUGHT, ANSWER, "end_turn") and thought.signature
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (10, 20, 7)
    assert usage.output_tokens_details.thinking_tokens == 3 and (streamed or reply.timings == TIMINGS)
    server.model.script = [READ, Text("a"), finish(stop_string="END")]
    reply = message(claude, streamed, stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence, server.model.requests[-1].stop) == ("stop_sequence", "END", ["END"])
    server.model.script = [READ, finish("length")]
    reply = message(claude, streamed)
    assert (reply.stop_reason, reply.content) == ("max_tokens", [])


@either_way
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_messages_calls_and_their_results(server, claude, streamed, display):
    server.model.script, tools = CALLING, [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}]
    reply = message(claude, streamed, tools=tools, thinking={"type": "adaptive", "display": display})
    assert (reply.stop_reason, reply.content[0].thinking) == ("tool_use", "" if display == "omitted" else THOUGHT)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "a < b"} for call in reply.content[2:]]
    turns = [*USER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    message(claude, streamed, turns, tools=tools)
    assert claude.messages.count_tokens(model="any", messages=turns, tools=tools).input_tokens == 30
    for request in server.model.requests[-2:]:
        assert (request.messages, request.tools) == (SECOND_TURN, [WEATHER])


def test_models(openai, gpt, anthropic, claude):
    for maker, client in (openai, gpt), (anthropic, claude):
        (model,) = client.models.list()
        assert (model.id, client.models.retrieve(model.id).context_length) == ("maker/tiny", 4096)
        with pytest.raises(maker.NotFoundError, match="the only model is"):
            client.models.retrieve("other")


@either_way
@pytest.mark.parametrize("ask", [chat, complete, respond, message])
def test_errors(server, openai, gpt, anthropic, claude, ask, streamed):
    maker, client = (anthropic, claude) if ask is message else (openai, gpt)
    with pytest.raises(maker.AuthenticationError):
        ask(client.with_options(api_key="wrong"), streamed)

    server.model.error = TooLong(5000, 4096)
    with pytest.raises(maker.BadRequestError, match="prompt is too long: 5000 tokens > 4095 maximum") as caught:
        ask(client, streamed)
    error = caught.value.response.json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("invalid_request_error", 5000, 4096)
    assert error.get("code") == (None if ask is message else "context_length_exceeded")

    server.model.error = Busy("the queue is full")
    with pytest.raises(maker.RateLimitError) as caught:
        ask(client, streamed)
    assert caught.value.response.headers["Retry-After"] == "1"

    server.model.error, server.model.script = None, [READ, Text("a"), finish("failed", error="logits are not finite")]
    if streamed and ask is respond:
        with client.responses.stream(model="any", input="Hi") as stream:
            *_, last = stream
        assert (last.type, last.response.error.message) == ("response.failed", "logits are not finite")
    else:
        with pytest.raises(maker.APIError if streamed else maker.InternalServerError, match="logits are not finite"):
            ask(client, streamed)


@pytest.mark.slow
def test_every_api_gives_a_real_engines_answer(tiny_engine, openai, anthropic):
    want = "".join(tiny_engine.generate(USER, max_tokens=9, temperature=0))
    greedy = {"model": "m", "extra_body": {"temperature": 0}}
    words = tiny_engine.tokenizer, tiny_engine.chat
    backend = SchedulerThread(ModelRunner(tiny_engine.loaded), Grammars(words[0], words[1].calls))
    with (
        contextlib.closing(Service(backend, *words)) as replies,
        contextlib.closing(Server((replies, backend))) as server,
    ):
        gpt = connect(openai, openai.OpenAI, f"{server.url}/v1")
        claude = connect(anthropic, anthropic.Anthropic, server.url)
        chunks = gpt.chat.completions.create(messages=USER, max_tokens=9, stream=True, **greedy)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want
        assert gpt.responses.create(input=USER, max_output_tokens=9, **greedy).output_text == want
        with claude.messages.stream(messages=USER, max_tokens=9, **greedy) as stream:
            assert stream.get_final_text() == want
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            claude.messages.create(messages=[{"role": "user", "content": "1" * 200}], max_tokens=9, **greedy)
