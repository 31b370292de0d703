"""Who may ask. Any web page can send requests to a local port, so listening on loopback is not enough."""

import hashlib
import hmac
import ipaddress
import re

from aiohttp import web

from ds4jax.server.errors import ApiError
from ds4jax.server.settings import Settings

HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")
PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "*, Authorization",  # the wildcard leaves that one out
    "Access-Control-Max-Age": "600",
}


def host_name(host: str) -> str | None:
    """Without the port."""
    match = HOST.fullmatch(host.lower())
    return match and (match[1] or match[2]).removesuffix(".")


def _is_numeric(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def check_host(request: web.Request, settings: Settings) -> None:
    """A page can point its own name at this server, and then counts as the same origin. An address cannot be moved."""
    if "Host" not in request.headers or "*" in settings.allowed_hosts:
        return
    name = host_name(request.host)
    if not name or not (
        _is_numeric(name) or name in map(host_name, ("localhost", settings.host, *settings.allowed_hosts))
    ):
        raise ApiError(f"the Host {request.host!r} is not allowed: see --allow-host", 403)


def _cors_origin(request: web.Request, settings: Settings) -> str | None:
    """The setting that admits the request's origin."""
    origin = request.headers.get("Origin", "").lower()
    allowed = (setting.lower().removesuffix("/") for setting in settings.cors_origins)
    return next((setting for setting in allowed if origin and setting in ("*", origin)), None)


def check_origin(request: web.Request, settings: Settings) -> None:
    """Browsers name the origin of every POST, a form's too. Withholding CORS headers would only hide the reply."""
    origin, host = request.headers.get("Origin"), request.host.lower()
    if origin is None or origin.lower() in (f"http://{host}", f"https://{host}") or _cors_origin(request, settings):
        return
    raise ApiError(f"the Origin {origin!r} is not allowed: see --cors-origin", 403)


def _digest(key: str) -> bytes:
    """Of one length, so that timing does not show the key's."""
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


def check_key(request: web.Request, settings: Settings) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offers = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    matches = [
        hmac.compare_digest(_digest(offer), _digest(key)) for offer in offers if offer for key in settings.api_keys
    ]
    if settings.api_keys and not any(matches):
        message = "the API key is wrong" if any(offers) else "an API key is needed, as a Bearer token or in x-api-key"
        raise ApiError(message, 401, code="invalid_api_key")


def response_headers(request: web.Request, settings: Settings) -> dict[str, str]:
    headers = {"X-Content-Type-Options": "nosniff", "Vary": "Origin", "Server": "ds4jax"}
    if origin := _cors_origin(request, settings):
        headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "Retry-After"}
    return headers
