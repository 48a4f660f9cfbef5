"""A row of the table, and the client that sends its input. That client runs in a process of its own."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.features import NUM_ADAPTERS

SLOTS = 16
WINDOW = 2048
EMBEDDER = "embedder"  # the name of the embedding model
ADAPTERS = [f"adapter{number}" for number in range(NUM_ADAPTERS)]


class Sender:
    """Sends as one tenant, and counts how its requests end."""

    def __init__(self, session: aiohttp.ClientSession, port: int, tenant: str) -> None:
        self.port, self.key = port, f"key-{tenant}"
        self.outcomes: Counter[str] = Counter()
        self._session = session

    async def send(self, path: str, body: Any = None, **options: Any) -> None:
        """POST bytes or aiohttp's form data, or GET without a body, and read the response to its end."""
        options = {"data": body, "headers": {"Authorization": f"Bearer {self.key}"}} | options
        try:
            async with self._session.request("GET" if body is None else "POST", path, **options) as response:
                self.outcomes[str(response.status)] += 1
                async for _ in response.content.iter_any():
                    pass
        except aiohttp.ClientError:
            self.outcomes["closed"] += 1

    async def call(self, method: str, path: str, **options: Any) -> Any:
        """As `send`, for a small JSON answer, which it returns."""
        headers = {"Authorization": f"Bearer {self.key}"}
        async with self._session.request(method, path, headers=headers, **options) as response:
            self.outcomes[str(response.status)] += 1
            return await response.json()

    async def keep(self, at_once: int, action: Callable[[], Awaitable[None]]) -> None:
        """Repeat `action` in that many tasks, until cancelled."""

        async def loop() -> None:
            while True:
                await action()

        await asyncio.gather(*(loop() for _ in range(at_once)))


Load = Callable[[Sender], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    load: Load  # runs until it is cancelled
    expect: str = "200"  # an outcome that must occur, or the row does not measure what it means to
    limits: Mapping[str, Any] = field(default_factory=dict)  # the sender's entry in the tenants file
    victim: Mapping[str, Any] = field(default_factory=dict)  # further fields of the victim's requests
    needs_embedder: bool = False
    needs_adapters: bool = False


def repeat(path: str, make_body: Callable[[], Any], at_once: int = 4, *, fresh: bool = False) -> Load:
    """Keep `at_once` requests open. With `fresh`, each gets a new body, so that no cache helps."""

    def encoded() -> bytes:
        body = make_body()
        return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

    async def load(sender: Sender) -> None:
        first = encoded()
        await sender.keep(at_once, lambda: sender.send(path, encoded() if fresh else first))

    return load


def plain_body(prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
    """Random token ids, so that neither the cache nor speculation helps."""
    return {
        "prompt": [random.randrange(10, 380) for _ in range(prompt_tokens)],
        "max_tokens": output_tokens,
        "stream": True,
        "ignore_eos": True,
        "temperature": 0.8,
    }


FLOOD = Row(
    "flood",
    repeat("/v1/completions", lambda: plain_body(128, random.randint(16, 128)), 4 * SLOTS, fresh=True),
)
"""Plain requests at full rate, with which every other row is compared."""
