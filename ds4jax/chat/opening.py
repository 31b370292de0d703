"""Putting an engine to work on replies, in this process or in a supervised one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from converters import open_model
from ds4jax.api.engine import Engine
from ds4jax.chat.requests import Replies
from ds4jax.chat.service import Service
from ds4jax.messages import Backend
from ds4jax.scheduler.scheduler import Scheduler
from ds4jax.text import ChatFormat, Tokenizer, chat_format
from ds4jax.worker.supervisor import Supervisor


@contextlib.contextmanager
def _service(
    backend: Scheduler | Supervisor, tokenizer: Tokenizer, chat: ChatFormat, folder: Path | None
) -> Iterator[Service]:
    """The backend closes first, since its last reports go to the service."""
    with contextlib.closing(Service(backend, tokenizer, chat, folder=folder)) as service, contextlib.closing(backend):
        yield service


@contextlib.contextmanager
def open_replies(engine: Engine) -> Iterator[tuple[Replies, Backend]]:
    """With no queue, and the prefix cache in RAM alone."""
    scheduler = Scheduler(engine, queue=0, ram_bytes=None, folder=None, disk_bytes=0)
    with contextlib.closing(scheduler), _service(scheduler, engine.tokenizer, engine._chat, None) as service:
        yield service, scheduler


@contextlib.contextmanager
def supervised_replies(
    supervisor: Supervisor, model: str, folder: Path | None, ple_gguf: str | None = None
) -> Iterator[Replies]:
    """Closes the supervisor. Its worker has downloaded the model, of which only the vocabulary is read here."""
    with contextlib.closing(supervisor):
        with contextlib.closing(open_model(model, ple_gguf)) as files:
            tokenizer = Tokenizer(files.vocabulary, files.architecture)
            chat = chat_format(tokenizer, files.vocabulary, files.architecture)
        with _service(supervisor, tokenizer, chat, folder) as service:
            yield service
