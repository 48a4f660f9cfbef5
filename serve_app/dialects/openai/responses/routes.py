"""The routes under /v1/responses."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from serve_app.accounting.store.database import DatabaseUnavailable
from serve_app.dialects.generating import Writer, answer, count_prompt
from serve_app.dialects.logprobs import chat_logprobs
from serve_app.dialects.openai.responses import storage
from serve_app.dialects.openai.responses.open_response import Event, OpenResponse
from serve_app.dialects.openai.responses.request import ResponsesRequest
from serve_app.dialects.openai.responses.schemas import ResponseEvent, ResponseObject
from serve_app.generation.events import Update
from serve_app.generation.service import Generation
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_large, encode_large_named_event, encode_named_event
from serve_app.http.errors import ApiError
from serve_app.http.routing import Routes

logger = logging.getLogger(__name__)

routes = Routes()


@routes.post(
    "/v1/responses", ResponsesRequest, ResponseObject,
    events=ResponseEvent, model=ModelKind.GENERATING, metered=True, id_prefix="resp_",
)  # fmt: skip
async def create_response(context: RequestContext, body: ResponsesRequest) -> None:
    """Answer a list of items, or go on from a stored response."""
    response = OpenResponse(
        body, context.id, context.target.name, store=body.store and storage.can_store(context)
    )

    async def failure_events(error: ApiError) -> bytes | None:
        """Agents look for a prompt that is too long in the stream, where OpenAI reports it."""
        if context.response.state == "streaming" or error.code == "context_length_exceeded":
            return await _encoded(context, partial(response.fail, error))
        return None

    context.failure_events = failure_events if body.stream else None
    async with storage.continued(context, body):
        try:
            await answer(context, body, partial(_ResponseWriter, context, response), stream=body.stream)
        except InvalidRequest as error:
            raise InvalidRequest(
                error.message, "input" if error.param == "messages" else error.param, error.code
            ) from None


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"]
    input_tokens: int


@routes.post("/v1/responses/input_tokens", ResponsesRequest, InputTokens, model=ModelKind.GENERATING)
async def count_input_tokens(context: RequestContext, body: ResponsesRequest) -> InputTokens:
    """Count the tokens of a request's prompt."""
    async with storage.continued(context, body):
        return InputTokens(
            object="response.input_tokens", input_tokens=await count_prompt(context, body.to_input())
        )


@routes.get("/v1/responses/{id}", ResponseObject)
async def get_response(context: RequestContext) -> None:
    """Give a stored response."""
    await storage.send_stored(context, context.request.path_params["id"])


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


@routes.delete("/v1/responses/{id}", DeletedResponse)
async def delete_response(context: RequestContext) -> DeletedResponse:
    """Delete a stored response."""
    await storage.delete(context, response_id := context.request.path_params["id"])
    return DeletedResponse(id=response_id, object="response.deleted", deleted=True)


async def _encoded(context: RequestContext, events: Callable[[], Iterable[Event]]) -> bytes:
    """In a thread, since these events repeat the request's tools and the whole output."""
    return await context.in_thread(lambda: b"".join(map(encode_large_named_event, events())))


class _ResponseWriter(Writer):
    encode_event = staticmethod(encode_named_event)

    def __init__(
        self, context: RequestContext, response: OpenResponse, body: ResponsesRequest, generation: Generation
    ) -> None:
        super().__init__(body, generation)
        self._context, self._response, self._history = context, response, body.history
        if "store" in body.model_fields_set and body.store and not response.fields["store"]:
            self.ignored.append("store")
        response.note_plan(self.plan)

    async def first_events(self) -> bytes:
        return await _encoded(self._context, self._response.begin)

    def events(self, update: Update) -> list[Event]:
        logprobs = chat_logprobs(self.token_bytes, update.logprobs)["content"] if update.logprobs else []
        return list(self._response.add(update.content, logprobs))

    async def last_events(self) -> bytes:
        closing = await _encoded(self._context, self._finish)
        await self._store()
        return closing + await _encoded(self._context, lambda: [self._response.last_event()])

    def whole(self, choices: list[Update]) -> dict[str, Any]:
        self.events(choices[0])
        self._finish()
        return self._response.snapshot()

    async def send_whole(self, context: RequestContext, choices: list[Update]) -> None:
        await context.in_thread(partial(self.whole, choices))
        await self._store()
        async with context.built(lambda: encode_large(self._response.snapshot(), depth=7)) as content:
            await context.response.send(content)

    def _finish(self) -> list[Event]:
        self._response.fields |= self.report()
        return self._response.finish(self.generation.ends[0], self.generation.usage())

    async def _store(self) -> None:
        """Before the client learns that the response is complete, since it may go on from it at once."""
        if not self._response.fields["store"]:
            return
        try:
            if await storage.save(self._context, self._history, self._response.snapshot()):
                return
        except DatabaseUnavailable as error:
            logger.warning("The response %s was not stored, since %s", self.id, error)
        self._response.fields["store"] = False  # the answer has been paid for, so it is sent all the same
        self.ignored.append("store")
