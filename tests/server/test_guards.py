import gzip
import json
import socket
import tracemalloc
import zlib

import pytest

from ds4jax.chat.requests import Usage
from ds4jax.server import app, body
from tests.server.scripted import CHAT, COUNT, LEAST, MESSAGES, READ, finish, until

HI = LEAST[CHAT]


def raw(server, data):
    """The first line of the answer to these bytes."""
    with socket.create_connection(server.address, timeout=20) as connection, connection.makefile("rb") as file:
        connection.sendall(data)
        return file.readline()


def with_extra(text):
    return f'{{"messages": [{{"role": "user", "content": "Hi"}}], "extra": {text}}}'.encode()


def test_keys(scripted_server):
    server = scripted_server(api_keys=("one", "two"))
    for headers in {"Authorization": "Bearer one"}, {"Authorization": "bearer two"}, {"x-api-key": "two"}:
        assert server.ask(CHAT, HI, headers).status == 200
    for offer in "", "one", "Bearer", "Bearer on", "Bearer onetwo", "Basic one", "Bearer \xff":
        assert server.ask(CHAT, HI, {"Authorization": offer, "x-api-key": ""}).status == 401
    paths = "/status", "/metrics", "/v1/models", "/v1/models/x", "/nowhere", "/page/../status", COUNT, *LEAST
    assert {server.ask(path).status for path in paths} == {401}
    assert server.ask("/health").status == 200 and len(server.model.requests) == 3


def test_hosts(scripted_server):
    server = scripted_server(allowed_hosts=("Box.test",))
    for host in "localhost", "LOCALHOST:1", "[::1]:8000", "127.0.0.1", "box.test:8000", "box.test.":
        assert server.ask("/status", headers={"Host": host}).status == 200, host
    for host in (
        "rebound.test",
        "localhost.rebound.test",
        "127.0.0.1.rebound.test",
        "localhost@rebound.test",
        "[",
        "\xff",
    ):
        assert server.ask(CHAT, HI, {"Host": host, "Origin": f"http://{host}"}).status == 403, host
    assert scripted_server(allowed_hosts=("*",)).ask("/status", headers={"Host": "any.test"}).status == 200
    assert not server.model.requests


def test_a_foreign_page_cannot_even_post_a_form(scripted):
    for origin in "http://other.test", "null", "http://127.0.0.1:1", f"{scripted.url}.other.test", "":
        for method in "POST", "OPTIONS":
            headers = {"Origin": origin, "Content-Type": "text/plain", "Access-Control-Request-Method": "POST"}
            reply = scripted.ask(CHAT, HI, headers, method)
            assert reply.status == 403 and "Access-Control-Allow-Origin" not in reply.headers
    assert not scripted.model.requests and scripted.ask(CHAT, HI, {"Origin": scripted.url}).status == 200


@pytest.mark.parametrize(("setting", "other_status"), [("https://app.test", 403), ("*", 200)])
def test_cors(scripted_server, setting, other_status):
    server, origin = scripted_server(cors_origins=(setting,), api_keys=("k",)), {"Origin": "https://app.test"}
    preflight = server.ask(CHAT, None, origin | {"Access-Control-Request-Method": "POST"}, "OPTIONS")
    stream, refused = server.ask(CHAT, HI | {"stream": True}, origin | {"x-api-key": "k"}), server.ask(CHAT, HI, origin)
    assert [reply.status for reply in (preflight, stream, refused)] == [204, 200, 401]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, stream, refused)} == {setting}
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    assert server.ask(CHAT, HI, {"Origin": "https://other.test", "x-api-key": "k"}).status == other_status


def test_each_api_has_its_own_error_shape(scripted_server):
    server = scripted_server(body_limit_bytes=10)
    for path in LEAST:
        replies = server.ask(f"{path}/more", b"{}"), server.ask(path), server.ask(path, HI)
        assert [reply.status for reply in replies] == [404, 405, 413] and replies[1].headers["Allow"] == "POST"
        for reply in replies:
            shape = {*reply.json}, {*reply.json["error"]}
            openai = {"error"}, {"message", "type", "param", "code"}
            assert shape == (({"type", "error"}, {"type", "message"}) if path == MESSAGES else openai)


def test_size_limit(scripted, scripted_server):
    assert scripted.ask(CHAT, b"", {"Content-Length": str(64 * 2**20 + 1)}).status == 413  # with no byte sent
    server, full = scripted_server(body_limit_bytes=1000), json.dumps(HI).encode().ljust(1000)
    for data, status in (full, 200), (full + b" ", 413):
        assert server.ask(CHAT, data).status == status
        assert server.ask(CHAT, iter([data[:500], data[500:]])).status == status
        assert server.ask(CHAT, gzip.compress(data), {"Content-Encoding": "gzip"}).status == status
        assert server.ask(CHAT, zlib.compress(data), {"Content-Encoding": "deflate"}).status == status
    for data in full, gzip.compress(full)[:-5], gzip.compress(full) * 2:
        assert server.ask(CHAT, data, {"Content-Encoding": "gzip"}).status == 400
    assert server.ask(CHAT, full, {"Content-Encoding": "br"}).status == 415


