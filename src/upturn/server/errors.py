"""What a client is told when its request fails."""

import logging

from upturn.core.errors import EngineError, InputError, UpstreamError
from upturn.core.files import Json

log = logging.getLogger(__name__)

_KINDS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.error: Json = {"message": message, "type": kind, "param": param, "code": code}


def as_api_error(error: BaseException) -> ApiError:
    """Only an error's kind is logged, since its message may quote a prompt."""
    if isinstance(error, ExceptionGroup):
        return as_api_error(error.exceptions[0])
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, "invalid_request", str(error))
    if isinstance(error, UpstreamError):
        log.error("The upstream server failed a request, with status %d.", error.status)
        told = ApiError(error.status, "engine_error", error.said or "The upstream server failed.")
        told.error |= error.fields or {}
        return told
    if isinstance(error, EngineError):
        log.error("The engine failed a request.")
        return ApiError(502, "engine_error", "The engine failed. Try again.")
    log.error("A request failed with %s.", type(error).__name__)
    return ApiError(500, "internal_error", "The server failed.")
