"""The `serve` command, in this process, with a script in place of the model."""

import contextlib
import http.client
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import typer

import ds4jax
from ds4jax.api.loading import DEFAULT_MODEL
from ds4jax.cli import serve
from ds4jax.cli.common import UsageError
from ds4jax.cli.loading import Loading
from ds4jax.server import listening
from tests.server.scripted import CHAT, HOLD, LEAST, READ, Scripted, until


@pytest.fixture
def command(monkeypatch):
    seen = SimpleNamespace(lines=[], model=Scripted(), loaded=None, running_at_close=None)

    def supervisor(options, **settings):
        seen.loaded = {"model": options["model"], **Loading(**options["loading"]).options, **options["engine"]}
        seen.opened = options["cache"] | {name: settings[name] for name in ("queue_size", "stall_seconds")}
        return seen.model

    @contextlib.contextmanager
    def supervised_replies(backend, model, folder, ple_gguf):
        yield backend
        seen.running_at_close = [job for job in seen.model.jobs if not job.cancelled]

    def run(*words):
        app = typer.Typer()
        app.command(context_settings={"ignore_unknown_options": True})(serve.serve)
        app(["--port", "0", *words], standalone_mode=False)

    monkeypatch.delenv("DS4JAX_API_KEY", raising=False)
    monkeypatch.setattr("ds4jax.chat.opening.supervised_replies", supervised_replies)
    monkeypatch.setattr("ds4jax.worker.supervisor.Supervisor", supervisor)
    monkeypatch.setattr(serve, "say", seen.lines.append)
    seen.run = run
    return seen


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_until_a_signal(command, monkeypatch, number):
    def client():
        address = until(lambda: command.lines and command.lines[-1]).removeprefix("listening on http://")
        try:
            connections = [http.client.HTTPConnection(address, timeout=20) for _ in range(2)]
            for connection, key in zip(connections, ("wrong", "k"), strict=True):
                connection.request("POST", CHAT, json.dumps(LEAST[CHAT]), {"x-api-key": key})
            refused = connections[0].getresponse().status
            until(lambda: command.model.jobs)
        finally:
            os.kill(os.getpid(), number)
        return refused, connections[1].getresponse().status

    monkeypatch.setenv("DS4JAX_API_KEY", "k")
    command.model.script, handler = [READ, HOLD, READ], signal.getsignal(number)
    with ThreadPoolExecutor() as pool:
        statuses = pool.submit(client)
        command.run()
    assert statuses.result() == (401, 503) and command.running_at_close == [] and signal.getsignal(number) is handler
    assert (command.loaded["model"], command.loaded["parallel"]) == (DEFAULT_MODEL, "auto")
    assert command.opened == dict(queue_size=64, ram_bytes=None, folder=None, disk_bytes=2**32, stall_seconds=120)


def test_ds4s_flags(command, monkeypatch):
    monkeypatch.setattr(listening, "run", lambda *_: None)
    flags = "--kv-cache-min-tokens 512 -t 8 /models/flash.gguf --trace=t --mtp --ctx 999 --batched-session 4 --cors"
    more = (
        "--kv-disk-dir kv --kv-disk-space-mb 2 --kv-ram-mb 3 --queue 0 --backend cpu --ssd-streaming-cache-experts 2GB"
    )
    command.run(*flags.split(), *more.split(), "--stall-seconds", "7")
    expected = {"model": "/models/flash.gguf", "context": 999, "parallel": 4, "device": "cpu", "expert_cache": "2GiB"}
    assert command.loaded.items() >= expected.items()
    assert command.opened == dict(queue_size=0, ram_bytes=3 * 2**20, folder="kv", disk_bytes=2 * 2**20, stall_seconds=7)
    assert command.lines[0] == "note: ignoring --kv-cache-min-tokens, -t, --trace, --mtp"
    assert command.lines[1].startswith("warning: any web page")


def test_listening_beyond_loopback_without_a_key_is_warned_of(command, monkeypatch):
    monkeypatch.setattr(listening, "run", lambda *_: None)
    unbound = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))
    monkeypatch.setattr(listening, "bind", lambda *_: contextlib.nullcontext(unbound))
    command.run("--host", "0.0.0.0", "--api-key", "k")
    assert command.lines == ["shutting down"]
    command.run("--host", "0.0.0.0")
    assert command.lines[1].startswith("warning: anyone who can reach http://0.0.0.0:8000")


def test_a_taken_port_fails_before_the_model_loads(command):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ds4jax.Ds4jaxError, match=r"already in use$"):
        command.run("--port", str(taken.getsockname()[1]))
    assert command.loaded is None


def test_bad_flags(command):
    for words in (
        ["--parallel", "0"],
        ["--parallel", "33"],
        ["--stall-seconds", "inf"],
        ["--stall-seconds", "0.1"],
        ["--kv-ram-mb", "lots"],
        ["--kv-disk-dir", ""],
        ["--api-key", ""],
        ["--host", ""],
        ["--cors-origin", "app.test"],
        ["--allow-host", "http://box.test"],
        ["--vision", "file"],
        ["--trace"],
        ["--prot", "1"],
        ["one", "-m", "two"],
    ):
        with pytest.raises(UsageError, match=words[0]):
            command.run(*words)
    assert command.loaded is None
