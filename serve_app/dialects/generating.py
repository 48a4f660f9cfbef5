"""What all generating routes share. A dialect adds a `GenerationBody` to read, and a `Writer` to answer.

A whole response is a pydantic model. A stream's events are TypedDicts, which pydantic documents and
serializes but does not validate: building a model for every token would make streaming slower.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, TypeVar

from model_runtime.errors import InvalidRequest
from serve_app.config.fields import SettingFields
from serve_app.config.validation import JsonObject
from serve_app.dialects.end_user import UserField
from serve_app.dialects.fields import Unsupported, bounded_names, refused
from serve_app.dialects.pictures import with_pictures
from serve_app.dialects.report import Reported, reported
from serve_app.dialects.scheduling import SchedulingFields
from serve_app.generation.chat.conversation import Chat, start_conversation
from serve_app.generation.errors import GenerationFailed, NoTokenLeft
from serve_app.generation.events import Update
from serve_app.generation.infill import Infill
from serve_app.generation.planning import Plan
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.request import Request
from serve_app.generation.service import Generation
from serve_app.generation.workers import checkpoint
from serve_app.http.body import ModelField, RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_event, encode_json
from serve_app.http.errors import ApiError
from serve_app.observability.traces import Trace

_INLINE_LOGPROBS = 64  # writing more than this many on the event loop would hold up other streams


class _UnsupportedFields(JsonObject):
    """Fields of vLLM and SGLang that limit or end the output, so that passing over one would be wrong."""

    allowed_token_ids: Annotated[Unsupported, refused("use `guided_choice` or `logit_bias`")] = None
    custom_logit_processor: Annotated[Unsupported, refused("a request cannot run code")] = None
    logits_processors: Annotated[Unsupported, refused("a request cannot run code")] = None
    guided_whitespace_pattern: Annotated[Unsupported, refused("whitespace in JSON is always bounded")] = None
    prompt_embeds: Annotated[Unsupported, refused("send text or token ids")] = None
    repetition_detection: Annotated[Unsupported, refused("use `loop_guard`")] = None
    stop_regex: Annotated[Unsupported, refused("use `stop`")] = None
    structural_tag: Annotated[Unsupported, refused("use `tools` or `grammar`")] = None
    use_beam_search: Annotated[Unsupported, refused("there is no beam search")] = None


class GenerationBody(SettingFields, _UnsupportedFields, SchedulingFields, UserField, RequestBody):
    """A request that takes every generation setting."""

    @abstractmethod
    def to_input(self) -> PlainPrompts | Infill | Chat: ...

    def nested_settings(self) -> Iterable[tuple[str, str, Any]]:
        """The name, the path and the value of each setting that a dialect has within a field of its own."""
        return ()

    def settings(self) -> dict[str, Any]:
        values = super().settings()
        for name, path, value in self.nested_settings():
            if values.get(name) not in (None, value):
                message = f"`{super().spellings()[name]}` and `{path}` disagree: give one of them."
                raise InvalidRequest(message, path)
            values[name] = value
        return values

    def spellings(self) -> dict[str, str]:
        return super().spellings() | {name: path for name, path, _ in self.nested_settings()}

    def check(self, plan: Plan) -> None:
        """Raise InvalidRequest for a field that does not fit the settings in force or the prompts."""

    def ignored_fields(self, plan: Plan) -> Iterable[str]:
        """The fields, other than settings, that had no effect."""
        return self.unknown_fields()


class OneAnswerBody(ModelField, GenerationBody):
    """For a dialect whose response has room for one choice."""

    stream: bool = False

    def settings(self) -> dict[str, Any]:
        values = super().settings()
        if values.get("n", 1) != 1:
            field = self.spellings()["n"]
            raise InvalidRequest(f"`{field}` must be 1, since this route gives one answer.", field)
        return values | {"n": 1}


class Writer(ABC):
    """Translates one generation's updates into a dialect's events, or into its whole response."""

    end_of_stream = b""
    encode_event = staticmethod(encode_event)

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
            events += map(self.encode_event, self.events(update))
        return b"".join(events)

    async def first_events(self) -> bytes:
        """Sent as soon as the request is accepted."""
        return b""

    async def last_events(self) -> bytes:
        return self.end_of_stream

    async def send_whole(self, context: RequestContext, choices: list[Update]) -> None:
        if len(choices) == 1 and not self.has_logprobs:
            await context.response.send(encode_json(self.whole(choices)))
        else:
            await context.send_large(lambda: self.whole(choices))


B = TypeVar("B", bound=GenerationBody)


async def answer(
    context: RequestContext, body: B, make_writer: Callable[[B, Generation], Writer], *, stream: bool
) -> None:
    """Generate what `body` asks for, and send it."""
    given = body.to_input()
    request = Request(
        id=context.id,
        caller=context.caller,
        target=context.target,
        input=await with_pictures(context, given) if isinstance(given, Chat) else given,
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
    if context.trace:
        context.trace.admitted = time.time_ns()
    try:
        if stream:
            await _send_stream(context, writer)
        else:
            await writer.send_whole(context, await generation.collect())
    except GenerationFailed as error:
        status, report = 400 if isinstance(error, NoTokenLeft) else 500, reported(error.end, writer.ignored)
        raise ApiError(status, str(error), code="generation_failed", rejection=None, extra=report) from None
    finally:
        if context.trace:
            _describe(context.trace, generation)


def _describe(trace: Trace, generation: Generation) -> None:
    """By OpenTelemetry's conventions for generative AI."""
    first = generation.plan.requests[0]
    trace.finishes = [end.finish for end in generation.ends.values()]
    trace.attributes |= {
        "gen_ai.operation.name": "chat" if generation.plan.conversation else "text_completion",
        "gen_ai.response.model": generation.request.target.name,
        "gen_ai.request.max_tokens": first.max_tokens,
        "gen_ai.request.temperature": first.settings.temperature,
        "gen_ai.request.top_p": first.settings.top_p,
        "gen_ai.request.choice.count": generation.plan.num_choices,
    }
    if generation.finished:
        usage = generation.usage()
        trace.attributes |= {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }


async def count_prompt(context: RequestContext, chat: Chat) -> int:
    """The tokens of a chat's prompt, whether or not they fit the window."""
    template, chat = (await context.target.model.text()).template, await with_pictures(context, chat)

    def count() -> int:
        conversation = start_conversation(chat, template, grammar=None)
        return sum(map(len, conversation.template.encode(conversation.render(chat.messages))))

    return await context.in_thread(count)


async def _send_stream(context: RequestContext, writer: Writer) -> None:
    generation, response = writer.generation, context.response

    async def send(events: bytes) -> None:
        if generation.finished:
            await response.stream(events + await writer.last_events(), last=True)
        elif events or not generation.failure:  # a failure before any output still gets its own status
            await response.stream(events)

    async with aclosing(generation.stream()) as batches:
        async for updates in batches:
            if response.state == "unanswered" and (first := await writer.first_events()):
                await response.stream(first)
            if writer.has_logprobs and _count_logprobs(updates) > _INLINE_LOGPROBS:
                async with context.built(partial(writer.encode, updates)) as events:
                    await send(events)
            else:
                await send(writer.encode(updates))


def _count_logprobs(updates: list[Update]) -> int:
    return sum(len(update.logprobs) + len(update.prompt_logprobs) for update in updates)
