"""What all generating routes share. A dialect adds a `GenerationBody` to read, and a `Writer` to answer.

A whole response is a pydantic model. A stream's events are TypedDicts, which pydantic documents and
serializes but does not validate: building a model for every token would make streaming slower.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from serve_app.config.fields import SettingFields
from serve_app.dialects.end_user import UserField
from serve_app.dialects.fields import bounded_names
from serve_app.dialects.report import Reported, reported
from serve_app.dialects.scheduling import SchedulingFields
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.errors import GenerationFailed, NoTokenLeft
from serve_app.generation.events import Update
from serve_app.generation.planning import Plan
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.request import Request
from serve_app.generation.service import Generation
from serve_app.generation.workers import checkpoint
from serve_app.http.body import RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_event, encode_json
from serve_app.http.errors import ApiError

_INLINE_LOGPROBS = 64  # writing more than this many on the event loop would hold up other streams


class GenerationBody(SettingFields, SchedulingFields, UserField, RequestBody):
    """A request that takes every generation setting."""

    @abstractmethod
    def to_input(self) -> PlainPrompts | Chat: ...

    def check(self, plan: Plan) -> None:
        """Raise InvalidRequest for a field that does not fit the settings in force or the prompts."""

    def ignored_fields(self, plan: Plan) -> Iterable[str]:
        """The fields, other than settings, that had no effect."""
        return self.unknown_fields()


class Writer(ABC):
    """Translates one generation's updates into a dialect's events, or into its whole response."""

    end_of_stream = b""

    def __init__(self, body: GenerationBody, generation: Generation) -> None:
        self.generation, self.plan, self.settings = generation, generation.plan, generation.plan.settings
        self.id, self.model = generation.request.id, generation.request.target.name
        self.token_bytes = generation.codec.vocabulary.token_bytes
        self.has_logprobs = self.settings.top_logprobs is not None
        self.ignored = self.plan.unused_settings + bounded_names(body.ignored_fields(self.plan))

    @abstractmethod
    def events(self, update: Update) -> Sequence[Any]:
        """At least one, if the update has an end."""

    @abstractmethod
    def whole(self, choices: list[Update]) -> Any: ...

    def report(self, choice: int = 0) -> Reported:
        return reported(self.generation.ends[choice], self.ignored)

    def encode(self, updates: list[Update]) -> bytes:
        events: list[bytes] = []
        for update in updates:
            checkpoint()
            events += map(encode_event, self.events(update))
        return b"".join(events)


B = TypeVar("B", bound=GenerationBody)


async def answer(
    context: RequestContext, body: B, make_writer: Callable[[B, Generation], Writer], *, stream: bool
) -> None:
    """Generate what `body` asks for, and send it."""
    request = Request(
        id=context.id,
        caller=context.caller,
        target=context.target,
        input=body.to_input(),
        settings=body.settings(),
        spellings=body.spellings(),
        user=body.user,
        client_request_id=context.client_request_id,
        deadline=context.deadline(),
        priority=body.priority,
        flex=body.flex,
    )
    generation = await context.app.generation.prepare(request)
    body.check(generation.plan)
    writer = make_writer(body, generation)
    try:
        await (_send_stream if stream else _send_whole)(context, writer)
    except GenerationFailed as error:
        status, report = 400 if isinstance(error, NoTokenLeft) else 500, reported(error.end, writer.ignored)
        raise ApiError(status, str(error), code="generation_failed", rejection=None, extra=report) from None


async def _send_stream(context: RequestContext, writer: Writer) -> None:
    generation, response = writer.generation, context.response

    async def send(events: bytes) -> None:
        if generation.finished:
            await response.stream(events + writer.end_of_stream, last=True)
        elif events or not generation.failure:  # a failure before any output still gets its own status
            await response.stream(events)

    async with aclosing(generation.stream()) as batches:
        async for updates in batches:
            if writer.has_logprobs and _count_logprobs(updates) > _INLINE_LOGPROBS:
                async with context.built(partial(writer.encode, updates)) as events:
                    await send(events)
            else:
                await send(writer.encode(updates))


async def _send_whole(context: RequestContext, writer: Writer) -> None:
    choices = await writer.generation.collect()
    if len(choices) == 1 and not writer.has_logprobs:
        await context.response.send(encode_json(writer.whole(choices)))
    else:
        await context.send_large(lambda: writer.whole(choices))


def _count_logprobs(updates: list[Update]) -> int:
    return sum(len(update.logprobs) + len(update.prompt_logprobs) for update in updates)
