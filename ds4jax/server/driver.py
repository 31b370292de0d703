"""Carrying a request to `Replies` and its events back, for every API, streamed or not."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from ds4jax.chat.requests import Event, Finish, Replies
from ds4jax.messages import Busy, Cancel
from ds4jax.server import body, messages
from ds4jax.server.errors import ApiError
from ds4jax.server.exchange import Exchange, server_sent
from ds4jax.server.fields import Fields
from ds4jax.server.metrics import STATS
from ds4jax.server.settings import Settings

THREADS = 4  # that parse and tokenise
MAX_ARRIVING = 128  # requests that are being received, wait for a thread, or have one
MAX_BACKLOG = 16384  # events that a client has not yet read
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def hang_up(request: web.Request) -> None:
    """Drops what is unsent, and has the request's handler cancelled."""
    if request.transport:
        request.transport.abort()


def _failure(event: Event | None) -> ApiError | None:
    if isinstance(event, Finish) and event.reason == "failed":
        return ApiError(event.error or "the reply failed", 500)
    if isinstance(event, Finish) and event.reason == "cancelled":  # and yet the client is still here
        return ApiError("the server is shutting down", 503)
    return None


class Driver:
    def __init__(self, replies: Replies, settings: Settings) -> None:
        self._replies, self._settings = replies, settings
        self._pool, self._free = ThreadPoolExecutor(THREADS, "ds4jax-request"), asyncio.Semaphore(THREADS)
        self._arriving, self._closing = 0, False
        self._running: dict[str, Cancel] = {}

    async def _prepare[T](
        self, request: web.Request, work: Callable[[Fields], T], undo: Callable[[T], object] = lambda _: None
    ) -> T:
        """Does `work` on a thread. That cannot be stopped, so if the client has left, its result goes to `undo`."""
        if self._arriving >= MAX_ARRIVING:
            raise Busy("too many requests are arriving at once")
        encoding, limit_bytes = request.headers.get("Content-Encoding", ""), self._settings.body_limit_bytes
        self._arriving += 1
        try:
            data = await body.receive(request, self._settings)
            await self._free.acquire()  # in the pool's own queue, an abandoned request would keep its body
            future = asyncio.get_running_loop().run_in_executor(
                self._pool, lambda: work(Fields(body.parse(body.decompress(data, encoding, limit_bytes))))
            )
            future.add_done_callback(lambda _: self._free.release())
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                future.add_done_callback(lambda done: done.exception() or undo(done.result()))
                raise
            return future.result()
        finally:
            self._arriving -= 1

    async def count_tokens(self, request: web.Request) -> web.Response:
        def count(fields: Fields) -> int:
            return self._replies.count_tokens(messages.read_request(fields, self._settings))

        return web.json_response({"input_tokens": await self._prepare(request, count)})

    async def reply(self, api: type[Exchange], request: web.Request) -> web.StreamResponse:
        loop, stats = asyncio.get_running_loop(), request[STATS]
        events: asyncio.Queue[Event] = asyncio.Queue()

        def deliver(event: Event) -> None:
            stats.note(event)
            if events.qsize() < MAX_BACKLOG:
                events.put_nowait(event)
            else:
                hang_up(request)

        def emit(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, event)

        def start(fields: Fields) -> tuple[Exchange, Cancel]:
            exchange = api(fields, self._settings)
            return exchange, self._replies.start(exchange.request, emit)

        exchange, cancel = await self._prepare(request, start, lambda started: started[1]())
        self._running[exchange.key] = cancel
        try:
            if self._closing:
                cancel()
            return await (self._stream(request, exchange, events) if exchange.streamed else _gather(exchange, events))
        finally:
            del self._running[exchange.key]
            if not stats.finish:
                cancel()

    async def _stream(
        self, request: web.Request, exchange: Exchange, events: asyncio.Queue[Event]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(request)
        event, written_at = None, time.monotonic()
        while not isinstance(event, Finish):
            try:
                async with asyncio.timeout(written_at + self._settings.keep_alive_seconds - time.monotonic()):
                    event = await events.get()
            except TimeoutError:
                event = None
            if failure := _failure(event):
                request[STATS].failure = failure.status, str(failure)
            if data := server_sent(exchange.frames(failure or event)):
                async with asyncio.timeout(self._settings.stall_seconds):
                    await response.write(data)
                written_at = time.monotonic()
        return response

    async def stop(self, _: web.Application) -> None:
        """Ends every reply, so that its client hears why."""
        self._closing = True
        for cancel in self._running.values():
            cancel()

    async def close(self, _: web.Application) -> None:
        await asyncio.to_thread(self._pool.shutdown)


async def _gather(exchange: Exchange, events: asyncio.Queue[Event]) -> web.Response:
    event = None
    while not isinstance(event, Finish):
        if failure := _failure(event := await events.get()):
            raise failure
        for _ in exchange.frames(event):
            pass
    return web.json_response(exchange.whole())
