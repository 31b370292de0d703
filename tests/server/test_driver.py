"""Keep-alives, clients that leave or lag, and what the server reports."""

import gc
import itertools
import json
import os
import socket
import threading
import time
import weakref

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak import soak
from ds4jax.chat.requests import Call, Logprob, Prefilling, Text, TooLong
from ds4jax.server import driver
from tests.server.scripted import CHAT, COMPLETIONS, HOLD, LEAST, MESSAGES, READ, RESPONSES, finish, frames, until

IS_KEEP_ALIVE = {
    CHAT: lambda frame: frame["choices"][0]["delta"] == {},
    COMPLETIONS: lambda frame: frame["choices"][0]["text"] == "",
    RESPONSES: lambda frame: frame["type"] == "response.in_progress",
    MESSAGES: lambda frame: frame == {"type": "ping"},
}
STREAM = LEAST[CHAT] | {"stream": True}


def metrics(server):
    samples = (
        sample for family in text_string_to_metric_families(server.ask("/metrics").text) for sample in family.samples
    )
    return {(sample.name.removeprefix("ds4jax_"), *sample.labels.values()): sample.value for sample in samples}


def left(server):
    return metrics(server).get(("requests_total", CHAT, "499"), 0)


@pytest.mark.parametrize("path", LEAST)
def test_keep_alives_in_the_queue_and_in_a_silence(scripted_server, path):
    server = scripted_server(keep_alive_seconds=0.01)
    server.model.script = [HOLD, READ, Text("one"), HOLD, Text("two"), finish()]
    stream = frames(server.send(path, LEAST[path] | {"stream": True}).getresponse())
    for text in "'one'", "'two'":
        assert sum(map(IS_KEEP_ALIVE[path], itertools.islice(stream, 4))) >= 3
        server.model.jobs[0].go.set()
        assert any(text in str(frame) for frame in stream)
    assert "timings" in str(list(stream)) and not server.model.jobs[0].cancelled


def test_progress_does_not_put_off_keep_alives(scripted_server):
    server = scripted_server(keep_alive_seconds=0.05)
    server.model.script = lambda _: (time.sleep(0.002) or Prefilling(30, 20, 20) for _ in itertools.count())
    stream = frames(server.send(MESSAGES, STREAM).getresponse())
    assert [frame["type"] for frame in itertools.islice(stream, 3)] == ["message_start", "ping", "ping"]


def test_a_message_opens_with_the_prompts_length(scripted):
    usage = next(frames(scripted.send(MESSAGES, STREAM).getresponse()))["message"]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (10, 20)


def test_a_stream_goes_on_until_its_last_choice_ends(scripted_server):
    server = scripted_server(keep_alive_seconds=0.01)
    server.model.scripts = {0: [READ, finish()], 1: [READ, HOLD, Text("late"), finish("length")]}
    stream = frames(server.send(CHAT, STREAM | {"n": 2}).getresponse())
    assert next(frame for frame in stream if "timings" in frame)["choices"][0]["index"] == 0
    assert next(stream)["choices"] == [{"index": 1, "delta": {}, "logprobs": None, "finish_reason": None}]
    server.model.jobs[1].go.set()
    *_, text, last, done = stream
    assert text["choices"][0]["delta"] == {"content": "late"}
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_choice_that_fails_ends_the_others(scripted, streamed):
    scripted.model.scripts = {0: [READ, HOLD, finish()], 1: [READ, finish("failed", error="no memory")]}
    reply = scripted.ask(CHAT, LEAST[CHAT] | {"n": 2, "stream": streamed})
    *_, last = [frame for frame in frames(reply.text.encode().splitlines()) if frame != "[DONE]"] or [reply.json]
    assert (reply.status, last["error"]["message"]) == (200 if streamed else 500, "no memory")
    assert until(lambda: scripted.model.jobs[0].cancelled)


