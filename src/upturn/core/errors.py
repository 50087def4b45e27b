"""The errors that upturn raises on purpose."""

from typing import Any


class UpturnError(Exception):
    """The root of them all. Its message is fit to show to a user as it is."""


class InputError(UpturnError, ValueError):
    """A setting, file, model or question that cannot be used. Exit status 2."""


class EngineError(UpturnError, RuntimeError):
    """An engine could not finish a request. Exit status 1."""


class UpstreamError(EngineError):
    """Another server refused a request, with this HTTP status, and these words and fields."""

    def __init__(
        self, message: str, status: int = 502, said: str = "", fields: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.said, self.fields = status, said, fields


class RunFailed(UpturnError, RuntimeError):
    """One of the method's named failures. Exit status 3."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"
