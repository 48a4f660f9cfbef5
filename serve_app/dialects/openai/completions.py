"""POST /v1/completions"""

from typing import Literal

from pydantic import Field
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from serve_app.config.validation import Integer
from serve_app.dialects.fields import Prompts, Unchecked
from serve_app.dialects.generating import answer
from serve_app.dialects.logprobs import CompletionLogprobs, CompletionLogprobsBuilder
from serve_app.dialects.openai.writer import OpenAIBody, OpenAIChunk, OpenAIResponse, OpenAIWriter
from serve_app.dialects.report import FinishReason, finish_reason
from serve_app.generation.events import Update
from serve_app.generation.infill import Infill
from serve_app.generation.planning import Plan
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.service import Generation
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

MAX_ECHOED_SCORES = 2**21  # repeating them for each choice costs the sender no tokens, and us memory

routes = Routes()


class CompletionRequest(OpenAIBody):
    suffix: str = Field("", description="Fill in the text between the prompt and this.")
    best_of: Integer = Field(1, description="Must be 1, or the same as `n`.")
    echo: bool = Field(False, description="Put the prompt, and its log probabilities, before each choice.")
    prompt: Prompts

    def to_input(self) -> PlainPrompts | Infill:
        if self.suffix and self.echo:
            raise InvalidRequest("`echo` cannot be combined with `suffix`.", "echo")
        if self.suffix:
            return Infill(self.prompt, self.suffix, "suffix")
        return PlainPrompts(self.prompt, "prompt", echo=self.echo, score=self.echo)

    def check(self, plan: Plan) -> None:
        n, alternatives = plan.settings.n, plan.settings.top_logprobs
        if self.best_of not in (1, n):
            raise InvalidRequest(
                "`best_of` is not supported: ask for `n` choices with `logprobs`.", "best_of"
            )
        if self.echo and alternatives is not None:
            count = sum(len(prompt.tokens) for prompt in plan.prompts) * n * (alternatives + 1)
            if count > MAX_ECHOED_SCORES:
                message = (
                    f"`echo` would report {count} log probabilities, over the limit of {MAX_ECHOED_SCORES}."
                )
                raise InvalidRequest(message, "echo")


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Unchecked[CompletionLogprobs | None]
    finish_reason: FinishReason | None


class CompletionResponse(OpenAIResponse):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class CompletionChunk(OpenAIChunk):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


@routes.post(
    "/v1/completions", CompletionRequest, CompletionResponse,
    events=CompletionChunk, model=ModelKind.GENERATING, metered=True, id_prefix="cmpl",
)  # fmt: skip
async def completions(context: RequestContext, body: CompletionRequest) -> None:
    """Continue a plain prompt, or a batch of them."""
    await answer(context, body, _CompletionWriter, stream=body.stream)


class _CompletionWriter(OpenAIWriter):
    chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        choices = range(self.plan.num_choices)
        self._unechoed = set(choices if body.echo else ())
        self._logprobs = [CompletionLogprobsBuilder(self.token_bytes) for _ in choices if self.has_logprobs]

    def streamed_choices(self, update: Update) -> list[CompletionChoice]:
        has_news = update.text or update.end or update.logprobs or update.choice in self._unechoed
        return [self._choice(update)] if has_news else []

    def whole(self, choices: list[Update]) -> CompletionResponse:
        written = [self._choice(update) for update in choices]
        return CompletionResponse(object="text_completion", choices=written, **self.response_fields())

    def _choice(self, update: Update) -> CompletionChoice:
        text, logprobs = update.text, None
        if update.choice in self._unechoed:
            self._unechoed.remove(update.choice)
            text = self._echo(update) + text
        if self._logprobs:
            self._logprobs[update.choice].add(update.logprobs)
            logprobs = self._logprobs[update.choice].take()
        reason = finish_reason(update.end) if update.end else None
        return {"index": update.choice, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, update: Update) -> str:
        prompt, codec = self.plan.prompt_of(update.choice), self.generation.codec
        if self._logprobs:
            logprobs, first = self._logprobs[update.choice], prompt.tokens[0]
            logprobs.add_unscored(first)
            if first in codec.vocabulary.special_ids and not prompt.text.startswith(codec.decode([first])):
                logprobs.offset = 0  # the tokenizer added it, so it takes no room in the text
            logprobs.add(update.prompt_logprobs)
            logprobs.offset = len(prompt.text)
        return prompt.text