@pytest.mark.parametrize("path", LEAST)
@pytest.mark.parametrize("streamed", [False, True])
def test_replies_are_ascii(scripted, path, streamed):
    text = 'é\u2028"🙂\\\x85'
    half_a_pair = Call("1", "f", '{"a": "\\ud83d"}')
    scripted.model.script = [READ, Text(text, [Logprob(text.encode(), -1.0)]), half_a_pair, finish()]
    reply = scripted.ask(path, LEAST[path] | {"stream": streamed})
    assert reply.status == 200 and reply.text.isascii() and json.dumps(text) in reply.text


def test_a_burst_arrives_whole_and_in_order(scripted):
    words = [f"{index} " for index in range(5000)]
    scripted.model.script = [READ, *map(Text, words), finish()]
    _, *chunks, _, done = frames(scripted.send(CHAT, STREAM).getresponse())
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == words and done == "[DONE]"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("starting", [False, True])
def test_a_client_that_leaves_cancels_its_work(scripted, streamed, starting):
    model = scripted.model
    model.script = [READ, HOLD, finish()]
    if starting:
        model.may_start.clear()
    connection = scripted.send(CHAT, LEAST[CHAT] | {"stream": streamed})
    until(lambda: model.requests if starting else model.jobs)
    connection.close()
    until(lambda: left(scripted))  # so the loop is free while `start` runs
    model.may_start.set()
    assert until(lambda: model.jobs and model.jobs[0].cancelled)


def test_few_wait_for_a_thread_and_those_that_leave_never_start(scripted, monkeypatch):
    monkeypatch.setattr(driver, "MAX_ARRIVING", driver.THREADS + 2)
    scripted.model.may_start.clear()
    staying = [scripted.send(CHAT, LEAST[CHAT]) for _ in range(driver.THREADS)]
    until(lambda: len(scripted.model.requests) == driver.THREADS)
    leaving = [scripted.send(CHAT, LEAST[CHAT] | {"seed": seed}) for seed in (1, 2)]
    assert scripted.ask("/health").status == 200
    reply = scripted.ask(CHAT, LEAST[CHAT])
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    for connection in leaving:
        connection.close()
    until(lambda: left(scripted) == 2)
    scripted.model.may_start.set()
    assert {connection.getresponse().status for connection in staying} == {200}
    assert scripted.ask(CHAT, LEAST[CHAT]).status == 200
    assert {request.seed for request in scripted.model.requests} == {None}


@pytest.mark.parametrize(("backlog", "stall_seconds"), [(50, 60), (10**6, 0.2)])
def test_a_client_that_stops_reading_is_dropped(scripted_server, monkeypatch, backlog, stall_seconds):
    monkeypatch.setattr(driver, "MAX_BACKLOG", backlog)
    server, event = scripted_server(stall_seconds=stall_seconds), Text("a" * 200_000)
    server.model.script = lambda _: (time.sleep(0.002) or event for _ in itertools.count())
    connection = server.send(CHAT, STREAM)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    assert until(lambda: server.model.jobs and server.model.jobs[0].cancelled) and left(server) == 1


def test_a_refused_prompt_is_freed_without_the_collector(scripted):
    requests = []

    def refuse(request, emit):
        requests.append(weakref.ref(request))
        raise TooLong(5000, 4096)

    scripted.model.start = refuse
    gc.disable()
    try:
        assert scripted.ask(CHAT, LEAST[CHAT]).status == 400 and until(lambda: requests[0]() is None)
    finally:
        gc.enable()


def test_shutting_down_tells_each_client(scripted):
    scripted.model.script = [READ, HOLD, finish()]
    plain, stream = scripted.send(CHAT, LEAST[CHAT]), scripted.send(MESSAGES, STREAM).getresponse()
    until(lambda: len(scripted.model.jobs) == 2)
    scripted.close()
    assert plain.getresponse().status == 503 and list(frames(stream))[-1]["error"]["type"] == "overloaded_error"
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ds4jax-request")]


