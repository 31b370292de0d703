"""The server's socket, and its life until a signal ends it."""

import asyncio
import ipaddress
import signal
import socket
from concurrent.futures import Future

from aiohttp import web

from converters import Ds4jaxError
from ds4jax.console import say

SHUTDOWN_SECONDS = 3.0  # for replies to end once they are cancelled
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def bind(host: str, port: int) -> socket.socket:
    """Clients that connect before `run` wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise Ds4jaxError(f"cannot listen on {host!r}, port {port}: {cause}") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: web.Application, listener: socket.socket, ended: Future[None]) -> None:
    """Until the backend has `ended`, or SIGINT or SIGTERM comes. A second signal acts as it did before."""
    asyncio.run(_run(app, listener, ended, {number: signal.getsignal(number) for number in SIGNALS}))


async def _run(app: web.Application, listener: socket.socket, ended: Future[None], earlier: dict) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    asyncio.wrap_future(ended).add_done_callback(lambda _: signalled.set())
    await (runner := web.AppRunner(app, shutdown_timeout=SHUTDOWN_SECONDS)).setup()
    try:
        for number in SIGNALS:
            loop.add_signal_handler(number, signalled.set)
        await web.SockSite(runner, listener).start()
        say(f"listening on {url(listener)}")
        await signalled.wait()
        if not ended.done():
            say("shutting down")
    finally:
        for number, handler in earlier.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)
        await runner.cleanup()
