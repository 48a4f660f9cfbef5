"""Why a file or a batch was refused."""

from serve_app.config.validation import show
from serve_app.http.errors import ApiError


class NotFound(ApiError):
    """The id is unknown, has expired, or is another tenant's."""

    def __init__(self, kind: str, name: str, param: str | None = None) -> None:
        super().__init__(404, f"There is no {kind} {show(name)}.", param=param, code=f"{kind}_not_found")


class Conflict(ApiError):
    """The file or batch is not in a state that allows this."""

    def __init__(self, message: str, code: str) -> None:
        # Without the header, OpenAI's clients repeat a request that got a 409.
        super().__init__(409, message, code=code, headers={"x-should-retry": "false"})


class StorageFull(ApiError):
    def __init__(self, limit: str) -> None:
        message = f"Your files have reached their limit of {limit}. Delete some, and try again."
        super().__init__(400, message, code="storage_full")
