"""Read a request's JSON within the limits, and keep account of which fields were used."""

from typing import Any, TypeVar, overload

from pydantic_core import from_json
from starlette.requests import Request

from model_runtime.request import InvalidRequest
from serve_app.config.fields import as_integer, mistyped
from serve_app.http.errors import ApiError

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_NESTING = 64
MAX_CONTAINERS = 2**19  # the parser holds the GIL, and millions of empty lists would take it a second

T = TypeVar("T")
_EXPECTED = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


async def read_body(request: Request) -> bytes:
    too_large = ApiError(
        413,
        f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.",
        code="request_too_large",
        headers={"connection": "close"},  # or the rest of it would have to be read
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported.")
    return bytes(body)


def parse_json(text: bytes) -> Any:
    """NaN and Infinity get through, so that their field can be named. Lone surrogates do not."""
    too_deep = InvalidRequest(f"The body nests deeper than {MAX_NESTING} levels.")
    openings = _count_openings(text)
    if openings > MAX_CONTAINERS and _count_openings(_without_strings(text)) > MAX_CONTAINERS:
        raise InvalidRequest(f"The body holds more than {MAX_CONTAINERS} lists and objects.")
    try:
        value = from_json(text.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if openings > MAX_NESTING and _nests_too_deeply(value):
        raise too_deep
    return value


def _count_openings(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _without_strings(text: bytes) -> bytes:
    return b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


def _nests_too_deeply(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for container in level
            for child in (container.values() if type(container) is dict else container)
            if type(child) is list or type(child) is dict
        ]
    return bool(level)


class Fields:
    """A JSON object that is emptied as it is read, so that what is left had no effect. Null is absent."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise mistyped(path, "an object", values) if path else InvalidRequest(_NOT_AN_OBJECT)
        self.unread: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        self.ignored: list[str] = []
        self._path = path

    def param(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type[Any], default: Any = None) -> Any:
        value = self.unread.pop(name, None)
        if value is None:
            return default
        if kind is int:
            return as_integer(self.param(name), value)
        if not isinstance(value, kind):
            raise mistyped(self.param(name), _EXPECTED[kind], value)
        return value

    def require(self, name: str, kind: type[T]) -> T:
        value = self.take(name, kind)
        if value is None:
            raise InvalidRequest(f"`{self.param(name)}` is required.", self.param(name))
        return value

    def choose(self, name: str, *options: str) -> str:
        """One of `options`; the first is the default."""
        value = self.take(name, str, options[0])
        if value not in options:
            raise mistyped(self.param(name), "one of " + ", ".join(options), value)
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.require(name, object), self.param(name))

    def refuse(self, name: str, reason: str) -> None:
        """For a field whose silent loss would make the answer wrong. Empty values ask for nothing."""
        if self.unread.pop(name, None):
            message = f"`{self.param(name)}` is not supported: {reason}."
            raise InvalidRequest(message, self.param(name), "unsupported_parameter")


_NOT_AN_OBJECT = "The body must be a JSON object."
