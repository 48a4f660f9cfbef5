"""/v1/files: the input and the results of batches."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from model_runtime.errors import InvalidRequest
from serve_app.batches.files import KEEP_S, MAX_FILE_BYTES, PART_BYTES, File, FileStore, storage_bytes
from serve_app.batches.lines import LineSplitter
from serve_app.batches.rows import ID_PATTERN, Cursor, Page
from serve_app.config.validation import must_be, validate
from serve_app.http.context import RequestContext
from serve_app.http.multipart import MAX_OVERHEAD_BYTES, FormReader
from serve_app.http.query import Query
from serve_app.http.routing import Routes, Upload

routes = Routes()

KeepSeconds = Annotated[int, Field(ge=3600, le=KEEP_S), must_be(f"from 3600 to {KEEP_S} seconds")]
After = Annotated[str, Field(pattern=ID_PATTERN), must_be("the id of an item in the list")]


class FileFields(BaseModel):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    keep_s: KeepSeconds = Field(KEEP_S, alias="expires_after[seconds]")


class FileForm(FileFields):
    file: bytes = Field(description="JSON Lines in UTF-8, with one request on each line.")


class FilesQuery(Query):
    purpose: Literal["batch", "batch_output"] | None = None
    after: After | None = None
    limit: int = Field(1000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"


class FileObject(BaseModel):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class CursorPage(BaseModel):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(CursorPage):
    data: list[FileObject]


class FileDeleted(BaseModel):
    id: str
    object: Literal["file"]
    deleted: bool


@routes.upload("/v1/files", Upload(FileForm, MAX_FILE_BYTES + MAX_OVERHEAD_BYTES), FileObject)
async def upload_file(context: RequestContext, pieces: AsyncIterator[bytes]) -> FileObject:
    """Upload the requests of a batch."""
    form, splitter = FormReader(context.request.headers, "file"), LineSplitter()
    max_bytes = storage_bytes(context.app.config, context.caller)
    async with _store(context).upload(context.caller.tenant, max_bytes) as upload:
        async for part in form.file_parts(pieces, PART_BYTES, context.in_thread):
            if "purpose" in form.fields:  # clients send it first, so a wrong one is refused early
                validate(FileFields, form.fields)
            await upload.add(part, len(await context.in_thread(partial(splitter.feed, part))))
        fields = validate(FileFields, form.fields)
        if form.filename is None:
            raise InvalidRequest("`file` is required, as a file.", "file")
        await upload.add(b"", len(splitter.finish()))
        return _describe(await upload.finish(form.filename, fields.keep_s))


@routes.query("/v1/files", FilesQuery, FileList)
async def list_files(context: RequestContext, query: FilesQuery) -> None:
    """List the tenant's files."""
    cursor = Cursor(query.after, query.limit, newest_first=query.order == "desc")
    page = await _store(context).list(context.caller.tenant, query.purpose, cursor)
    await context.send_large(lambda: FileList(data=list(map(_describe, page.items)), **page_fields(page)))


@routes.get("/v1/files/{id}", FileObject)
async def get_file(context: RequestContext) -> FileObject:
    """Describe a file."""
    return _describe(await _store(context).get(context.caller.tenant, context.request.path_params["id"]))


@routes.get("/v1/files/{id}/content", None, media_types=("application/octet-stream",))
async def download_file(context: RequestContext) -> None:
    """Download a file."""
    store, tenant = _store(context), context.caller.tenant
    file = await store.get(tenant, context.request.path_params["id"])
    await context.response.send_pieces(store.content(tenant, file.id), "application/octet-stream")


@routes.delete("/v1/files/{id}", FileDeleted)
async def delete_file(context: RequestContext) -> FileDeleted:
    """Delete a file."""
    file_id = context.request.path_params["id"]
    await _store(context).delete(context.caller.tenant, file_id)
    return FileDeleted(id=file_id, object="file", deleted=True)


def page_fields(page: Page[Any]) -> dict[str, Any]:
    first, last = (page.items[0].id, page.items[-1].id) if page.items else (None, None)
    return {"object": "list", "first_id": first, "last_id": last, "has_more": page.has_more}


def _store(context: RequestContext) -> FileStore:
    return FileStore(context.database.turns)


def _describe(file: File) -> FileObject:
    return FileObject(
        id=file.id,
        object="file",
        bytes=file.num_bytes,
        created_at=file.created_at,
        expires_at=file.expires_at,
        filename=file.filename,
        purpose=file.purpose,
        status="processed",
    )
