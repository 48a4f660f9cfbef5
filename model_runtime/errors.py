"""Why a request is refused, or a model cannot start."""

from typing import Literal


class InvalidRequest(ValueError):
    """The sender's fault. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)  # all in `args`, so that it survives pickling
        self.message, self.param, self.code = message, param, code

    def __str__(self) -> str:
        return self.message


class Overloaded(RuntimeError):
    """Too many requests wait: of this tenant, or on this replica."""

    def __init__(self, scope: Literal["tenant", "replica"]) -> None:
        super().__init__(scope)
        self.scope = scope


class EngineStopped(RuntimeError):
    """The engine was closed, or its thread has died. Another replica may still answer."""


class StartError(RuntimeError):
    """A model cannot be served as configured. The message is one line that names the cause."""


class AdapterError(StartError):
    """The message is for the operator. `reason` is for a client, and so names no path or source."""

    def __init__(self, reason: str, message: str | None = None) -> None:
        super().__init__(message or reason)
        self.reason = reason
