"""What clients get from a running server: alone and together, plain, with log-probabilities, a schema or drafts.

python -m benchmarks.serving URL [--clients 8] [--forced-acceptance 0.86] [--conversation 25000] [--screenshot]

Prompts are random words, so that each client has routes of its own. A rate leaves out the wait for the first token, and
is the median of `--repeats` runs. With `--forced-acceptance`, further rows have each draft count as right with that
chance, whatever it is, while all the real work is done. The other rows then show what the drafter really gives.
"""

import argparse
import base64
import io
import json
import random
import statistics
import string
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 300}
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}}
WITH_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
SHORT_WORDS = 50

type Fields = dict[str, Any]


class Reply(NamedTuple):
    rate: float  # tokens a second
    wait_seconds: float
    usage: Fields
    text: str


def _turn(words: int) -> Fields:
    return {
        "role": "user",
        "content": " ".join("".join(random.sample(string.ascii_lowercase, 2)) for _ in range(words)),
    }


def ask(url: str, messages: list[Fields], fields: Fields) -> Reply:
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, "reasoning_effort": "none"}
    body["seed"] = random.getrandbits(31)  # with one seed, a synthetic model gives all clients much the same answer
    data, headers = json.dumps(body | fields).encode(), {"Content-Type": "application/json"}
    start, first, text, usage = time.perf_counter(), 0.0, "", dict[str, Any]()
    with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/chat/completions", data, headers)) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in event:
                raise OSError(event["error"]["message"])
            usage = event.get("usage") or usage
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first = first or time.perf_counter() * bool(text)
    return Reply((usage["completion_tokens"] - 1) / (time.perf_counter() - first), first - start, usage, text)


def report(name: str, url: str, clients: list[Fields], tokens: int, repeats: int) -> None:
    with ThreadPoolExecutor(len(clients)) as pool:
        runs = [
            list(pool.map(lambda own: ask(url, [_turn(SHORT_WORDS)], own | {"max_tokens": tokens}), clients))
            for _ in range(repeats)
        ]
    rate, replies = sorted(sum(x.rate for x in run) for run in runs)[repeats // 2], [x for run in runs for x in run]
    drawn = sum(x.usage["completion_tokens"] for x in replies)
    accepted = sum(x.usage["completion_tokens_details"]["accepted_prediction_tokens"] for x in replies)
    print(
        f"{name:44}{rate:7.1f} tokens/s, {drawn / (drawn - accepted):.2f} a step; "
        f"first token within {max(x.wait_seconds for x in replies):.2f} s",
        flush=True,
    )


def conversation(url: str, words: int) -> None:
    messages = [_turn(words)]
    for name in "first turn", "second turn":
        reply = ask(url, messages, {"max_tokens": 128})
        computed = reply.usage["prompt_tokens"] - reply.usage["prompt_tokens_details"]["cached_tokens"]
        print(
            f"{name}: {computed:,} of {reply.usage['prompt_tokens']:,} tokens computed in {reply.wait_seconds:.2f} s "
            f"({computed / reply.wait_seconds:,.0f} a second), then {reply.rate:.1f} tokens/s"
        )
        messages += [{"role": "assistant", "content": reply.text}, _turn(SHORT_WORDS)]


def _screenshot() -> Fields:
    """Of a screen full of text, which no earlier request has sent."""
    image, png = Image.new("RGB", (1920, 1080), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((8, 8), "\n".join(_turn(80)["content"] for _ in range(56)), "black", font_size=15)
    image.save(png, "PNG")
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}


def screenshot(url: str, repeats: int) -> None:
    """Beside a text of about as many tokens."""
    seen = [ask(url, [_screenshot()], {"max_tokens": 8}) for _ in range(repeats)]
    tokens, words = seen[0].usage["prompt_tokens"], 1000
    words = words * (tokens - 16) // ask(url, [_turn(words)], {"max_tokens": 8}).usage["prompt_tokens"]
    read = [ask(url, [_turn(words)], {"max_tokens": 8}) for _ in range(repeats)]
    for name, replies in ("a screenshot of 1920 × 1080", seen), ("text", read):
        seconds = statistics.median(reply.wait_seconds for reply in replies)
        print(f"{name}: {replies[0].usage['prompt_tokens']:,} tokens, the first of the answer in {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=8, help="1 leaves those rows out")
    parser.add_argument("--tokens", type=int, default=512, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--forced-acceptance", type=float, metavar="CHANCE")
    parser.add_argument(
        "--conversation", type=int, nargs="+", default=[], metavar="WORDS", help="also two turns of one"
    )
    parser.add_argument("--screenshot", action="store_true", help="also the wait that an image adds")
    args, plain = parser.parse_args(), dict[str, Any]()
    rows = {"plain": [plain], "log-probabilities": [WITH_LOGPROBS], "schema": [WITH_SCHEMA]}
    if args.clients > 1:
        others = [plain] * (args.clients - 1)
        rows |= {f"{args.clients} clients": [*others, plain], "the same, one with a schema": [*others, WITH_SCHEMA]}
    if args.forced_acceptance is not None:
        forced, label = {"ds4jax_forced_acceptance": args.forced_acceptance}, f"forced to {args.forced_acceptance}"
        rows |= {
            f"{name}, {label}": [own | forced for own in clients]
            for name, clients in rows.items()
            if "schema" not in name
        }
    random.seed(0)
    try:
        for name, clients in rows.items():
            report(name, args.url, clients, args.tokens, args.repeats)
        if args.screenshot:
            screenshot(args.url, args.repeats)
        for words in args.conversation:
            conversation(args.url, words)
    except OSError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
