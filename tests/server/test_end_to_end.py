"""`ds4jax serve` with its real worker."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.reliability.kill_worker import KINDS, request
from tests.serving import Server

OWN_LINES = (
    "loaded in ",
    "ready after ",
    "listening on ",
    "warning: the worker failed",
    "shutting down",
)


def has_back_end(pid):
    """XLA's threads are named so."""
    return any(name.read_text().startswith("tf_") for name in Path(f"/proc/{pid}/task").glob("*/comm"))


@pytest.mark.slow
def test_a_kill_in_mid_stream_costs_no_client_a_token_and_ctrl_c_ends_both_processes(
    tiny_granite, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # for the second worker
    profile, prefixes, streaming = tmp_path / "profile", tmp_path / "prefixes", threading.Event()
    flags = "--ctx", 256, "--prefill-chunk", 32, "--parallel", 2, "--spec", 3, "--ssd-streaming", "--no-prefetch"
    requests = [request(index, 24) for index in range(len(KINDS))]
    server = Server(tiny_granite, tmp_path, *flags, "--kv-disk-dir", prefixes, "--expert-profile", profile)
    with ThreadPoolExecutor(len(requests)) as pool, contextlib.closing(server):
        server.wait()
        want = [answer for answer, _ in pool.map(server.complete, requests)]
        before, worker = server.get("/status")[1], server.worker()
        assert before["late_compiles"] == 0

        def freeze():
            if not streaming.is_set():
                worker.suspend()
                streaming.set()

        got = pool.map(lambda body: server.complete(body, freeze), requests)
        assert streaming.wait(60)
        server.kill_worker()
        assert server.get("/health")[0] == 503
        answers, usages = zip(*got, strict=True)
        assert list(answers) == want
        assert all(usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1 for usage in usages)

        server.wait()  # the new worker answers while it warms up
        after, worker = server.get("/status")[1], server.worker()
        assert after["healthy"] and after["restarts"] == 1 and after["decoded_tokens"] > before["decoded_tokens"]
        assert after["drafted_tokens"] and after["late_compiles"] == 0
        assert has_back_end(worker.pid) and not has_back_end(server.process.pid)
        assert not profile.exists() and server.interrupt() == 0
    assert not worker.is_running() and json.loads(profile.read_text())["uses"]
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("ds4jax/faults/*"))
    assert report["signal"] == signal.SIGKILL and any(job["answer_tokens"] for job in report["jobs"])
    assert all(line.startswith(OWN_LINES) or line[2] == ":" for line in server.lines()), server.lines()
