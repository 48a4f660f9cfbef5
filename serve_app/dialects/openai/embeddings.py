"""POST /v1/embeddings"""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from serve_app.config.fields import TokenId
from serve_app.config.validation import WHOLE_FLOATS, FieldError, must_be, wrong_value
from serve_app.dialects.end_user import UserField
from serve_app.dialects.fields import Unchecked, bounded_names
from serve_app.dialects.scheduling import SchedulingFields
from serve_app.http.body import ModelField, RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes
from serve_app.replica import service

MAX_INPUTS = 2048
MAX_INPUT_LENGTH = 256 * 1024  # characters or ids; a replica tokenizes each input in one piece

routes = Routes()


def _read_inputs(given: Any) -> list[Any]:
    is_single = isinstance(given, str) or _is_token_list(given)
    inputs = [given] if is_single else given
    if not isinstance(inputs, list):
        raise wrong_value("text, token ids, or a list of either", given)
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise FieldError(f"must hold from 1 to {MAX_INPUTS} inputs")
    if not (all(isinstance(item, str) and item for item in inputs) or all(map(_is_token_list, inputs))):
        raise FieldError("must be all text or all lists of token ids, and none empty")
    if max(map(len, inputs)) > MAX_INPUT_LENGTH:
        raise FieldError(
            f"holds an input of over {MAX_INPUT_LENGTH} characters or ids", "context_length_exceeded"
        )
    return inputs


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(t) is int and 0 <= t < 2**31 for t in value)


_Tokens = Annotated[list[TokenId], Field(min_length=1)]
_Batch = Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=MAX_INPUTS)]
_Dimensions = Annotated[
    int, Field(ge=1, lt=2**31), WHOLE_FLOATS, must_be("at least 1, and at most the model's")
]


class EmbeddingRequest(ModelField, SchedulingFields, UserField, RequestBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Dimensions | None = None
    input: Annotated[list[Any], PlainValidator(_read_inputs, str | _Tokens | _Batch)]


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
    result = await context.app.generation.embed(
        context.caller,
        context.target,
        service.EmbeddingRequest(
            request_id=context.id,
            inputs=body.input,
            share=context.caller.share,
            priority=body.priority,
            flex=body.flex,
            key_name=context.caller.key_name,
            user=body.user,
            client_request_id=context.client_request_id,
            dimensions=body.dimensions,
            deadline=context.deadline(),
        ),
    )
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
