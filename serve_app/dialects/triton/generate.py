"""Triton's generate extension, with the field names of TensorRT-LLM's models."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from serve_app.config.fields import SettingFields, ShortText
from serve_app.config.validation import WHOLE_FLOATS, JsonObject, must_be, validate
from serve_app.dialects.fields import TEXT_ONLY, Prompts, Unchecked, Unsupported, refused
from serve_app.dialects.generating import GenerationBody, Writer, answer
from serve_app.dialects.logprobs import LlamaLogprob, llama_logprobs
from serve_app.dialects.report import (
    FinishReason,
    Report,
    Reported,
    Timings,
    TokenUsage,
    finish_reason,
    token_usage,
)
from serve_app.dialects.triton.names import GROUPS, flattened
from serve_app.dialects.triton.paths import MODEL, also_with_version
from serve_app.generation.events import Update
from serve_app.generation.planning import Plan
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.service import Generation
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class _LogProbsField(JsonObject):
    return_log_probs: bool = Field(False, description="Same as `logprobs`.")


class TritonRequest(_LogProbsField, GenerationBody):
    parameters: Unchecked[SettingFields | None] = Field(None, description="Any field may be given here too.")
    sampling_parameters: Unchecked[SettingFields | None] = Field(None, description="Same as `parameters`.")
    image_input: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    stop_words_list: Annotated[Unsupported, refused("use `stop_words` or `stop_token_ids`")] = None
    bad_words_list: Annotated[Unsupported, refused("use `bad_words`")] = None
    beam_width: Annotated[int, Field(ge=1, le=1), WHOLE_FLOATS, must_be("1, as there is no beam search")] = 1
    stream: bool = Field(False, description="The route decides.")
    id: ShortText | None = None  # short, since every event repeats it
    exclude_input_in_output: bool = True
    text_input: Prompts

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        return cls.completed(flattened(super().parse(raw)))

    @staticmethod
    def completed(fields: dict[str, Any]) -> dict[str, Any]:
        if validate(_LogProbsField, fields).return_log_probs:
            fields.setdefault("logprobs", True)
        return fields

    def to_input(self) -> PlainPrompts:
        return PlainPrompts(self.text_input, "text_input", echo=not self.exclude_input_in_output)

    def echoes(self, plan: Plan) -> dict[int, str]:
        """What precedes each choice's text."""
        echoed = () if self.exclude_input_in_output else range(plan.num_choices)
        return {choice: plan.prompt_of(choice).text for choice in echoed}

    def ignored_fields(self, plan: Plan) -> Iterator[str]:
        overruled = self.stream != type(self).model_fields["stream"].default
        return chain(["stream"] if overruled else [], self.unknown_fields(*GROUPS))


class TritonStreamRequest(TritonRequest):
    stream: bool = Field(True, description="The route decides.")


class TritonOutputs(TypedDict):
    text_output: str
    finish_reason: FinishReason | None
    output_log_probs: NotRequired[list[float]]
    logprobs: NotRequired[list[LlamaLogprob]]


class TritonEvent(TritonOutputs, Reported):
    id: str
    model_name: str
    model_version: str
    index: int
    usage: NotRequired[TokenUsage]


class TritonResponse(BaseModel):
    """As in Triton, several choices turn each output into a list."""

    id: str
    model_name: str
    model_version: str
    text_output: str | list[str]
    finish_reason: FinishReason | list[FinishReason]
    output_log_probs: Unchecked[list[float] | list[list[float]] | None] = None
    logprobs: Unchecked[list[LlamaLogprob] | list[list[LlamaLogprob]] | None] = None
    usage: TokenUsage
    timings: Timings
    slotwise: Report


@routes.post(f"{MODEL}/generate", TritonRequest, TritonResponse, model=ModelKind.GENERATING, metered=True)
async def generate_whole(context: RequestContext, body: TritonRequest) -> None:
    """Continue `text_input`, and answer in `text_output`, as Triton does."""
    await answer(context, body, _TritonWriter, stream=False)


also_with_version(routes, "/generate")


@routes.post(
    f"{MODEL}/generate_stream", TritonStreamRequest, TritonResponse,
    events=TritonEvent, model=ModelKind.GENERATING, metered=True,
)  # fmt: skip
async def generate_stream(context: RequestContext, body: TritonStreamRequest) -> None:
    """Continue `text_input` as a stream, as Triton does."""
    await answer(context, body, _TritonWriter, stream=True)


also_with_version(routes, "/generate_stream")


class _TritonWriter(Writer):
    def __init__(self, body: TritonRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._identity = {"id": body.id or self.id, "model_name": self.model, "model_version": "1"}
        self._echoes = body.echoes(self.plan)

    def events(self, update: Update) -> list[dict[str, Any]]:
        if not (update.text or update.end or update.logprobs):
            return []
        event = {**self._identity, "index": update.choice, **self._outputs(update)}
        return [event | self._ending() if update.usage else event]

    def whole(self, choices: list[Update]) -> TritonResponse:
        outputs: list[Any] = [self._outputs(update) for update in choices]
        columns = {name: [output[name] for output in outputs] for name in outputs[0]}
        fields = columns if len(outputs) > 1 else outputs[0]
        return TritonResponse.model_validate(self._identity | fields | self._ending())

    def _outputs(self, update: Update) -> TritonOutputs:
        text = self._echoes.pop(update.choice, "") + update.text
        reason = finish_reason(update.end) if update.end else None
        outputs: TritonOutputs = {"text_output": text, "finish_reason": reason}
        if self.has_logprobs:
            scores = llama_logprobs(self.token_bytes, update.logprobs, as_probabilities=False)
            outputs["output_log_probs"], outputs["logprobs"] = [score["logprob"] for score in scores], scores
        return outputs

    def _ending(self) -> dict[str, Any]:
        return {"usage": token_usage(self.generation.usage()), **self.report()}
