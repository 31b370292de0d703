"""What a client is told when its request fails, in either maker's shape."""

from typing import Any

from aiohttp import web

from converters import Ds4jaxError
from ds4jax.chat.requests import TooLong
from ds4jax.messages import Busy

type Json = dict[str, Any]

MAX_MESSAGE = 500  # characters: a message may quote the client
KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
ANTHROPIC_KINDS = KINDS | {408: "timeout_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
OPENAI_KINDS = KINDS | {500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class ApiError(Ds4jaxError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None, **figures: int
    ) -> None:
        super().__init__(message if len(message) <= MAX_MESSAGE else message[:MAX_MESSAGE] + "...")
        self.status, self.param, self.code, self.figures = status, param, code, figures
        self.headers = dict(HEADERS.get(status, {}))

    def for_openai(self) -> Json:
        kind = OPENAI_KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code, **self.figures}}

    def for_anthropic(self) -> Json:
        kind = ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self), **self.figures}}

    def response(self, request: web.Request) -> web.Response:
        anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        body = self.for_anthropic() if anthropic else self.for_openai()
        return web.json_response(body, status=self.status, headers=self.headers)


def as_api_error(error: Ds4jaxError | web.HTTPException) -> ApiError:
    match error:
        case ApiError():
            return error
        case TooLong(prompt_tokens=tokens, context=context):
            # Claude Code reads both numbers from these very words, and compacts its conversation by the difference.
            message = f"prompt is too long: {tokens} tokens > {context - 1} maximum"
            return ApiError(message, code="context_length_exceeded", n_prompt_tokens=tokens, n_ctx=context)
        case Busy():
            return ApiError(str(error), 429, code="rate_limit_exceeded")
        case web.HTTPMethodNotAllowed():
            failure = ApiError(f"this route takes {' or '.join(sorted(error.allowed_methods))}", 405)
            failure.headers["Allow"] = error.headers["Allow"]
            return failure
        case web.HTTPException():
            return ApiError("there is no such route" if error.status == 404 else error.reason, error.status)
    return ApiError(str(error))
