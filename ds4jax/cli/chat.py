"""A conversation in the terminal. Answers go to standard output; reasoning and all else go to standard error."""

import contextlib
import dataclasses
import functools
import queue
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from converters import Ds4jaxError
from ds4jax.chat.requests import ChatRequest, Event, Finish, Prefilling, Reasoning, Text, TooLong
from ds4jax.chat.service import Service
from ds4jax.cli.terminal import Screen, on_interrupt, piped_lines, typed_lines
from ds4jax.options import checked_effort
from ds4jax.runtime.compiles import waiting
from ds4jax.text import read_text
from ds4jax.text.images import ImagePart, checked_file

COMMAND = re.compile(r"(/[a-z]+)(?:[ \t]+(.*?))?\s*")  # one line, and no path such as /usr/bin
HELP = """\
/think, /nothink  reason before answering, or answer at once
/effort LEVEL     how hard to reason: low, medium, high, xhigh or max
/read FILE        send a text file as the next message
/image FILE       send an image with the next message
/new              forget the conversation
/ctx              show how long the conversation is
/quit, Ctrl-D     leave
Ctrl-C            end the answer
Alt-Enter         start a new line; pasted lines stay one message
Up, Ctrl-R        recall or search earlier messages"""


def chat(replies: Service, template: ChatRequest, *, system: str | None, images: Sequence[bytes] = ()) -> None:
    """Runs until `/quit` or the end of the input. `template` gives each request all but its messages.

    The `images` go with the first.
    """
    if sys.stdin is None:
        raise Ds4jaxError("standard input is closed")
    screen = Screen(interactive=sys.stdin.isatty())
    conversation = Conversation(replies, template, system, screen)
    conversation.images += images
    if screen.interactive:
        screen.note("/help lists the commands, and Ctrl-D leaves.")
    # A person's second Ctrl-C may land between the answer and the next prompt.
    with on_interrupt((lambda *_: None) if screen.interactive else signal.getsignal(signal.SIGINT)):
        for line in typed_lines() if screen.interactive else piped_lines(screen):
            try:
                if not (command := COMMAND.fullmatch(line)):
                    if line.strip():
                        conversation.ask(line)
                elif command[1] in ("/quit", "/exit"):
                    return
                else:
                    conversation.obey(command[1], command[2] or "")
            except TooLong as error:
                screen.error(f"{error}: send less, or start again with /new")
            except Ds4jaxError as error:
                screen.error(str(error))


class Conversation:
    """A turn joins it only with its answer, so a failure leaves it as it was."""

    def __init__(self, replies: Service, template: ChatRequest, system: str | None, screen: Screen) -> None:
        self.replies, self.template, self.screen = replies, template, screen
        self.opening = [{"role": "system", "content": system}] if system is not None else []
        self.turns: list[dict[str, Any]] = []
        self.images: list[bytes] = []  # for the next message

    def obey(self, command: str, argument: str) -> None:
        match command:
            case "/read":
                self.ask(_file_text(argument))
            case "/image" if not self.replies.image_pixels:
                raise Ds4jaxError("the model was loaded without images: start again with --vision")
            case "/image":
                self.images.append(checked_file(_file_name(command, argument)))
                self.screen.note("The image goes with your next message.")
            case "/ctx":
                size = self.replies.count_tokens(self._request("")) if self.turns else 0
                self.screen.note(
                    f"The conversation has {size:,} tokens, and /new empties it. The context's size is set when the "
                    f"model loads: to change it, start again with --ctx {argument if argument.isdecimal() else 'N'}."
                )
            case "/help" | "/new" | "/think" | "/nothink" if argument:
                raise Ds4jaxError(f"{command} stands alone on its line")
            case "/help":
                self.screen.note(HELP)
            case "/new":
                self.turns, self.images = [], []
                self.screen.note("A new conversation.")
            case "/think" | "/effort" if not self.replies.can_think:
                raise Ds4jaxError("this model has no thinking mode")
            case "/think" | "/nothink":
                self.template = dataclasses.replace(self.template, thinking=command == "/think")
                self.screen.note(f"Thinking is {'on' if self.template.thinking else 'off'}.")
            case "/effort":
                self.template = dataclasses.replace(self.template, thinking=True, effort=checked_effort(argument))
                self.screen.note(f"Thinking is on, with the effort {argument}.")
            case _:
                raise Ds4jaxError(f"{command} is no command: see /help, or put a space before it to send it")

    def ask(self, question: str) -> None:
        content = (
            [*(ImagePart(functools.partial(bytes, data)) for data in self.images), question]
            if self.images
            else question
        )
        self.images = []  # or one that is too large would stop every later message
        reasoning, answer, finish = self._stream(self._request(content))
        if finish and finish.reason == "failed":
            raise Ds4jaxError(finish.error)
        summary = _statistics(finish) if finish else "stopped"
        if answer or (finish and finish.reason == "stop"):
            reply = {"role": "assistant", "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
            self.turns += [{"role": "user", "content": content}, reply]
        else:
            summary += "; with no answer, the turn is forgotten"
        self.screen.note(summary)

    def _request(self, question: Any) -> ChatRequest:
        messages = [*self.opening, *self.turns, {"role": "user", "content": question}]
        return dataclasses.replace(self.template, messages=messages)

    def _stream(self, request: ChatRequest) -> tuple[str, str, Finish | None]:
        """Ctrl-C returns at once, with no `Finish`: that would wait for a prefill chunk or the compiler."""
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # which a signal's handler may write to
        reasoning = answer = ""
        with on_interrupt(lambda *_: events.put(None)), contextlib.ExitStack() as until_answered:
            wait = until_answered.enter_context(waiting("reading"))
            cancel = self.replies.start(request, events.put)
            try:
                while (event := events.get()) is not None and not isinstance(event, Finish):
                    if not isinstance(event, Prefilling):
                        until_answered.close()
                    match event:
                        case Prefilling(total, done, cached):
                            wait(done - cached, total - cached)
                        case Reasoning(text):
                            reasoning += text
                            self.screen.reasoning(text)
                        case Text(text, _):
                            answer += text
                            self.screen.answer(text)
            finally:
                cancel()
        self.screen.end_line()
        return reasoning, answer, event


def _file_name(command: str, argument: str) -> str:
    name = re.sub(r"""^(['"])(.*)\1$""", r"\2", argument)  # as a terminal quotes a file that is dropped on it
    if name in ("", "-") or "\0" in name:
        raise Ds4jaxError(f"{command} needs a file's name")
    return name


def _file_text(argument: str) -> str:
    name = _file_name("/read", argument)
    try:
        with on_interrupt(signal.default_int_handler):  # a pipe may never end
            text = read_text(name)
    except KeyboardInterrupt:
        raise Ds4jaxError(f"stopped reading {name!r}") from None
    if not text.strip():
        raise Ds4jaxError(f"{name!r} is empty")
    return text


def _statistics(finish: Finish) -> str:
    usage, timings = finish.usage, finish.timings
    read = _speed(usage.prompt_tokens - usage.cached_tokens, timings.prefill_seconds)
    written = _speed(usage.answer_tokens - 1, timings.decode_seconds)  # the prefill gives the first token
    drafted = usage.accepted_drafts + usage.rejected_drafts
    drafts = f"; drafts: {usage.accepted_drafts} of {drafted} accepted" if drafted else ""
    ending = ", cut off at the limit" if finish.reason == "length" else ""
    return (
        f"prompt: {usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} cached{read}; "
        f"answer: {usage.answer_tokens:,} tokens{written}{ending}{drafts}"
    )


def _speed(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.1f} tokens/s" if tokens > 0 and seconds > 0 else ""
