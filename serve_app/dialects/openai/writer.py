"""What OpenAI's two generating routes share: the envelope, and how a stream ends."""

from abc import abstractmethod
from typing import Any

from model_runtime.request import Delta
from serve_app.generation.draft import Draft, Plan
from serve_app.generation.generation import Json, Writer
from serve_app.http.body import Fields


def read_streaming(body: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with its usage."""
    stream = body.take("stream", bool, False)
    if not stream or "stream_options" not in body.unread:
        return stream, False
    options = body.inner("stream_options")
    include_usage = options.take("include_usage", bool, False)
    body.ignored += map(options.param, options.unread)
    return True, include_usage


class OpenAIWriter(Writer):
    end_of_stream = b"data: [DONE]\n\n"
    whole_object: str
    chunk_object: str

    def __init__(self, draft: Draft, plan: Plan, stream: bool, include_usage: bool) -> None:
        super().__init__(draft, plan, stream)
        self._include_usage = include_usage
        kind = self.chunk_object if stream else self.whole_object
        self._envelope: Json = {"id": self.id, "object": kind, "created": self.created, "model": plan.model}
        if include_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Json]:
        """Each becomes a chunk."""

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    def events(self, delta: Delta) -> list[Json]:
        chunks = [self._envelope | {"choices": [choice]} for choice in self.streamed_choices(delta)]
        if self.finished:
            chunks[-1] |= self.report()
            if self._include_usage:
                chunks.append(self._envelope | {"choices": [], "usage": self.usage()})
        return chunks

    def whole(self, choices: list[Delta]) -> Any:
        written = [self.whole_choice(choice) for choice in choices]
        return self._envelope | {"choices": written, "usage": self.usage()} | self.report()
