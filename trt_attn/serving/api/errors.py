"""Errors in the shape of OpenAI's."""

import logging
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trt_attn.errors import InputError
from trt_attn.serving import failures
from trt_attn.serving.refusals import FieldError

log = logging.getLogger(__name__)

DISCONNECTED = 499  # nginx's status for a client that left
INTERRUPTED = "interrupted"  # the code of a request that the death of a process ended
_OUTCOMES = {
    401: "unauthorized",
    403: "unauthorized",
    429: "overloaded",
    DISCONNECTED: "cancelled",
    500: "error",
    503: "unavailable",
}
OUTCOMES = ("success", "invalid", *dict.fromkeys(_OUTCOMES.values()))
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, code: str | None, message: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(400, "invalid_value", str(error), error.field if isinstance(error, FieldError) else None)
        if isinstance(error, HTTPException):
            return cls(error.status_code, None, f"{error.detail}. The routes are listed in docs/api.md.")
        if isinstance(error, ClientDisconnect):
            return cls(DISCONNECTED, None, "The client disconnected.")
        log.error("A request failed with %s", failures.without_message(error))
        return cls(500, None, "The server failed. Its log has the cause.")

    @property
    def outcome(self) -> str:
        return _OUTCOMES.get(self.status, "invalid")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        # A message may quote the client, and JSON can hold text that UTF-8 cannot.
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(self.retry_after)} if self.retry_after else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return JSONResponse(self.body(), self.status, headers)


def unavailable(message: str) -> ApiError:
    return ApiError(503, "unavailable", message, retry_after=1)
