"""From a request's bytes to JSON values, within limits."""

import asyncio
import json
import math
import re
import zlib
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ds4jax.server.errors import ApiError
from ds4jax.server.settings import Settings

MAX_DEPTH = 64
MAX_MARKS = 2**21  # brackets and commas. Parsed, a body of nothing else would take twenty times its size.
MAX_DIGITS = 100
NOT_MARKS = bytes(set(range(256)) - set(b"[]{},"))
DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _too_large(limit_bytes: int) -> ApiError:
    return ApiError(f"the body is larger than the limit of {limit_bytes:,} bytes", 413)


async def receive(request: web.Request, settings: Settings) -> bytes:
    """The body as it was sent: perhaps compressed."""
    if (request.content_length or 0) > settings.body_limit_bytes:
        raise _too_large(settings.body_limit_bytes)
    try:
        async with asyncio.timeout(settings.stall_seconds):
            # A clone, since a request keeps what it has read until its reply ends.
            return await request.clone(client_max_size=settings.body_limit_bytes).read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(settings.body_limit_bytes) from None
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {settings.stall_seconds:g} s", 408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError("the body's HTTP framing is broken") from None


def decompress(data: bytes, encoding: str, limit_bytes: int) -> bytes:
    if (encoding := encoding.lower()) in ("", "identity"):
        return data
    if encoding not in ("gzip", "deflate"):
        raise ApiError(f"Content-Encoding must be gzip or deflate, not {encoding!r}", 415)
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes either header
    try:
        plain = stream.decompress(data, limit_bytes + 1)
    except zlib.error:
        plain = b""
    if len(plain) > limit_bytes:
        raise _too_large(limit_bytes)
    if not stream.eof or stream.unused_data:
        raise ApiError(f"the body is not one whole {encoding} stream")
    return plain


def parse(data: bytes) -> Any:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ApiError(f"the body is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}") from None
    _check_structure(text)
    try:
        value = json.loads(text, parse_int=_whole, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if SURROGATE.search(text):
        # JavaScript cuts strings between the halves of an emoji. A refusal would end that conversation for good.
        wide = json.dumps(value, ensure_ascii=False).encode("utf-16-le", "surrogatepass")
        value = json.loads(wide.decode("utf-16-le", "replace"))
    return value


def _check_structure(text: str) -> None:
    """Before anything is built from it."""
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_MARKS)
    marks = "".join(pieces[::2]).encode().translate(None, NOT_MARKS)  # those outside strings
    if len(marks) > MAX_MARKS or len(pieces) > 2 * MAX_MARKS:
        raise ApiError(f"the body has more than {MAX_MARKS:,} strings, or brackets and commas", 413)
    if DEPTH_STEPS[np.frombuffer(marks, np.uint8)].cumsum().max(initial=0) > MAX_DEPTH:
        raise ApiError(f"the body is nested more than {MAX_DEPTH} deep")


def _whole(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ApiError(f"the body has a number of more than {MAX_DIGITS} digits")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ApiError(f"the body has a number that is not finite: {text}")
    return number
