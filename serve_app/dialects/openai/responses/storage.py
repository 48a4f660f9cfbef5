"""Keep responses in the database, and read them back for the tenant that they belong to."""

import re
import time
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from model_runtime.errors import InvalidRequest
from serve_app.accounting.store import responses
from serve_app.config.validation import show
from serve_app.dialects.openai.responses.inputs import ItemReference, read_item
from serve_app.dialects.openai.responses.request import ResponsesRequest
from serve_app.generation.chat.messages import Message
from serve_app.http.body import MAX_BODY_BYTES, parse_json
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_large
from serve_app.http.errors import ApiError
from serve_app.http.memory import parsed_bytes

VERSION = 1  # of a row's `history`
MAX_HISTORY_BYTES = 2 * MAX_BODY_BYTES
MAX_REFERENCED_RESPONSES = 1024
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{24}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]+")


def can_store(context: RequestContext) -> bool:
    return context.app.database is not None and context.app.config.response_retention_days > 0


async def save(context: RequestContext, history: list[Message], response: dict[str, Any]) -> bool:
    """False if it is too large. Raises DatabaseUnavailable."""

    def pack() -> responses.StoredResponse | None:
        output = [read_item(item) for item in response["output"]]
        whole, written = (
            encode_large({"version": VERSION, "messages": history + output}),
            encode_large(response, 7),
        )
        if max(len(whole), len(written)) > MAX_HISTORY_BYTES:
            return None
        memory_bytes = max(parsed_bytes(whole), parsed_bytes(written))
        packed = zlib.compress(written, 1), zlib.compress(whole, 1)
        return responses.StoredResponse(response["id"], response["created_at"], memory_bytes, *packed)

    if row := await context.in_thread(pack):
        limit = context.app.config.response_storage_mb * 2**20
        add = partial(responses.add, tenant=context.tenant, row=row, max_bytes=limit)
        await context.database.turns.write(context.tenant, add)
    return bool(row)


async def delete(context: RequestContext, response_id: str) -> None:
    remove = partial(responses.remove, tenant=context.tenant, response_id=response_id)
    may_exist = bool(context.app.database and _RESPONSE_ID.fullmatch(response_id))
    if not (may_exist and await context.database.turns.write(context.tenant, remove)):
        raise _not_found(context, response_id, None)


async def send_stored(context: RequestContext, response_id: str) -> None:
    with await context.app.memory.histories.take(
        context.tenant, await _read(context, response_id, "memory_bytes")
    ):
        packed = await _read(context, response_id, "response")
        await context.response.send(await context.in_thread(partial(zlib.decompress, packed)))


@asynccontextmanager
async def continued(context: RequestContext, body: ResponsesRequest) -> AsyncIterator[None]:
    """Give `body` what it names of stored responses.

    That counts against the tenant's memory in this block.
    """
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    wanted = [(each, "response", "input") for each in _responses_of(references)]
    if body.previous_response_id:
        wanted.append((body.previous_response_id, "history", "previous_response_id"))
    num_bytes = sum([await _read(context, each, "memory_bytes", param) for each, _, param in wanted[-1:]])
    with await context.app.memory.histories.take(context.tenant, num_bytes) as memory:
        earlier: list[Message] = []
        items: dict[str, Message] = {}
        for response_id, column, param in wanted:
            packed = await _read(context, response_id, column, param)
            if column == "history":
                earlier = (await context.in_thread(partial(_unpack, packed)))["messages"]
            else:
                items |= await context.in_thread(partial(_named_items, packed, set(references)))
        if missing := [each for each in references if each not in items]:
            raise _no_item(missing[0])
        if items:
            memory.resize(num_bytes + await context.in_thread(partial(_size_of, references, items)))
        if wanted or len(body.input) > 64:
            await context.in_thread(partial(body.continue_from, earlier, items))
        else:
            body.continue_from(earlier, items)
        yield


def _responses_of(item_ids: Sequence[str]) -> list[str]:
    found: dict[str, None] = {}
    for item_id in item_ids:
        if not (match := _ITEM_ID.fullmatch(item_id)):
            raise _no_item(item_id)
        found[f"resp_{match[1]}"] = None
    if len(found) > MAX_REFERENCED_RESPONSES:
        raise InvalidRequest(f"`input` may refer to at most {MAX_REFERENCED_RESPONSES} responses.", "input")
    return list(found)


def _unpack(packed: bytes) -> Any:
    return parse_json(zlib.decompress(packed))


def _named_items(packed: bytes, ids: set[str]) -> dict[str, Any]:
    return {item["id"]: read_item(item) for item in _unpack(packed)["output"] if item["id"] in ids}


def _size_of(references: list[str], items: dict[str, Message]) -> int:
    """A few bytes of a reference can stand for a whole answer, so together they have a body's limit."""
    sizes = {item_id: len(encode_large(item)) for item_id, item in items.items()}
    if (total := sum(sizes[each] for each in references)) > MAX_BODY_BYTES:
        raise InvalidRequest(f"`input` refers to over {MAX_BODY_BYTES // 2**20} MiB of items.", "input")
    return 8 * total


async def _read(context: RequestContext, response_id: str, column: str, param: str | None = None) -> Any:
    since = time.time() - 86400 * context.app.config.response_retention_days
    read = partial(responses.read, tenant=context.tenant, response_id=response_id, column=column, since=since)
    may_exist = can_store(context) and _RESPONSE_ID.fullmatch(response_id)
    if may_exist and (value := await context.database.turns.read(context.tenant, read)) is not None:
        return value
    raise _not_found(context, response_id, param)


def _not_found(context: RequestContext, response_id: str, param: str | None) -> ApiError:
    message = f"There is no stored response {show(response_id)}."
    if not can_store(context):
        message += " This server stores none, so send the whole conversation in `input`."
    code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
    return ApiError(400 if param else 404, message, param=param, code=code)


def _no_item(item_id: str) -> InvalidRequest:
    return InvalidRequest(f"No stored response has the item {show(item_id)}.", "input", "response_not_found")
