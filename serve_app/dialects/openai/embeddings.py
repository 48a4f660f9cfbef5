"""POST /v1/embeddings"""

import base64
import re
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from model_runtime.pooling.inputs import IDS_ADVICE, PoolingOptions
from serve_app.config.fields import TokenId
from serve_app.config.validation import WHOLE_FLOATS, FieldError, must_be, show, wrong_value
from serve_app.dialects.fields import Unchecked, bounded_names
from serve_app.dialects.pooling import MAX_INPUT_LENGTH, MAX_INPUTS, PoolingBody, pool
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes
from serve_app.replica import service

_OPENAI_SDK = re.compile(r"OpenAI/")  # as in "AsyncOpenAI/Python 3.1" and "OpenAI/JS 6.0"

routes = Routes()


def _read_inputs(given: Any) -> list[Any]:
    is_single = isinstance(given, str) or _is_token_list(given)
    inputs = [given] if is_single else given
    if not isinstance(inputs, list):
        raise wrong_value("text, token ids, or a list of either", given)
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise FieldError(f"must hold from 1 to {MAX_INPUTS} inputs")
    is_text = isinstance(inputs[0], str)
    for index, item in enumerate(inputs):
        if not (isinstance(item, str) and item if is_text else _is_token_list(item)):
            rule = "Inputs must be all text or all lists of token ids, and none empty."
            raise InvalidRequest(f"`input[{index}]` is {show(item)}. {rule}", "input")
    return inputs


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(t) is int and 0 <= t < 2**31 for t in value)


_Tokens = Annotated[list[TokenId], Field(min_length=1)]
_Batch = Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=MAX_INPUTS)]
_Dimensions = Annotated[
    int, Field(ge=1, lt=2**31), WHOLE_FLOATS, must_be("at least 1, and at most the model's")
]
_Length = Annotated[int, Field(ge=-1, lt=2**31), WHOLE_FLOATS, must_be("a number of tokens, or -1")]


class EmbeddingRequest(PoolingBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Dimensions | None = None
    input: Annotated[list[Any], PlainValidator(_read_inputs, str | _Tokens | _Batch)]
    truncation: Literal["disabled", "auto"] = Field(
        "disabled", description="What to do with an over-long input."
    )
    truncate_prompt_tokens: _Length | None = Field(None, description="Cut to this length; -1 is the model's.")
    check_token_ids: bool | None = Field(
        None,
        description="Refuse ids that lack the model's special tokens. By default only from OpenAI's SDKs.",
    )

    def options(self, user_agent: str) -> PoolingOptions:
        """LangChain sends OpenAI's token ids through OpenAI's SDK, and any model would embed them."""
        length = self.truncate_prompt_tokens
        return PoolingOptions(
            dimensions=self.dimensions,
            truncate=self.truncation == "auto" or bool(length),
            max_tokens=length if length and length > 0 else None,
            needs_frame=bool(_OPENAI_SDK.search(user_agent))
            if self.check_token_ids is None
            else self.check_token_ids,
        )


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Unchecked[Sequence[float] | str]


class EmbeddingResponse(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]
    slotwise: dict[Literal["ignored"], list[str]]


@routes.post("/v1/embeddings", EmbeddingRequest, EmbeddingResponse, model=ModelKind.EMBEDDING, metered=True)
async def embeddings(context: RequestContext, body: EmbeddingRequest) -> None:
    """Embed one text or list of token ids, or a batch of them."""
    options = body.options(context.request.headers.get("user-agent", ""))
    for index, entry in enumerate(body.input):
        if len(entry) > MAX_INPUT_LENGTH and not options.truncate:
            advice = "" if isinstance(entry, str) else f" {IDS_ADVICE}"
            message = f"`input[{index}]` has over {MAX_INPUT_LENGTH} characters or ids.{advice}"
            raise InvalidRequest(message, "input", "context_length_exceeded")
    result = await pool(context, body, "input", [entry[:MAX_INPUT_LENGTH] for entry in body.input], options)
    await context.send_large(lambda: _response(body, context.target.name, result))


def _response(body: EmbeddingRequest, model: str, result: service.Embeddings) -> EmbeddingResponse:
    def values(vector: bytes) -> Sequence[float] | str:
        if body.encoding_format == "base64":
            return base64.b64encode(vector).decode()
        return struct.unpack(f"<{len(vector) // 4}f", vector)

    return EmbeddingResponse(
        object="list",
        model=model,
        data=[
            {"object": "embedding", "index": i, "embedding": values(v)} for i, v in enumerate(result.vectors)
        ],
        usage={"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        slotwise={"ignored": bounded_names(body.unknown_fields())},
    )
