"""Running the Jinja template that came with a model, in a child process with limits on time and memory."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from converters import Ds4jaxError, Vocabulary
from ds4jax.text import renderer

MAX_SOURCE_BYTES = 256 << 10
# What one rendering may take, and how much more for each byte of the conversation as JSON.
SECONDS, SECONDS_PER_BYTE = 2.0, 1e-6  # of CPU time, so that a busy machine fails no template
MEMORY_BYTES, MEMORY_PER_BYTE = 512 << 20, 64
CHARACTERS, CHARACTERS_PER_BYTE = 1 << 18, 16


class Overrun(Ds4jaxError):
    """A template passed a limit. Unlike a refusal, that is no reason to try the conversation in another form."""


class _Child:
    """One serves every template and thread. It starts at the first request, and again after any that failed in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, limits: dict[str, float], arguments: bytes) -> dict[str, str]:
        with self._lock, contextlib.ExitStack() as on_failure:
            if not self._process or self._process.poll() is not None:
                self.stop()
                self._process = self._start()
            on_failure.callback(self.stop)  # after Ctrl-C too, or the next request would get this one's answer
            assert self._process.stdin and self._process.stdout
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.writelines([renderer.encode(limits), arguments])
                self._process.stdin.flush()
            if not (line := self._process.stdout.readline()).endswith(b"\n"):
                if (status := self._process.wait()) == -signal.SIGPROF:
                    return {"overrun": f"it ran for more than {limits['seconds']:.1f} s"}
                return {"overrun": f"the process that runs it ended with status {status}"}
            if "overrun" not in (answer := json.loads(line)):
                on_failure.pop_all()
            return answer

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        """In a session of its own, the child does not get the terminal's Ctrl-C."""
        try:
            return subprocess.Popen(
                [sys.executable, "-P", renderer.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        except OSError as error:
            raise Ds4jaxError(f"the process that runs chat templates cannot start: {error.strerror}") from error

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_child = _Child()
atexit.register(_child.stop)


class Sandbox:
    def __init__(self, vocabulary: Vocabulary, clock: Callable[[], datetime]) -> None:
        self.source, self._clock = vocabulary.chat_template or "", clock
        self._constants = {
            "bos_token": "" if vocabulary.bos is None else vocabulary.tokens[vocabulary.bos],
            "eos_token": vocabulary.tokens[vocabulary.stops[0]] if vocabulary.stops else "",
            "add_generation_prompt": True,
        }

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] = (), **variables: Any) -> str:
        if not self.source:
            raise Ds4jaxError("the model has no chat template")
        fixed = renderer.encode([self.source, self._clock().isoformat(), self._constants])
        if len(fixed) > MAX_SOURCE_BYTES:
            raise Overrun(f"the model's chat template is longer than the limit of {MAX_SOURCE_BYTES >> 10} KiB")
        if tools:
            variables["tools"] = [{"type": "function", "function": tool} for tool in tools]
        conversation = renderer.encode({"messages": messages, **variables})
        limits = {
            "seconds": SECONDS + SECONDS_PER_BYTE * len(conversation),
            "memory_bytes": MEMORY_BYTES + MEMORY_PER_BYTE * len(conversation),
            "characters": CHARACTERS + CHARACTERS_PER_BYTE * len(conversation),
        }
        answer = _child.ask(limits, fixed + conversation)
        if "prompt" not in answer:
            kind = Overrun if "overrun" in answer else Ds4jaxError
            raise kind(f"the model's chat template failed: {answer.get('overrun') or answer['error']}")
        return answer["prompt"]
