"""What OpenAI's two generating routes share: the fields around `choices`, and how a stream ends."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NotRequired

from pydantic import BaseModel, ValidationInfo, ValidatorFunctionWrapHandler, field_validator

from serve_app.config.validation import TrackedObject
from serve_app.dialects.generating import GenerationBody, Writer
from serve_app.dialects.report import Report, Reported, Timings, TokenUsage, token_usage
from serve_app.generation.events import Update
from serve_app.generation.planning import Plan
from serve_app.generation.service import Generation
from serve_app.http.body import ModelField


class StreamOptions(TrackedObject):
    include_usage: bool = False


class OpenAIBody(ModelField, GenerationBody):
    stream: bool = False
    stream_options: StreamOptions | None = None

    @field_validator("stream_options", mode="wrap")
    @classmethod
    def _only_if_streaming(cls, value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        return check(value) if info.data.get("stream") else None

    def unused_parts(self, plan: Plan) -> tuple[Iterable[str], list[str]]:
        """What had no effect among a subclass's own fields: the paths within them, and whole fields."""
        return (), []

    def ignored_fields(self, plan: Plan) -> Iterator[str]:
        paths, fields = self.unused_parts(plan)
        if not self.stream_options:
            return chain(paths, self.unknown_fields("stream_options", *fields))
        options = (f"stream_options.{name}" for name in self.stream_options.unknown_fields())
        return chain(options, paths, self.unknown_fields(*fields))


class OpenAIResponse(BaseModel):
    id: str
    created: int
    model: str
    service_tier: Literal["flex"] | None = None
    usage: TokenUsage
    timings: Timings
    slotwise: Report


class OpenAIChunk(Reported):
    id: str
    created: int
    model: str
    service_tier: NotRequired[Literal["flex"]]
    usage: NotRequired[TokenUsage | None]


class OpenAIWriter(Writer):
    end_of_stream = b"data: [DONE]\n\n"
    chunk_object: str

    def __init__(self, body: OpenAIBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._identity = {"id": self.id, "created": int(time.time()), "model": self.model}
        if body.flex:
            self._identity["service_tier"] = "flex"
        self._chunk: dict[str, Any] = self._identity | {"object": self.chunk_object}
        if self._include_usage:
            self._chunk["usage"] = None

    @abstractmethod
    def streamed_choices(self, update: Update) -> Sequence[Any]:
        """Each becomes a chunk of its own."""

    def events(self, update: Update) -> list[dict[str, Any]]:
        chunks = [{**self._chunk, "choices": [choice]} for choice in self.streamed_choices(update)]
        if update.usage:
            chunks[-1].update(self.report())
            if self._include_usage:
                chunks.append({**self._chunk, "choices": [], "usage": token_usage(update.usage)})
        return chunks

    def response_fields(self) -> dict[str, Any]:
        """The fields of `OpenAIResponse`."""
        return {**self._identity, "usage": token_usage(self.generation.usage()), **self.report()}
