"""`ds4jax serve` in processes of its own, as a client sees it."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.compiling import as_for_a_user

TIMEOUT_SECONDS = 900


def until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Server:
    """`ds4jax serve`, at the head of a process group as it is in a terminal."""

    def __init__(self, model, folder, *flags, optimised=False):
        """A tiny model's server spends its time compiling, so only a real one's is worth optimising."""
        self._log = folder / "log"
        words = [sys.executable, "-m", "ds4jax", "serve", model, "--port", "0", "--cpu", "--dtype", "float32", *flags]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"XDG_STATE_HOME": str(folder), "PYTHONPATH": path}
        environment = as_for_a_user(environment) if optimised else environment
        environment.pop("DS4JAX_API_KEY", None)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, words)), env=environment, stderr=log, process_group=0)

    def lines(self, start=""):
        return [line for line in self._log.read_text().splitlines() if line.startswith(start)]

    def wait(self):
        until(lambda: self.lines("listening on") or self.process.poll() is not None)
        assert self.process.poll() is None, self.lines()
        self.address = self.lines("listening on")[0].rpartition("/")[2]
        until(lambda: self.get("/health")[0] == 200)

    def close(self):
        self.process.kill()
        self.process.wait()

    def worker(self):
        def find():
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self.process.pid).children()
                return next((child for child in children if "ds4jax.worker" in child.cmdline()), None)

        return until(find)

    def kill_worker(self):
        deaths = len(self.lines("warning: the worker"))
        self.worker().kill()
        until(lambda: len(self.lines("warning: the worker")) > deaths)

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def ask(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            yield connection.getresponse()

    def get(self, path):
        with self.ask(path) as response:
            return response.status, json.load(response)

    def complete(self, body, on_piece=lambda: None):
        """Returns the stream's pieces, each with the tokens that it names, and why it ended; and its usage."""
        pieces, usage = [], None
        with self.ask("/v1/completions", body | {"stream_options": {"include_usage": True}}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    usage = chunk.get("usage") or usage
                    for choice in chunk["choices"]:
                        if choice["text"] or choice["finish_reason"]:
                            tokens = (choice.get("logprobs") or {}).get("tokens")
                            pieces.append((choice["text"], tokens, choice["finish_reason"]))
                            on_piece()
        return (pieces, usage["completion_tokens"]), usage
