"""POST /v1/rerank, which takes Cohere's and Jina's fields and answers with those of both."""

import struct
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field, PlainValidator
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from model_runtime.pooling.inputs import PoolingOptions
from serve_app.config.validation import WHOLE_FLOATS, must_be, wrong_value
from serve_app.dialects.fields import Unchecked, Unsupported, bounded_names, refused
from serve_app.dialects.pooling import MAX_INPUT_LENGTH, MAX_INPUTS, PoolingBody, pool
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes
from serve_app.replica.service import Embeddings

MAX_QUERY_CHARACTERS = 32 * 1024  # it is read again with each document

routes = Routes()


class Document(TypedDict):
    text: str


def _document_text(given: Any) -> str:
    text = given.get("text") if isinstance(given, dict) else given
    if not isinstance(text, str):
        raise wrong_value("a string, or an object with `text`", given)
    return text


_Count = Annotated[int, Field(ge=0, lt=2**31), WHOLE_FLOATS, must_be("an integer from 0")]


class RerankRequest(PoolingBody):
    rank_fields: Annotated[Unsupported, refused("send each document as one text")] = None
    query: Annotated[
        str,
        Field(max_length=MAX_QUERY_CHARACTERS),
        must_be(f"text of at most {MAX_QUERY_CHARACTERS} characters"),
    ]
    documents: list[Annotated[str, PlainValidator(_document_text, str | Document)]] = Field(
        min_length=1, max_length=MAX_INPUTS, fail_fast=True
    )
    top_n: _Count = Field(0, description="0 gives all.")
    max_tokens_per_doc: _Count = 0
    return_documents: bool | None = Field(None, description="True by default, except on /v2/rerank.")
    truncation: Annotated[
        bool | Literal["auto", "disabled"], must_be('true, false, "auto" or "disabled"')
    ] = True


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankResponse(BaseModel):
    id: str
    model: str
    results: Unchecked[list[RerankResult]]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]
    meta: dict[Literal["tokens"], dict[Literal["input_tokens"], int]]
    slotwise: dict[Literal["ignored"], list[str]]


@routes.post("/v1/rerank", RerankRequest, RerankResponse, model=ModelKind.RERANKING, metered=True)
async def rerank(context: RequestContext, body: RerankRequest) -> None:
    """Order documents by how well they answer a query. Also at `/rerank` and `/v2/rerank`."""
    options = PoolingOptions(
        query=body.query,
        truncate=body.truncation in (True, "auto"),
        max_tokens=body.max_tokens_per_doc or None,
    )
    scored = await pool(
        context, body, "documents", [text[:MAX_INPUT_LENGTH] for text in body.documents], options
    )
    await context.send_large(lambda: _response(context, body, scored))


routes.also_at("/rerank")
routes.also_at("/v2/rerank")


def _response(context: RequestContext, body: RerankRequest, scored: Embeddings) -> RerankResponse:
    scores = [struct.unpack("<f", vector)[0] for vector in scored.vectors]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results: list[RerankResult] = [{"index": index, "relevance_score": scores[index]} for index in best]
    by_default = context.request.scope["path"] != "/v2/rerank"
    if by_default if body.return_documents is None else body.return_documents:
        for result in results:
            result["document"] = {"text": body.documents[result["index"]]}
    return RerankResponse(
        id=context.id,
        model=context.target.name,
        results=results,
        usage={"prompt_tokens": scored.prompt_tokens, "total_tokens": scored.prompt_tokens},
        meta={"tokens": {"input_tokens": scored.prompt_tokens}},
        slotwise={"ignored": bounded_names(body.unknown_fields())},
    )
