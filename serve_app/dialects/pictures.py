"""Gets and checks the pictures that a chat's messages name."""

import asyncio
import base64
import binascii
from dataclasses import replace
from functools import partial
from typing import Any

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.pictures import Eyes, mark
from serve_app.generation.fetching import FETCH_TIMEOUT_S, fetch
from serve_app.http.body import MAX_PICTURE_BYTES, check_text_size
from serve_app.http.context import RequestContext

MAX_PICTURES = 64
_FETCHED_COPIES = 2  # one here, and one on its way to the replica


async def with_pictures(context: RequestContext, chat: Chat) -> Chat:
    """The chat with a mark for each picture in its text, and with `Chat.pictures`. Raises InvalidRequest."""
    named = [
        (f"{chat.param}[{chat.origins[index] if chat.origins else index}]{each['place']}", each)
        for index, message in enumerate(chat.messages)
        if "pictures" in message
        for each in message["pictures"]
    ]
    check_text_size(context.body_bytes - sum(len(each["url"]) for _, each in named))
    if not named:
        return chat
    if (eyes := (await context.target.model.text()).eyes) is None:
        place = named[0][0]
        problem = f"`{place}` is a picture, but {context.target.name} is served for text only."
        raise InvalidRequest(problem, place, "unsupported_content")
    if len(named) > MAX_PICTURES:
        raise InvalidRequest(f"A request may have {MAX_PICTURES} pictures, not {len(named):,}.", chat.param)
    fetched = await _fetch_all(
        context, [(place, each["url"]) for place, each in named if not _is_data(each["url"])]
    )
    return await context.in_thread(partial(_checked, chat, named, fetched, eyes, context.tenant))


def _is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


async def _fetch_all(context: RequestContext, urls: list[tuple[str, str]]) -> dict[str, bytes]:
    if not urls:
        return {}
    fetched: dict[str, bytes] = {}
    memory = await context.app.memory.fetched.take(context.tenant, MAX_PICTURE_BYTES)
    context.holdings.enter_context(memory)
    hosts, deadline = (
        context.app.config.allowed_media_hosts,
        asyncio.get_running_loop().time() + FETCH_TIMEOUT_S,
    )
    for place, url in urls:
        if url not in fetched:
            left = MAX_PICTURE_BYTES - sum(map(len, fetched.values()))
            fetched[url] = await fetch(url, place, hosts, left, deadline)
    memory.resize(_FETCHED_COPIES * sum(map(len, fetched.values())))
    return fetched


def _checked(
    chat: Chat, named: list[tuple[str, dict[str, Any]]], fetched: dict[str, bytes], eyes: Eyes, tenant: str
) -> Chat:
    files = [
        fetched[each["url"]] if each["url"] in fetched else _data_of(each["url"], place)
        for place, each in named
    ]
    if (size := sum(map(len, files))) > MAX_PICTURE_BYTES:
        problem = (
            f"A request's pictures may have {MAX_PICTURE_BYTES >> 20} MiB together, not {size / 2**20:.1f}."
        )
        raise InvalidRequest(problem, chat.param)
    shown = [
        eyes.look(data, place, tenant, low_detail=each["low_detail"])
        for data, (place, each) in zip(files, named, strict=True)
    ]
    messages, count = [], 0
    for message in chat.messages:
        if "pictures" in message:
            message, pieces, start = dict(message), [], 0
            for each in message.pop("pictures"):
                pieces += [message["content"][start : each["at"]], mark(count)]
                start, count = each["at"], count + 1
            message["content"] = "".join(pieces) + message["content"][start:]
        messages.append(message)
    return replace(chat, messages=messages, pictures=shown, eyes=eyes)


def _data_of(url: str, place: str) -> bytes:
    """The file's own first bytes tell its format, whatever type the URL names."""
    head, _, payload = url.partition(",")
    try:
        if head.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(payload + "==")  # which reads the usual alphabet too
    except (binascii.Error, ValueError):
        pass
    raise InvalidRequest(
        f"The picture at `{place}` is not a data: URL in base64.", place, "invalid_image_url"
    )