def test_status_and_health(scripted):
    status = scripted.ask("/status").json
    assert (status["model"], status["context"], status["can_think"]) == ("maker/tiny", 4096, True)
    assert status["experts"] == {"layers": 2, "count": 3, "tiers": "021120"}
    assert (status["decoded_tokens"], status["memory_bytes"]) == (60, {"ram": {"weights": 5, "experts": 6}})
    assert scripted.ask("/health").json == {"status": "ok"}
    scripted.model.healthy = False
    assert scripted.ask("/health").status == 503


def test_a_starting_server_shows_its_progress_and_queues_requests(scripted, capsys):
    model = scripted.model
    model.script, model.healthy = [HOLD, READ, Text("a"), finish()], False
    model.status_changes = {"starting": "compiling", "progress": 0.25}
    early, health, status = scripted.send(CHAT, LEAST[CHAT]), scripted.ask("/health"), scripted.ask("/status").json
    assert (health.status, health.json) == (503, {"status": "starting", "stage": "compiling", "progress": 0.25})
    assert (status["starting"], status["progress"]) == ("compiling", 0.25)
    assert status["experts"] == {"layers": 0, "count": 0, "tiers": ""}
    assert (metrics(scripted)["start_progress",], metrics(scripted)["healthy",]) == (0.25, 0)
    assert not capsys.readouterr().err

    model.status_changes = {}
    assert scripted.ask("/health").json == {"status": "failed"} and " 503 GET /health " in capsys.readouterr().err
    model.healthy = True
    until(lambda: model.jobs)[0].go.set()
    assert early.getresponse().status == scripted.ask("/health").status == 200


def test_metrics(scripted):
    scripted.model.status_changes = {"drafted_tokens": 50, "accepted_tokens": 35, "late_compiles": 2, "buffer_moves": 3}
    for path, body in (CHAT, STREAM), ("/one", None), ("/two", None), ("/v1/models/three", None):
        scripted.ask(path, body)
    scripted.model.script = [READ, finish("failed")]
    scripted.ask(CHAT, STREAM)
    values = metrics(scripted)
    assert {key[1:]: count for key, count in values.items() if key[0] == "requests_total"} == {
        (CHAT, "200"): 1,
        (CHAT, "500"): 1,
        ("other", "404"): 2,
        ("/v1/models/{id}", "404"): 1,
    }
    assert values["cached_tokens_total",] == 40 and values["decode_tokens_per_second",] == 30
    assert values["memory_bytes", "ram", "experts"] == 6 and values["expert_uses_total", "gpu"] == 9
    assert values["first_token_seconds_count",] == 1 and values["queue_seconds_sum",] == 0.5
    assert values["accepted_prediction_tokens_total",] == 35 and values["rejected_prediction_tokens_total",] == 15
    assert values["late_compiles_total",] == 2 and values["buffer_moves_total",] == 3


def test_mixed_requests_leave_it_healthy(scripted_server):
    server = scripted_server(api_keys=("k",))
    server.model.script = lambda request: [READ, Text("a"), *[HOLD] * (request.max_tokens > 8), finish()]
    result = soak(server.url, requests=200, key="k", pid=os.getpid())
    assert not result.faults and result.outcomes.total() == 200
    assert set(result.outcomes) == {
        *("plain 200", "streamed 200", "malformed 400", "oversized 413", "abandoned left", "unfinished left")
    }
    assert any(job.cancelled for job in server.model.jobs)
    assert result.rss_bytes[-1] - result.rss_bytes[2] < 16 * 2**20


def test_the_soak_notices_a_sick_server(scripted):
    scripted.model.script, scripted.model.healthy = [READ, finish("failed")], False
    scripted.model.jobs.append(type("Stuck", (), {"ended": False}))
    faults = "\n".join(soak(scripted.url, requests=20, settle_seconds=0).faults)
    assert all(words in faults for words in ("gave 500", "streamed /v1", "left running", "/health gave 503"))
