import contextlib
import json
from datetime import datetime

import pytest

from converters import open_model
from ds4jax.chat.requests import Arguments, Call, ChatRequest, Reasoning, Text
from ds4jax.chat.service import Service
from ds4jax.text import Tokenizer, chat_format
from tests.chat.scripted import ScriptedBackend, collect
from tests.qwen_files import write_qwen
from tests.text.conftest import granite, granite_vocabulary, reference, tokenizer, vocabulary  # noqa: F401


class Outcome:
    def __init__(self, events):
        self.events, self.finish = events, events[-1]
        self.text, self.reasoning = ("".join(e.text for e in events if type(e) is kind) for kind in (Text, Reasoning))
        self.called = [event for event in events if type(event) is Call]
        self.sent = []  # each call's name, and the pieces of its arguments
        for event in events:
            if type(event) is Call:
                self.sent.append((event.name, [event.arguments]))
            elif type(event) is Arguments:
                self.sent[-1][1].append(event.text)

    @property
    def calls(self):
        return [(name, json.loads("".join(pieces))) for name, pieces in self.sent]


class Model:
    """A service on a scripted backend."""

    def __init__(self, text_tokenizer, chat, folder=None):
        self.tokenizer, self.chat, self.backend = text_tokenizer, chat, ScriptedBackend(text_tokenizer, chat)
        self.service = Service(self.backend, text_tokenizer, chat, folder=folder)

    def ask(self, answer="", **fields):
        self.backend.answers[0] = answer
        defaults = {"thinking": False} | ({} if "raw" in fields else {"messages": [{"role": "user", "content": "U"}]})
        return Outcome(collect(self.service, ChatRequest(**defaults | fields)))

    def reopened(self, folder):
        self.service.close()
        self.service = Service(self.backend, self.tokenizer, self.chat, folder=folder)

    @property
    def request(self):
        return self.backend.requests[-1]


@pytest.fixture
def deepseek(tokenizer, vocabulary):  # noqa: F811
    yield (model := Model(tokenizer, chat_format(tokenizer, vocabulary, "deepseek4")))
    model.service.close()


@pytest.fixture(scope="session")
def qwen_vocabulary(tmp_path_factory):
    with contextlib.closing(open_model(write_qwen(tmp_path_factory.mktemp("qwen"))[0])) as files:
        return files.vocabulary


@pytest.fixture
def qwen(qwen_vocabulary):
    words = Tokenizer(qwen_vocabulary, "qwen4exp")
    yield (model := Model(words, chat_format(words, qwen_vocabulary, "qwen4exp")))
    model.service.close()


@pytest.fixture(scope="session")
def shared_ibm(granite, granite_vocabulary):  # noqa: F811
    chat = chat_format(granite, granite_vocabulary, "granitemoe", clock=lambda: datetime(2025, 3, 9))
    yield (model := Model(granite, chat))
    model.service.close()


@pytest.fixture
def ibm(shared_ibm):
    """Granite's real tokenizer and template. One service serves all tests, as its grammar tables take a while."""
    shared_ibm.backend.masks = 0
    return shared_ibm
