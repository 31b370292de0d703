"""Sends a server many mixed requests, some malformed, oversized or abandoned, and checks that it stays well.

python -m benchmarks.soak URL [--requests 1000] [--clients 8] [--seed 0] [--pid PID]

If the server needs a key, put it in DS4JAX_API_KEY.
"""

import argparse
import collections
import contextlib
import dataclasses
import http.client
import json
import os
import random
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil

TIMEOUT_SECONDS = 600
KINDS = {"plain": 30, "streamed": 30, "malformed": 15, "oversized": 5, "abandoned": 15, "unfinished": 5}
# How a good stream ends.
ENDINGS = {
    "/v1/chat/completions": (b'"timings"',),
    "/v1/completions": (b'"timings"',),
    "/v1/responses": (b"response.completed", b"response.incomplete"),
    "/v1/messages": (b"message_stop",),
}
WORDS = ("why", "is", "the", "sky", "blue", "é", "🙂", "<b>", "\n", "42")


class Case(NamedTuple):
    kind: str
    path: str
    body: bytes
    wait_seconds: float  # before leaving


@dataclasses.dataclass
class Result:
    outcomes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    faults: list[str] = dataclasses.field(default_factory=list)
    rss_bytes: list[int] = dataclasses.field(default_factory=list)  # after each tenth


def _case(rng: random.Random) -> Case:
    kind, path = rng.choices(list(KINDS), list(KINDS.values()))[0], rng.choice(list(ENDINGS))
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path, "messages")
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    values: dict[str, Any] = {
        field: [{"role": "user", "content": text}] if field == "messages" else text,
        limit: 10_000 if kind == "abandoned" else rng.randint(1, 8),
        "temperature": rng.choice((0, 1)),
        "stream": kind == "streamed" or (kind != "plain" and rng.random() < 0.5),
    }
    if path.endswith("completions"):
        values["n"] = rng.choice((1, 1, 2))
    body = json.dumps(values).encode()
    if kind == "malformed":
        changes = {field: 7}, {limit: "many"}, {"temperature": float("nan")}, {"n": 33}
        broken = body[: rng.randrange(len(body))], b"[" * 10_000, b"\xff" + body, b"null"
        body = rng.choice([*broken, *(json.dumps(values | change).encode() for change in changes)])
    return Case(kind, path, body, rng.choice((0, 0.002, 0.03)))


@dataclasses.dataclass(frozen=True)
class _Target:
    url: urllib.parse.SplitResult
    key: str | None

    @contextlib.contextmanager
    def ask(self, path: str, body: bytes | None = None, more_bytes: int = 0) -> Iterator[http.client.HTTPConnection]:
        """Promises `more_bytes` that it never sends."""
        kind = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if body is not None:
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body) + more_bytes)}
        with contextlib.closing(kind(self.url.netloc, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", self.url.path.rstrip("/") + path, body, headers)
            yield connection

    def get(self, path: str) -> dict[str, Any]:
        with self.ask(path) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise http.client.HTTPException(f"{path} gave {response.status}")
            return json.loads(response.read())

    def send(self, case: Case) -> tuple[str, bool]:
        """What happened, and whether that is right."""
        try:
            with self.ask(case.path, case.body, {"oversized": 2**32, "unfinished": 9}.get(case.kind, 0)) as connection:
                if case.kind in ("abandoned", "unfinished"):
                    time.sleep(case.wait_seconds)
                    return "left", True
                response = connection.getresponse()
                status, data = response.status, response.read()
            if status != 200:
                expected = {"malformed": 400, "oversized": 413}.get(case.kind)
                busy = status == 429 and "Retry-After" in response.headers
                return str(status), (status == expected or busy) and "error" in json.loads(data)
            if case.kind == "streamed":
                return "200", any(ending in data for ending in ENDINGS[case.path])
            return "200", case.kind == "plain" and "usage" in json.loads(data)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return repr(error), False


def soak(
    url: str,
    *,
    requests: int = 1000,
    clients: int = 8,
    seed: int = 0,
    key: str | None = None,
    pid: int | None = None,
    settle_seconds: float = 60,
) -> Result:
    """The server must have no other clients."""
    target, rng, result = _Target(urllib.parse.urlsplit(url), key), random.Random(seed), Result()
    process = None if pid is None else psutil.Process(pid)
    try:
        target.get("/status")
        with ThreadPoolExecutor(clients) as pool:
            for tenth in range(10):
                cases = [_case(rng) for _ in range(requests * tenth // 10, requests * (tenth + 1) // 10)]
                for case, (outcome, right) in zip(cases, pool.map(target.send, cases), strict=True):
                    result.outcomes[f"{case.kind} {outcome}"] += 1
                    if not right:
                        result.faults.append(f"{case.kind} {case.path} gave {outcome}: {case.body[:200]!r}")
                if process:
                    result.rss_bytes.append(process.memory_info().rss)
        deadline = time.monotonic() + settle_seconds
        while (status := target.get("/status"))["running"] + status["waiting"]:
            if time.monotonic() > deadline:
                result.faults.append(f"{status['running']} left running, and {status['waiting']} waiting")
                break
            time.sleep(0.05)
        target.get("/health")
    except (OSError, ValueError, http.client.HTTPException, psutil.Error) as error:
        result.faults.append(f"{url}: {error}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="of a ds4jax server of your own, without /v1")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pid", type=int, help="the server's, to print its memory")
    args = parser.parse_args()
    if not args.url.startswith(("http://", "https://")):
        parser.error("the URL must start with http:// or https://")
    if min(args.requests, args.clients) < 1:
        parser.error("--requests and --clients must be at least 1")
    if args.pid is not None and not psutil.pid_exists(args.pid):
        parser.error(f"there is no process {args.pid}")
    result = soak(**vars(args), key=os.environ.get("DS4JAX_API_KEY"))
    for outcome, count in sorted(result.outcomes.items()):
        print(f"{count:6} {outcome}")
    if result.rss_bytes:
        print("RSS after each tenth, MiB:", *(f"{size / 2**20:.1f}" for size in result.rss_bytes))
    if result.faults:
        parser.exit(1, "".join(f"fault: {fault}\n" for fault in result.faults))
    print("healthy, with nothing left running")


if __name__ == "__main__":
    main()
