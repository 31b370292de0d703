"""From a file of chats to the tokens that a model is trained on."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from converters import Ds4jaxError, Vocabulary
from ds4jax.console import Wait
from ds4jax.text import Tokenizer, read_text
from ds4jax.text.base import ChatFormat
from ds4jax.text.messages import parse_messages, parse_tools
from ds4jax.text.values import from_json, listed, mapping

NAMED_LINES = 5  # the most bad ones that an error describes


class Chat(NamedTuple):
    line: int
    messages: Sequence[Any]
    tools: Sequence[Any]
    answers: list[int]  # the places of the messages to learn


class Chats(NamedTuple):
    name: str
    chats: list[Chat]
    digest: str


class Example(NamedTuple):
    tokens: list[int]
    learnt: list[bool]  # for each token: whether the assistant drew it


def _of_each_line[Line, Result](
    name: str, lines: Sequence[tuple[int, Line]], function: Callable[[int, Line], Result]
) -> list[Result]:
    results, faults = [], []
    with Wait("reading the chats") as wait:
        for number, line in wait.each(lines):
            try:
                results.append(function(number, line))
            except Ds4jaxError as error:
                faults.append(f"line {number}: {error}")
    if faults:
        more = [f"and {len(faults) - NAMED_LINES:,} more lines"] * (len(faults) > NAMED_LINES)
        raise Ds4jaxError(f"{name}: {'; '.join(faults[:NAMED_LINES] + more)}")
    return results


def _chat(number: int, line: str) -> Chat:
    fields = mapping(from_json(line, "the line"), "the line")
    if "messages" not in fields:
        raise Ds4jaxError("it has no `messages`")
    messages, given = fields["messages"], listed(fields.get("tools") or [], "tools", len(line))
    parse_messages(messages)
    parse_tools(tools := [mapping(tool, "a tool").get("function", tool) for tool in given])
    if any(message.get("weight", 1) not in (0, 1) for message in messages):
        raise Ds4jaxError("a message's `weight` must be 0 or 1")
    answers = [i for i, own in enumerate(messages) if i and own["role"] == "assistant" and own.get("weight", 1)]
    if not answers:
        raise Ds4jaxError("it has no answer of the assistant's to learn")
    return Chat(number, messages, tools, answers)


def read_chats(path: str | os.PathLike[str]) -> Chats:
    """A JSON object on each line, with `messages` as in OpenAI's chat API, and perhaps `tools`."""
    text, name = read_text(path), "standard input" if path == "-" else os.fspath(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise Ds4jaxError(f"{name} is empty")
    digest = hashlib.sha256("\n".join(line for _, line in lines).encode()).hexdigest()
    return Chats(name, _of_each_line(name, lines, _chat), digest)


def _end_of_turn(chat: ChatFormat, stops: Sequence[int]) -> int:
    """Of the tokens that stop an answer, the one that the format writes after one."""
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
    short, long = (chat.render(turns, thinking=False) for turns in ([question], [question, answer, question]))
    after = itertools.dropwhile(lambda pair: pair[0] == pair[1], itertools.zip_longest(long, short))
    return next((token for token, _ in after if token in stops), stops[0])


def examples_of(
    chats: Chats, chat: ChatFormat, tokenizer: Tokenizer, vocabulary: Vocabulary, context: int
) -> list[list[Example]]:
    """Each chat's. An answer follows the very prompt that it would be served with. Answers share an example for as
    long as each prompt continues the one before, which it does unless the format drops past reasoning.
    """
    end = _end_of_turn(chat, list(vocabulary.stops))

    def examples(own: Chat) -> Iterator[Example]:
        tokens, learnt = list[int](), list[bool]()
        for place in own.answers:
            (message,) = parse_messages([own.messages[place]])
            thinking = bool(message.reasoning) and chat.can_think
            prompt = chat.render(own.messages[:place], thinking=thinking, tools=own.tools)
            answer = [*tokenizer.encode_parts(chat.turn(message, reasoning=thinking)), end]
            if prompt[: len(tokens)] != tokens:
                yield Example(tokens, learnt)
                learnt = []
            tokens, learnt = prompt + answer, learnt + [False] * (len(prompt) - len(learnt)) + [True] * len(answer)
            if len(tokens) > context:
                raise Ds4jaxError(f"it has {len(tokens):,} tokens or more, and the context is {context:,}")
        yield Example(tokens, learnt)

    return _of_each_line(chats.name, [(own.line, own) for own in chats.chats], lambda _, own: list(examples(own)))
