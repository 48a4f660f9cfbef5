"""A light client that loads a server as many tenants, for the soak and tenancy benchmarks."""

import asyncio
import io
import json
import resource
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from serve_app.tenants.keys import hash_key

ADMIN = "ops"
PATIENCE_S = 300


def write_tenants(path: Path, tenants: Mapping[str, Mapping[str, Any]]) -> Path:
    """Each tenant's key is `key-NAME`."""
    entries = {ADMIN: {"admin": True}, **tenants}
    keyed = {name: {"keys": [hash_key(f"key-{name}")], **entry} for name, entry in entries.items()}
    path.write_text(json.dumps({"tenants": keyed}))
    return path


def batch_form(content: bytes) -> aiohttp.FormData:
    """The body that uploads a batch's input to /v1/files."""
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", io.BytesIO(content), filename="requests.jsonl")
    return form


def allow_many_sockets() -> None:
    """For this process, and the servers that it starts."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 8192, hard))


@dataclass
class Answer:
    """Filled in as the response arrives."""

    sent_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    text: str = ""
    event_times: list[float] = field(default_factory=list)
    final: dict[str, Any] = field(default_factory=dict)  # the fields of all events, later ones winning

    @property
    def first_token_s(self) -> float:
        return self.event_times[0] - self.sent_at

    def read(self, event: dict[str, Any]) -> None:
        self.event_times.append(time.perf_counter())
        self.final |= {key: value for key, value in event.items() if value is not None}
        for choice in event.get("choices", ()):
            self.text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def post(
        self, tenant: str, route: str, body: dict[str, Any], answer: Answer | None = None, *, events: int = 0
    ) -> Answer:
        """With `events`, hang up after that many. Cancelling hangs up too."""
        answer = answer or Answer()
        if body.get("stream"):
            body = body | {"stream_options": {"include_usage": True}}
        async with self._session.post(route, json=body, headers=_bearer(tenant)) as response:
            answer.status, answer.headers = response.status, response.headers
            if response.content_type != "text/event-stream":
                answer.read(await response.json())
                return answer
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.read(json.loads(line[6:]))
                    if len(answer.event_times) == events:
                        response.close()
                        break
        return answer

    async def call(self, tenant: str, method: str, route: str, **options: Any) -> Any:
        """The JSON answer of a route that must succeed."""
        async with self._session.request(method, route, headers=_bearer(tenant), **options) as response:
            response.raise_for_status()
            return await response.json()

    async def scrape(self) -> "Scrape":
        for _ in range(3):
            async with self._session.get("/metrics", headers=_bearer(ADMIN)) as response:
                if response.ok:
                    return Scrape(await response.read())
        raise RuntimeError(f"/metrics answers {response.status}")

    async def settled(self, patience_s: float = PATIENCE_S) -> bool:
        """Wait until nothing runs, waits or holds a block."""
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            await asyncio.sleep(0.5)
            scrape = await self.scrape()
            held = [scrape.total("waiting_requests"), scrape.total("tenant_slots")]
            held += [scrape.total("kv_blocks", state="used"), scrape.total("step_age_seconds")]
            if scrape.total("slots", state="idle") == scrape.total("slots") > 0 and not any(held):
                return True
        return False


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=PATIENCE_S)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        yield Client(session)


@dataclass
class Scrape:
    """Read by plain search: Prometheus' parser would take seconds of the cores under test."""

    text: bytes

    def total(self, name: str, **labels: str) -> float:
        start = f"slotwise_{name}{{".encode()
        wanted = [f'{label}="{value}"'.encode() for label, value in labels.items()]
        lines = (line for line in self.text.split(b"\n") if line.startswith(start))
        return sum(float(line.rpartition(b" ")[2]) for line in lines if all(part in line for part in wanted))


class Findings:
    """Prints each figure beside its limit, and remembers the misses."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def check(self, holds: bool, finding: str) -> None:
        print(f"{'ok  ' if holds else 'MISS'}  {finding}", flush=True)
        if not holds:
            self.missed.append(finding)


def _bearer(tenant: str) -> dict[str, str]:
    return {"Authorization": f"Bearer key-{tenant}"}