def test_a_compressed_body_is_not_expanded_past_the_limit(scripted_server):
    server, data = scripted_server(body_limit_bytes=50_000), gzip.compress(bytes(20_000_000))
    tracemalloc.start()
    try:
        assert server.ask(CHAT, data, {"Content-Encoding": "gzip"}).status == 413
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_structure_limits(scripted):
    for text, status in [
        ("[" * 63 + "]" * 63, 200),
        ("[" * 64 + "]" * 64, 400),
        ('{"a":' * 100_000, 400),
        (json.dumps(["\\", '"' + "[" * 100, "\\\\", "{" * 100]), 200),
        ('["\\\\", ' + "[" * 64 + "]" * 65, 400),
        ("[" + "0," * body.MAX_MARKS + "0]", 413),
    ]:
        assert scripted.ask(CHAT, with_extra(text)).status == status, text[:80]


def test_bodies_that_are_not_json(scripted):
    numbers = "NaN", "Infinity", "-Infinity", "1e999", "9" * 400, "9" * 5000
    for data in *map(with_extra, numbers), b"", b"[]", b"1", b"{", b"a=b", b'{"a": "\xff"}', b"\xff\xfe{", b"\0" * 8:
        reply = scripted.ask(CHAT, data)
        assert reply.status == 400 and reply.json["error"]["message"].startswith("the body "), data[:80]


def test_encodings_and_half_an_emoji(scripted):
    text = json.dumps({"messages": [{"role": "user", "content": "é🙂"}]}, ensure_ascii=False, indent=1)
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32":
        assert scripted.ask(CHAT, text.replace("\n", "\r\n").encode(encoding)).status == 200
    assert {request.messages[0]["content"] for request in scripted.model.requests} == {"é🙂"}
    request = scripted.read(CHAT, messages=[{"role": "user", "content": "\udc42🙂\\ud83d\ud83d"}])
    assert request.messages[0]["content"] == "\ufffd🙂\\ud83d\ufffd"


def test_stalled_requests_time_out(scripted_server):
    server = scripted_server(stall_seconds=0.1)
    assert server.ask(CHAT, b"{", {"Content-Length": "50"}).status == 408
    assert raw(server, b"POST /v1/messages HTTP/1.1\r\nHost: loc") == b""


def test_broken_http_leaves_no_traceback(scripted, capsys):
    head = b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n"
    for data in (
        head + b"Content-Length: -1\r\n\r\n",
        head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        head + b"X: " + b"a" * 10_000 + b"\r\n\r\n",
        b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ):
        assert b" 400 " in raw(scripted, data), data[:80]
    assert raw(scripted, head + b"Expect: \xff\r\n\r\n")
    assert scripted.ask("/health").status == 200 and "Traceback" not in capsys.readouterr().err


def test_the_log_has_one_escaped_line_for_each_request(scripted_server, capsys):
    server = scripted_server(api_keys=("s3cret",))
    key = {"x-api-key": "s3cret"}
    server.ask(CHAT, HI, key)
    server.ask("/a%0Ab%1B[2J%E2%80%A8%FF?key=s3cret", None, key)
    server.ask(CHAT, {"messages": [{"role": "\n\x1b" * 1000}]}, key)
    server.ask("/status", None, key)
    server.close()
    log = capsys.readouterr().err
    lines = log.splitlines()
    assert len(lines) == 3 and all(line.isprintable() and len(line) < 500 for line in lines) and "s3cret" not in log
    assert " 200 POST /v1/chat/completions " in lines[0]
    assert lines[0].endswith("prompt 30 (20 cached), answer 7, 4 of 6 drafts accepted, stop")


def test_the_log_sums_the_choices_and_names_drafts_only_if_there_were_any(scripted, capsys):
    ends = [finish(reason)._replace(usage=Usage(30, 20, 7, 3)) for reason in ("stop", "length")]
    scripted.model.scripts = {index: [READ, end] for index, end in enumerate(ends)}
    scripted.ask(CHAT, HI | {"n": 2})
    assert capsys.readouterr().err.endswith("prompt 30 (20 cached), answer 14, length and stop\n")


def test_a_fault_is_logged_and_not_shown(scripted, caplog):
    scripted.model.error = KeyError("private")
    reply = scripted.ask(MESSAGES, HI)
    assert (reply.status, reply.json["error"]["type"]) == (500, "api_error") and "private" not in reply.text
    assert until(lambda: "private" in caplog.text)
    caplog.clear()


def test_the_page_needs_no_key_and_gives_only_its_own_files(scripted_server, tmp_path, monkeypatch):
    (folder := tmp_path / "page").mkdir()
    for name in "index.html", "chat.js", "notes.txt", "../outside.js":
        (folder / name).write_text(name)
    monkeypatch.setattr(app, "PAGE", folder)
    locked, unlocked = scripted_server(api_keys=("k",)), scripted_server()
    for path, name, kind in ("/", "index.html", "text/html"), ("/page/chat.js", "chat.js", "text/javascript"):
        reply = locked.ask(path)
        assert (reply.text, reply.headers.get_content_type()) == (name, kind)
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'self'" in policy and "unsafe" not in policy
    for name in "notes.txt", "absent.js", "../outside.js", "..%2Foutside.js", "%00.js":
        assert unlocked.ask(f"/page/{name}").status == 404
