"""Between text and tokens, with the fields of both llama.cpp's routes and vLLM's."""

import dataclasses
from collections.abc import Callable

from ds4jax.chat.requests import ChatRequest
from ds4jax.chat.service import MAX_TOKENIZED, Service
from ds4jax.server.chat import Chat
from ds4jax.server.errors import Json
from ds4jax.server.fields import Body
from ds4jax.server.messages import Messages
from ds4jax.server.settings import Settings
from ds4jax.text.values import listed

type Query = Callable[[Service, Body, Settings, Callable[[], bool]], Json]  # the last tells if the client has left


def count_tokens(service: Service, body: Body, settings: Settings, has_left: Callable[[], bool]) -> Json:
    request = dataclasses.replace(Messages(body, settings).request, is_abandoned=has_left)
    return {"input_tokens": service.count_tokens(request)}


def tokenize(service: Service, body: Body, settings: Settings, has_left: Callable[[], bool]) -> Json:
    if "messages" in body.fields:
        request = Chat(body, settings).request
    else:
        request = ChatRequest(raw=body.get("content" if "content" in body.fields else "prompt", str, ...))
    request, special = dataclasses.replace(request, is_abandoned=has_left), body.get("parse_special", bool, True)
    tokens = [] if request.raw == "" else service.tokenize(request, special=special)
    reply: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}
    if body.get("return_token_strs", bool):
        reply["token_strs"] = [spelling.decode(errors="replace") for spelling in service.spell(tokens)]
    if body.get("with_pieces", bool):
        reply["tokens"] = [
            {"id": x, "piece": _piece(own)} for x, own in zip(tokens, service.spell(tokens), strict=True)
        ]
    return reply


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def detokenize(service: Service, body: Body, settings: Settings, has_left: Callable[[], bool]) -> Json:
    tokens = listed(body.get("tokens", list[int], ...), "tokens", MAX_TOKENIZED)
    return dict.fromkeys(("content", "prompt"), b"".join(service.spell(tokens)).decode(errors="replace"))
