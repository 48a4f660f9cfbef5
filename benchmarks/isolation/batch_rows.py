"""Files and batches, which make work for an ingress and for the database."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from benchmarks.isolation.load import Load, Row, Sender, plain_body
from benchmarks.tenant_load import batch_form

_MIB = 2**20
_ROOMY = {"file_storage_mb": 2048}


def _lines(count: int, make_body: Callable[[], Any]) -> bytes:
    lines = ({"custom_id": str(number), "body": make_body()} for number in range(count))
    return "\n".join(json.dumps(line, separators=(",", ":")) for line in lines).encode()


def _largest() -> bytes:
    return _lines(50_000, lambda: {"prompt": "word " * 820, "max_tokens": 1})


async def _upload(sender: Sender, content: bytes) -> str | None:
    """The file's id, unless it is refused."""
    file_id: str | None = (await sender.call("POST", "/v1/files", data=batch_form(content))).get("id")
    return file_id


def _uploads(make_content: Callable[[], bytes], at_once: int) -> Load:
    async def load(sender: Sender) -> None:
        content = make_content()

        async def upload_and_delete() -> None:
            if file_id := await _upload(sender, content):
                await sender.call("DELETE", f"/v1/files/{file_id}")

        await sender.keep(at_once, upload_and_delete)

    return load


async def _downloads(sender: Sender) -> None:
    file_id = await _upload(sender, _largest())
    sender.outcomes.clear()
    await sender.keep(8, lambda: sender.send(f"/v1/files/{file_id}/content"))


def _batches(make_content: Callable[[], bytes]) -> Load:
    """Run one batch after another. The outcome "answered" says that some line has its result."""

    async def load(sender: Sender) -> None:
        file_id = await _upload(sender, make_content())
        request = {"input_file_id": file_id, "endpoint": "/v1/completions", "completion_window": "24h"}
        while True:
            batch = await sender.call("POST", "/v1/batches", json=request)
            while batch["status"] in ("validating", "in_progress"):
                await asyncio.sleep(0.5)
                batch = await sender.call("GET", f"/v1/batches/{batch['id']}")
                if batch["request_counts"]["completed"] or batch["request_counts"]["failed"]:
                    sender.outcomes["answered"] += 1

    return load


ROWS = [
    Row("large-uploads", _uploads(_largest, 4), limits=_ROOMY),
    Row("small-uploads", _uploads(lambda: _lines(1, dict), 64)),
    Row("blank-lines", _uploads(lambda: b"\n" * (199 * _MIB) + _lines(1, dict), 4), limits=_ROOMY),
    Row("downloads", _downloads, limits=_ROOMY),
    Row("batch", _batches(lambda: _lines(5000, lambda: plain_body(128, 64) | {"stream": False})), "answered"),
    Row("largest-batch", _batches(_largest), "answered", _ROOMY),
    Row("bad-lines", _batches(lambda: b"{\n" * 50_000), "answered"),
    Row(
        "bulky-lines",
        _batches(lambda: _lines(24, lambda: {"prompt": "a", "max_tokens": 1, "x": [0.5] * 2_000_000})),
        "answered",
        _ROOMY,
    ),
]
