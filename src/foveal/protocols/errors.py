"""Errors, in the shape that each protocol's clients read."""

from collections.abc import Callable
from typing import Any

from foveal.errors import EngineError, InputError, OverloadedError

TYPES = {404: "NotFoundError", 429: "RateLimitError", 503: "ServiceUnavailableError"}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
RETRY_SECONDS = 1


class APIError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, InputError):
            return cls(str(error), error.param)
        if isinstance(error, OverloadedError):
            return cls(str(error), status=429)
        message = str(error) if isinstance(error, EngineError) else "an internal error"
        return cls(message, status=500)

    @property
    def body(self) -> dict[str, Any]:
        usual = "InternalServerError" if self.status >= 500 else "BadRequestError"
        kind = TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    @property
    def ollama_body(self) -> dict[str, Any]:
        return {"error": str(self)}

    def body_at(self, path: str) -> dict[str, Any] | None:
        """The body for a route of another protocol than OpenAI's."""
        return next((shape(self) for at, shape in SHAPES.items() if path.startswith(at)), None)

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {}


# By the start of the routes' paths.
SHAPES: dict[str, Callable[[APIError], dict[str, Any]]] = {
    "/v1/messages": lambda error: error.anthropic_body,
    "/api/": lambda error: error.ollama_body,
}
