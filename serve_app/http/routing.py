"""Declare routes. The router and the OpenAPI document are both made from these declarations."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from pydantic import BaseModel

from model_runtime.models.kind import ModelKind
from serve_app.http.body import RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.errors import OPENAI_ERRORS, ErrorShape
from serve_app.http.query import Query

Access = Literal["open", "tenant", "admin", "metrics", "manage"]
Method = Literal["GET", "POST", "PUT", "DELETE"]
B = TypeVar("B", bound=RequestBody)
Q = TypeVar("Q", bound=Query)
T = TypeVar("T")
PlainHandler = Callable[[RequestContext], Awaitable[Any]]
Handler = Callable[[RequestContext, T], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Upload:
    """A body that the handler reads piece by piece. `form` only describes it in the OpenAPI document."""

    form: type[BaseModel]
    max_bytes: int
    media_type: str = "multipart/form-data"


@dataclass(frozen=True, slots=True)
class Route:
    """A handler returns its response, or None if it has sent one itself. Its docstring is the summary."""

    method: Method
    path: str
    handler: Callable[..., Awaitable[Any]]
    response: Any  # the type of the JSON response, `str` for plain text, or None if it only has `media_types`
    # At most one of these three, which the handler gets as its second argument.
    request: type[RequestBody] | None = None
    query: type[Query] | None = None
    upload: Upload | None = None
    events: Any = None  # the type of each server-sent event, if it can stream
    media_types: tuple[str, ...] = ()  # of other responses that the handler may send, such as text/csv
    access: Access = "tenant"
    # Find a model of this kind as `context.target`: by `{name}` in the path, or `model` in the body or query.
    model: ModelKind | None = None
    metered: bool = False  # counts against the tenant's rate limits
    id_prefix: str = "req"
    errors: ErrorShape = OPENAI_ERRORS
    same_as: str | None = None  # the path of the route that this one is another spelling of

    @property
    def template(self) -> str:
        """The path as documents show it, without the types of its parameters."""
        return re.sub(r":\w+}", "}", self.path)

    @property
    def summary(self) -> str:
        return (self.handler.__doc__ or "").partition("\n")[0]


class _Options(TypedDict, total=False):
    events: Any
    media_types: tuple[str, ...]
    access: Access
    model: ModelKind
    metered: bool
    id_prefix: str
    errors: ErrorShape


class Routes(list[Route]):
    """The routes of one module, added by decorating their handlers. The options are `Route`'s fields."""

    def get(
        self, path: str, response: Any, **options: Unpack[_Options]
    ) -> Callable[[PlainHandler], PlainHandler]:
        return self._decorator("GET", path, response, **options)

    def query(
        self, path: str, query: type[Q], response: Any, **options: Unpack[_Options]
    ) -> Callable[[Handler[Q]], Handler[Q]]:
        """A GET whose query string is validated."""
        return self._decorator("GET", path, response, query=query, **options)

    def post(
        self, path: str, request: type[B], response: Any, **options: Unpack[_Options]
    ) -> Callable[[Handler[B]], Handler[B]]:
        return self._decorator("POST", path, response, request=request, **options)

    def action(
        self, path: str, response: Any, **options: Unpack[_Options]
    ) -> Callable[[PlainHandler], PlainHandler]:
        """A POST without a body."""
        return self._decorator("POST", path, response, **options)

    def upload(
        self, path: str, upload: Upload, response: Any, **options: Unpack[_Options]
    ) -> Callable[[Handler[AsyncIterator[bytes]]], Handler[AsyncIterator[bytes]]]:
        """A POST whose handler reads the body's pieces, and must not keep them in memory."""
        return self._decorator("POST", path, response, upload=upload, **options)

    def put(
        self, path: str, request: type[B], response: Any, **options: Unpack[_Options]
    ) -> Callable[[Handler[B]], Handler[B]]:
        return self._decorator("PUT", path, response, request=request, **options)

    def delete(
        self, path: str, response: Any, **options: Unpack[_Options]
    ) -> Callable[[PlainHandler], PlainHandler]:
        return self._decorator("DELETE", path, response, **options)

    def also_at(self, path: str, **changes: Any) -> None:
        """Offer the latest route under a further path, which is matched first."""
        self.insert(-1, replace(self[-1], path=path, same_as=self[-1].template, **changes))

    def _decorator(self, method: Method, path: str, response: Any, **fields: Any) -> Callable[[Any], Any]:
        def add(handler: Any) -> Any:
            self.append(Route(method, path, handler, response, **fields))
            return handler

        return add
