"""Declare routes. The router and the OpenAPI document are both made from these declarations."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from model_runtime.models.kind import ModelKind
from serve_app.http.body import RequestBody
from serve_app.http.context import RequestContext

Access = Literal["open", "tenant", "metrics"]
B = TypeVar("B", bound=RequestBody)
GetHandler = Callable[[RequestContext], Awaitable[Any]]
PostHandler = Callable[[RequestContext, B], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Route:
    """A handler returns its response, or None if it has sent one itself. Its docstring is the summary."""

    path: str
    handler: Callable[..., Awaitable[Any]]
    request: type[RequestBody] | None  # None for GET
    response: Any  # the type of the JSON response, or `str` for plain text
    events: Any = None  # the type of each server-sent event, if it can stream
    access: Access = "tenant"
    # Find a model of this kind as `context.target`: by `{name}` in the path, or `model` in the body or query.
    model: ModelKind | None = None
    metered: bool = False  # counts against the tenant's rate limits
    id_prefix: str = "req"

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"

    @property
    def summary(self) -> str:
        return (self.handler.__doc__ or "").partition("\n")[0]


class _Options(TypedDict, total=False):
    events: Any
    access: Access
    model: ModelKind
    metered: bool
    id_prefix: str


class Routes(list[Route]):
    """The routes of one module, added by decorating their handlers. The options are `Route`'s fields."""

    def get(
        self, path: str, response: Any, **options: Unpack[_Options]
    ) -> Callable[[GetHandler], GetHandler]:
        return self._decorator(path, None, response, options)

    def post(
        self, path: str, request: type[B], response: Any, **options: Unpack[_Options]
    ) -> Callable[[PostHandler[B]], PostHandler[B]]:
        return self._decorator(path, request, response, options)

    def _decorator(
        self, path: str, request: type[RequestBody] | None, response: Any, options: _Options
    ) -> Callable[[Any], Any]:
        def add(handler: Any) -> Any:
            self.append(Route(path, handler, request, response, **options))
            return handler

        return add
