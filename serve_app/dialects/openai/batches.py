"""/v1/batches: many requests from a file, answered on spare capacity."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from serve_app.batches.files import KEEP_S, storage_bytes
from serve_app.batches.rows import Cursor
from serve_app.batches.store import Batch, BatchStore, Status
from serve_app.config.validation import JsonObject, must_be
from serve_app.dialects.openai.files import After, CursorPage, KeepSeconds, page_fields
from serve_app.http.body import RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.query import Query
from serve_app.http.routing import Routes

routes = Routes()

_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
    must_be("at most 16 pairs of strings, with names of up to 64 characters and values of up to 512"),
]


class OutputExpiry(JsonObject):
    anchor: Literal["created_at"] = "created_at"
    seconds: KeepSeconds


class BatchRequest(RequestBody):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings"]
    completion_window: Literal["24h"] = "24h"
    metadata: _Metadata | None = None
    output_expires_after: OutputExpiry | None = None


class BatchesQuery(Query):
    after: After | None = None
    limit: int = Field(20, ge=1, le=100)


class BatchError(BaseModel):
    code: str
    message: str | None


class BatchErrors(BaseModel):
    object: Literal["list"]
    data: list[BatchError]


class BatchUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"]
    endpoint: str
    completion_window: Literal["24h"]
    status: Status = Field(description="`validating` while it waits for the tenant's earlier batches.")
    input_file_id: str
    output_file_id: str | None = Field(description="Once the batch has ended, if any line was answered.")
    error_file_id: str | None = Field(description="Once the batch has ended, if any line failed.")
    errors: BatchErrors | None = Field(description="Why the batch as a whole failed.")
    request_counts: dict[Literal["total", "completed", "failed"], int]
    usage: BatchUsage
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None


class BatchList(CursorPage):
    data: list[BatchObject]


@routes.post("/v1/batches", BatchRequest, BatchObject)
async def create_batch(context: RequestContext, body: BatchRequest) -> BatchObject:
    """Start a batch on an uploaded file."""
    caller = context.caller
    batch = await _store(context).create(
        caller.tenant,
        key_id=caller.key_id,
        endpoint=body.endpoint,
        input_file_id=body.input_file_id,
        labels=body.metadata,
        keep_output_s=body.output_expires_after.seconds if body.output_expires_after else KEEP_S,
        max_bytes=storage_bytes(context.app.config, caller),
    )
    context.app.batches_changed.set()
    return _describe(batch)


@routes.query("/v1/batches", BatchesQuery, BatchList)
async def list_batches(context: RequestContext, query: BatchesQuery) -> BatchList:
    """List the tenant's batches, newest first."""
    page = await _store(context).list(context.caller.tenant, Cursor(query.after, query.limit))
    return BatchList(data=list(map(_describe, page.items)), **page_fields(page))


@routes.get("/v1/batches/{id}", BatchObject)
async def get_batch(context: RequestContext) -> BatchObject:
    """Tell how far a batch is, and name its result files once it has ended."""
    return _describe(await _store(context).get(context.caller.tenant, context.request.path_params["id"]))


@routes.action("/v1/batches/{id}/cancel", BatchObject)
async def cancel_batch(context: RequestContext) -> BatchObject:
    """Cancel a batch. The answers that it already has are kept."""
    batch_id = context.request.path_params["id"]
    return _describe(await _store(context).cancel(context.caller.tenant, batch_id))


def _store(context: RequestContext) -> BatchStore:
    return BatchStore(context.database.turns)


def _describe(batch: Batch) -> BatchObject:
    def ended_as(status: Status) -> int | None:
        return batch.ended_at if batch.status == status else None

    errors = [BatchError(code=batch.error_code, message=batch.error_message)] if batch.error_code else []
    return BatchObject(
        id=batch.id,
        object="batch",
        endpoint=batch.endpoint,
        completion_window="24h",
        status=batch.status,
        input_file_id=batch.input_file_id,
        output_file_id=batch.output_file_id if batch.ended_at and batch.completed else None,
        error_file_id=batch.error_file_id if batch.ended_at and batch.failed else None,
        errors=BatchErrors(object="list", data=errors) if errors else None,
        request_counts={"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        usage=BatchUsage(
            input_tokens=batch.input_tokens,
            input_tokens_details={"cached_tokens": batch.cached_tokens},
            output_tokens=batch.output_tokens,
            output_tokens_details={"reasoning_tokens": batch.reasoning_tokens},
            total_tokens=batch.input_tokens + batch.output_tokens,
        ),
        metadata=batch.labels,
        created_at=batch.created_at,
        expires_at=batch.expires_at,
        in_progress_at=batch.in_progress_at,
        cancelling_at=batch.cancelling_at,
        finalizing_at=ended_as("completed"),
        completed_at=ended_as("completed"),
        failed_at=ended_as("failed"),
        expired_at=ended_as("expired"),
        cancelled_at=ended_as("cancelled"),
    )
