"""One request and its reply. Each API fills in how they are spelled."""

import abc
import dataclasses
import json
import secrets
import time
from collections.abc import Iterable, Iterator

from ds4jax.chat.requests import Call, ChatRequest, Event, Finish, Logprob, Prefilling, Reasoning, Text
from ds4jax.server.errors import ApiError, Json
from ds4jax.server.fields import Fields
from ds4jax.server.settings import Settings

type Frames = Iterable[Json | str]  # the data of server-sent events

LEAST_LOGPROB = -9999.0  # JSON has no −∞


@dataclasses.dataclass
class Part:
    """A stretch of reasoning, a stretch of text, or one call."""

    index: int
    first: Reasoning | Text | Call
    pieces: list[str] = dataclasses.field(default_factory=list)
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Exchange(abc.ABC):
    """A plain reply goes through the same steps as a streamed one, and ends with `whole`."""

    finish: Finish

    def __init__(self, body: Fields, settings: Settings) -> None:
        self.model, self.key, self.created = settings.model, secrets.token_hex(12), int(time.time())
        self.streamed: bool = body.get("stream", bool, default=False)
        self.prefill = Prefilling(0, 0, 0)
        self.parts: list[Part] = []
        self._opened = False
        self.request = self.read(body, settings)

    @abc.abstractmethod
    def read(self, body: Fields, settings: Settings) -> ChatRequest: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def keep_alive(self) -> Frames: ...

    @abc.abstractmethod
    def delta(self, part: Part, event: Reasoning | Text | Call) -> Frames: ...

    @abc.abstractmethod
    def end(self) -> Frames: ...

    @abc.abstractmethod
    def fail(self, failure: ApiError) -> Frames: ...

    def begin(self) -> Frames:
        return ()

    def begin_part(self, part: Part) -> Frames:
        return ()

    def end_part(self, part: Part, *, cut_off: bool) -> Frames:
        return ()

    def frames(self, event: Event | ApiError | None) -> Iterator[Json | str]:
        """None stands for a silence."""
        if isinstance(event, Prefilling):
            self.prefill = event
        if not self._opened:  # as late as this, so that the opening can give the prompt's length
            self._opened = True
            yield from self.begin()
        match event:
            case None:
                yield from self.keep_alive()
            case ApiError():
                yield from self.fail(event)
            case Finish():
                self.finish = event
                if self.parts:
                    yield from self.end_part(self.parts[-1], cut_off=event.reason == "length")
                yield from self.end()
            case Reasoning() | Text() | Call():
                yield from self._add(event)

    def _add(self, event: Reasoning | Text | Call) -> Frames:
        if not self.parts or isinstance(event, Call) or type(event) is not type(self.parts[-1].first):
            if self.parts:
                yield from self.end_part(self.parts[-1], cut_off=False)
            self.parts.append(Part(len(self.parts), event))
            yield from self.begin_part(self.parts[-1])
        part = self.parts[-1]
        part.pieces.append(event.arguments if isinstance(event, Call) else event.text)
        part.logprobs += event.logprobs if isinstance(event, Text) else ()
        yield from self.delta(part, event)

    def joined(self, kind: type[Reasoning | Text]) -> str:
        return "".join(part.text for part in self.parts if isinstance(part.first, kind))

    def timings(self) -> Json:
        usage, timings = self.finish.usage, self.finish.timings
        # The first token of the answer comes out of the prefill.
        read, decoded = usage.prompt_tokens - usage.cached_tokens, max(0, usage.answer_tokens - 1)
        return {name: round(seconds, 6) for name, seconds in timings._asdict().items()} | {
            "prefill_tokens_per_second": rate(read, timings.prefill_seconds),
            "decode_tokens_per_second": rate(decoded, timings.decode_seconds),
        }


def rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 2) if seconds > 0 else 0.0


def server_sent(frames: Frames) -> bytes:
    """All in ASCII, since some clients split lines at Unicode's line separators too."""
    lines = []
    for frame in frames:
        if isinstance(frame, dict) and "type" in frame:
            lines.append(f"event: {frame['type']}\n")
        lines.append(f"data: {frame if isinstance(frame, str) else json.dumps(frame, separators=(',', ':'))}\n\n")
    return "".join(lines).encode()


def token_logprobs(logprobs: Iterable[Logprob]) -> list[Json]:
    def spell(spelling: bytes, logprob: float) -> Json:
        token = spelling.decode(errors="replace")
        return {"token": token, "bytes": list(spelling), "logprob": max(LEAST_LOGPROB, float(logprob))}

    return [spell(own, logprob) | {"top_logprobs": [spell(*other) for other in top]} for own, logprob, top in logprobs]
