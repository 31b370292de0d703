"""The chat's input and output: lines from a person or a pipe, and text that cannot command the terminal."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ds4jax.folders import state_folder
from ds4jax.text import read_text

DIM, PLAIN = "\x1b[2m", "\x1b[0m"
# Control characters become their Unicode pictures. This goes by the character, since a sequence can span two tokens.
HARMLESS: dict[int, int | None] = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
HARMLESS |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD) | {ord("\r"): None}
HISTORY = "chat-history-v1"


class Screen:
    def __init__(self, *, interactive: bool) -> None:
        self.interactive = interactive
        styled = interactive and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._dims = styled and not os.environ.get("NO_COLOR")
        self._open: TextIO | None = None  # the stream whose line is unfinished

    def answer(self, text: str) -> None:
        self._write(sys.stdout, text)

    def reasoning(self, text: str) -> None:
        self._write(sys.stderr, text, dim=True)

    def note(self, text: str) -> None:
        self._write(sys.stderr, f"{text}\n", dim=True)

    def error(self, text: str) -> None:
        self._write(sys.stderr, f"error: {' '.join(text.splitlines())}\n")

    def end_line(self) -> None:
        if self._open:
            print(file=self._open, flush=True)
            self._open = None

    def _write(self, stream: TextIO, text: str, *, dim: bool = False) -> None:
        if not (text := text.translate(HARMLESS)):
            return
        if self._open is not stream:
            self.end_line()
        print(DIM + text + PLAIN if dim and self._dims else text, end="", file=stream, flush=True)
        self._open = None if text.endswith("\n") else stream


@contextlib.contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:  # as in a job that a script put in the background
        signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def piped_lines(screen: Screen) -> Iterator[str]:
    """UTF-8 comes line by line, so that a program can wait for each answer before it writes the next turn."""
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    if b"\0" in (start := stream.peek()) or start.startswith((b"\xff\xfe", b"\xfe\xff")):
        yield from read_text("-").split("\n")
        return
    for number, line in enumerate(stream, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            screen.error(f"line {number} of standard input is not UTF-8")


class PrivateHistory(FileHistory):
    """If the file cannot be used, the history lasts as long as the chat."""

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError):
            self.filename = state_folder() / HISTORY
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            self.filename = path = state_folder() / HISTORY
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.chmod(0o600)
            super().store_string(string)


def typed_lines() -> Iterator[str]:
    keys, output = KeyBindings(), create_output(always_prefer_tty=True)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](history=PrivateHistory(HISTORY), key_bindings=keys, output=output)
    while True:
        try:
            yield session.prompt("> ", prompt_continuation="  ", handle_sigint=False)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
