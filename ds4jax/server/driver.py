"""Carrying a request to the chat service and its events back, for every API, streamed or not."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from aiohttp import web

from ds4jax.chat.requests import Event
from ds4jax.chat.service import Service
from ds4jax.messages import Busy, Cancel
from ds4jax.server import body
from ds4jax.server.errors import ApiError
from ds4jax.server.exchange import FAILURES, Exchange, server_sent
from ds4jax.server.fields import Body
from ds4jax.server.messages import Messages
from ds4jax.server.metrics import STATS
from ds4jax.server.settings import Settings

type Events = asyncio.Queue[tuple[int, Event]]  # each with its choice

THREADS = 4  # that parse and tokenise
MAX_ARRIVING = 128  # requests that are being received, wait for a thread, or have one
MAX_BACKLOG = 16384  # events that a client has not yet read
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def hang_up(request: web.Request) -> None:
    """Drops what is unsent, and has the request's handler cancelled."""
    if request.transport:
        request.transport.abort()


class Driver:
    def __init__(self, replies: Future[Service], settings: Settings) -> None:
        self.replies, self._settings = replies, settings
        self._pool, self._free = ThreadPoolExecutor(THREADS, "ds4jax-request"), asyncio.Semaphore(THREADS)
        self._arriving, self._closing = 0, Future[None]()
        self._running: dict[str, Cancel] = {}

    async def opened(self) -> Service:
        """Waits for the model's vocabulary and context, which may be behind a download."""
        if not self.replies.done():
            either = asyncio.wrap_future(self.replies), asyncio.wrap_future(self._closing)
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.replies.done():
            raise ApiError(*FAILURES["cancelled"])
        return self.replies.result()

    async def _prepare[T](
        self, request: web.Request, work: Callable[[Service, Body], T], undo: Callable[[T], object] = lambda _: None
    ) -> T:
        """Does `work` on a thread. That cannot be stopped, so if the client has left, its result goes to `undo`."""
        if self._arriving >= MAX_ARRIVING:
            raise Busy("too many requests are arriving at once")
        encoding, limit_bytes = request.headers.get("Content-Encoding", ""), self._settings.body_limit_bytes
        self._arriving += 1
        try:
            data, replies = await body.receive(request, self._settings), await self.opened()
            await self._free.acquire()  # in the pool's own queue, an abandoned request would keep its body
            future = asyncio.get_running_loop().run_in_executor(
                self._pool, lambda: work(replies, Body(body.parse(body.decompress(data, encoding, limit_bytes))))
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
        def count(replies: Service, sent: Body) -> int:
            return replies.count_tokens(Messages(sent, self._settings).request)

        return web.json_response({"input_tokens": await self._prepare(request, count)})

    async def reply(self, api: type[Exchange], request: web.Request) -> web.StreamResponse:
        loop, stats = asyncio.get_running_loop(), request[STATS]
        events: Events = asyncio.Queue()

        def deliver(choice: int, event: Event) -> None:
            stats.note(choice, event)
            if events.qsize() < MAX_BACKLOG:
                events.put_nowait((choice, event))
            else:
                hang_up(request)

        def emit(choice: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, choice, event)

        def start(replies: Service, sent: Body) -> tuple[Exchange, Cancel]:
            exchange = api(sent, self._settings)
            emits = [functools.partial(emit, choice) for choice in range(exchange.n)]
            return exchange, replies.start(exchange.request, *emits)

        exchange, cancel = await self._prepare(request, start, lambda started: started[1]())
        self._running[exchange.key] = cancel
        try:
            if self._closing.done():
                cancel()
            return await (self._stream(request, exchange, events) if exchange.streamed else _gather(exchange, events))
        finally:
            del self._running[exchange.key]
            if exchange.failure:
                stats.failure = exchange.failure.status, str(exchange.failure)
            if len(stats.finishes) < exchange.n:
                cancel()

    async def _stream(self, request: web.Request, exchange: Exchange, events: Events) -> web.StreamResponse:
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(request)
        written_at = time.monotonic()
        while not exchange.ended:
            try:
                async with asyncio.timeout(written_at + self._settings.keep_alive_seconds - time.monotonic()):
                    frames = list(exchange.frames(*await events.get()))
            except TimeoutError:
                frames = list(exchange.frames(0, None))
            while not (events.empty() or exchange.ended):  # one write takes all that is waiting
                frames += exchange.frames(*events.get_nowait())
            if frames:
                async with asyncio.timeout(self._settings.stall_seconds):
                    await response.write(b"".join(map(server_sent, frames)))
                written_at = time.monotonic()
        return response

    async def stop(self, _: web.Application) -> None:
        """Ends every reply, so that its client hears why."""
        self._closing.set_result(None)
        for cancel in self._running.values():
            cancel()

    async def close(self, _: web.Application) -> None:
        await asyncio.to_thread(self._pool.shutdown)


async def _gather(exchange: Exchange, events: Events) -> web.Response:
    while not exchange.ended:
        for _ in exchange.frames(*await events.get()):
            pass
    if exchange.failure:
        raise exchange.failure
    return web.json_response(exchange.whole())
