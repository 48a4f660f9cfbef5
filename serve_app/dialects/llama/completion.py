"""POST /completion and POST /infill"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from model_runtime.settings import Settings
from serve_app.config.validation import JsonObject, must_be
from serve_app.dialects.fields import TEXT_ONLY, Prompts, TextOrTokens, Unchecked, Unsupported, refused
from serve_app.dialects.generating import GenerationBody, Writer, answer
from serve_app.dialects.logprobs import LlamaLogprob, llama_logprobs
from serve_app.dialects.report import Report, Timings
from serve_app.generation.events import Update
from serve_app.generation.infill import Infill
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.service import Generation
from serve_app.http.body import ModelField
from serve_app.http.context import RequestContext
from serve_app.http.encoding import set_fields
from serve_app.http.routing import Routes

MAX_OTHER_FILES = 1024

routes = Routes()

_Paths = Annotated[list[str], Field(max_length=64, fail_fast=True), must_be("a list of at most 64 strings")]


class _LlamaBody(ModelField, GenerationBody):
    image_data: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    lora: Annotated[Unsupported, refused("name the adapter in `model`")] = None
    stream: bool = False
    response_fields: _Paths | None = Field(None, description="Send only these, such as `timings/cache_n`.")


class LlamaCompletionRequest(_LlamaBody):
    prompt: Prompts

    def to_input(self) -> PlainPrompts:
        return PlainPrompts(self.prompt, "prompt", echo=True)


class OtherFile(JsonObject):
    filename: str = ""
    text: str


class InfillRequest(_LlamaBody):
    input_prefix: TextOrTokens
    input_suffix: TextOrTokens
    input_extra: list[OtherFile] = Field(default_factory=list, max_length=MAX_OTHER_FILES, fail_fast=True)
    prompt: TextOrTokens = Field("", description="The beginning of the text to fill in.")

    def to_input(self) -> Infill:
        files = [(file.filename, file.text) for file in self.input_extra]
        return Infill([self.input_prefix], self.input_suffix, "input_prefix", self.prompt, files)

    def settings(self) -> dict[str, Any]:
        """Editors send a whole file, and count on the server to keep what is near the cursor."""
        return {"truncation": "auto"} | super().settings()


class LlamaProgress(TypedDict):
    index: int
    content: str
    tokens: Sequence[int]
    stop: bool
    tokens_predicted: int
    tokens_evaluated: int
    completion_probabilities: NotRequired[list[LlamaLogprob]]


class LlamaCompletion(BaseModel):
    index: int
    content: str
    tokens: Unchecked[Sequence[int]]
    stop: bool
    tokens_predicted: int
    tokens_evaluated: int
    completion_probabilities: Unchecked[list[LlamaLogprob] | None] = None
    id: str
    model: str
    prompt: str
    generation_settings: dict[str, Any]
    stop_type: Literal["eos", "word", "limit"]
    stopping_word: str
    tokens_cached: int
    truncated: bool
    timings: Timings
    slotwise: Report


_Result = LlamaCompletion | Annotated[dict[str, Any], Field(description="What `response_fields` selects.")]


@routes.post(
    "/completion", LlamaCompletionRequest, _Result | list[_Result],
    events=LlamaProgress | _Result, model=ModelKind.GENERATING, metered=True,
)  # fmt: skip
async def completion(context: RequestContext, body: LlamaCompletionRequest) -> None:
    """Continue plain prompts, with llama.cpp's response fields. Several choices come as a list."""
    await answer(context, body, _CompletionWriter, stream=body.stream)


@routes.post(
    "/infill", InfillRequest, _Result | list[_Result],
    events=LlamaProgress | _Result, model=ModelKind.GENERATING, metered=True,
)  # fmt: skip
async def infill(context: RequestContext, body: InfillRequest) -> None:
    """Fill in the code between `input_prefix` and `input_suffix`, and answer as `/completion` does."""
    await answer(context, body, _CompletionWriter, stream=body.stream)


class _CompletionWriter(Writer):
    def __init__(self, body: _LlamaBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._stream, self._selection = body.stream, body.response_fields
        self._num_tokens = [0] * self.plan.num_choices

    def events(self, update: Update) -> list[Any]:
        events: list[Any] = [self._progress(update)] if update.text or update.tokens else []
        if update.end:
            # Clients stop reading at `stop: true`, and some take no text from that event, so it holds none.
            events.append(self._result(Update(update.choice, [], "", (), (), ())))
        return events

    def whole(self, choices: list[Update]) -> Any:
        results = [self._result(update) for update in choices]
        return results if len(results) > 1 else results[0]

    def _progress(self, update: Update) -> LlamaProgress:
        self._num_tokens[update.choice] += len(update.tokens)
        progress: LlamaProgress = {
            "index": update.choice,
            "content": update.text,
            "tokens": update.tokens if self._stream or self.settings.return_tokens else (),
            "stop": False,
            "tokens_predicted": self._num_tokens[update.choice],
            "tokens_evaluated": len(self.plan.prompt_of(update.choice).tokens),
        }
        if self.has_logprobs:
            progress["completion_probabilities"] = llama_logprobs(
                self.token_bytes, update.logprobs, self.settings.post_sampling_probs
            )
        return progress

    def _result(self, update: Update) -> dict[str, Any]:
        choice, end = update.choice, self.generation.ends[update.choice]
        finish, request = end.finish, self.plan.requests[choice // self.settings.n]
        in_force = {
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "n_predict": request.max_tokens,
            "n_ctx": request.context.n_ctx,
            "n_keep": request.context.n_keep,
            "n_discard": request.context.n_discard,
            "stream": self._stream,
        }
        progress = self._progress(update)
        progress["stop"] = True
        result = LlamaCompletion(
            **progress,
            id=self.id,
            model=self.model,
            prompt=self.plan.prompt_of(choice).decoded_text,
            # Biases and grammars can be large, so only the first choice repeats them.
            generation_settings=(settings_as_fields(self.settings) if choice == 0 else {}) | in_force,
            stop_type="eos" if finish.reason == "eos" else "word" if finish.reason == "stop" else "limit",
            stopping_word=finish.stop_text or "",
            tokens_cached=finish.cached_tokens,
            truncated=bool(finish.shifts or finish.reason == "context_full" or end.truncated_tokens),
            **self.report(choice),
        )
        return _select(set_fields(result), self._selection) if self._selection else set_fields(result)


def _select(result: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


def settings_as_fields(settings: Settings) -> dict[str, Any]:
    """The settings as fields that a request could send back."""
    fields = {name: getattr(settings, name) for name in Settings.__slots__ if name != "grammar"}
    fields["n_probs"] = fields.pop("top_logprobs") or 0
    if settings.grammar:
        kind = settings.grammar.kind
        fields[kind if kind in ("json_schema", "regex") else "grammar"] = settings.grammar.source
    return fields
