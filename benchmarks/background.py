"""What background work costs a chat beside it, and how fast it runs alone, on a real server on Ray.

python -m benchmarks.background [--only latency throughput] [--load NAME] [--model ID]
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.tenancy import completed, p95
from benchmarks.tenant_load import ADMIN, Client, Findings, batch_form, connect, write_tenants
from model_runtime.engine.pacing import ARRIVAL_MEMORY_S
from tests.resources import SMOL
from tests.servers import Server

SLOTS = 16
TENANT = "team"  # sends both the chat and the background work, so that fair shares cannot help
PROMPT_TOKENS, CHAT_TOKENS, BACKGROUND_TOKENS = 128, 48, 64
MOST_SLOWDOWN, LEAST_THROUGHPUT, MOST_UNACCOUNTED = 1.5, 0.95, 0.02

Body = dict[str, Any]
Load = Callable[[Client, list[Body]], Awaitable[None]]
"""Has all these completions answered, or gives them up when it is cancelled."""

_random = random.Random(0)


def new_body(output_tokens: int) -> Body:
    """Random token ids, so that the cache does not help."""
    prompt = [_random.randrange(10, 380) for _ in range(PROMPT_TOKENS)]
    return {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0.8}


async def plain_requests(client: Client, bodies: list[Body]) -> None:
    unsent = iter(bodies)

    async def send() -> None:
        for body in unsent:
            completed(await client.post(TENANT, "/v1/completions", body), TENANT, body["max_tokens"])

    await asyncio.gather(*(send() for _ in range(3 * SLOTS)))


async def flex_requests(client: Client, bodies: list[Body]) -> None:
    await plain_requests(client, [body | {"service_tier": "flex"} for body in bodies])


async def batch(client: Client, bodies: list[Body]) -> None:
    lines = (json.dumps({"custom_id": str(number), "body": body}) for number, body in enumerate(bodies))
    file = await client.call(TENANT, "POST", "/v1/files", data=batch_form("\n".join(lines).encode()))
    request = {"input_file_id": file["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
    state = await client.call(TENANT, "POST", "/v1/batches", json=request)
    route = f"/v1/batches/{state['id']}"
    try:
        while state["status"] in ("validating", "in_progress"):
            # Each look costs the model processor time, so they are frequent only near the end.
            await asyncio.sleep(0.2 if len(bodies) - state["request_counts"]["completed"] < SLOTS else 1.5)
            state = await client.call(TENANT, "GET", route)
    except asyncio.CancelledError:
        await client.call(TENANT, "POST", f"{route}/cancel")
        raise
    if state["request_counts"]["completed"] != len(bodies):
        raise RuntimeError(f"the batch did not answer every line: {state}")


LOADS: dict[str, Load] = {"batch": batch, "flex": flex_requests}


async def chat(client: Client, seconds: float) -> tuple[list[float], list[float]]:
    """One stream at a time. Returns the times to its first tokens, and those between its tokens."""
    first_tokens: list[float] = []
    gaps: list[float] = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        await asyncio.sleep(_random.uniform(0.1, 0.5))
        answer = await client.post(TENANT, "/v1/completions", new_body(CHAT_TOKENS) | {"stream": True})
        first_tokens.append(completed(answer, TENANT, CHAT_TOKENS).first_token_s)
        gaps += [later - earlier for earlier, later in pairwise(answer.event_times[:-1])]  # the last is usage
    return first_tokens, gaps


async def latency(client: Client, load: Load, options: argparse.Namespace, findings: Findings) -> None:
    """Idle and loaded periods alternate, since the machine's speed drifts."""
    idle: tuple[list[float], ...] = ([], [])
    beside: tuple[list[float], ...] = ([], [])
    tokens = 0.0
    for _ in range(options.rounds):
        for times, new in zip(idle, await chat(client, options.seconds), strict=True):
            times += new
        bodies = [new_body(_random.randint(1, 2 * BACKGROUND_TOKENS)) for _ in range(200 * SLOTS)]
        background = asyncio.ensure_future(load(client, bodies))
        await until_full(client, background)
        before = await served_tokens(client)
        first_tokens, gaps = await chat(client, options.seconds)
        tokens += await served_tokens(client) - before - len(first_tokens) * (PROMPT_TOKENS + CHAT_TOKENS)
        for times, new in zip(beside, (first_tokens, gaps), strict=True):
            times += new
        if not background.cancel():
            background.result()
            raise RuntimeError("the background work ran out; use fewer --seconds")
        await asyncio.wait([background])
        await come_to_rest(client)
    for name, alone, loaded in zip(("first token", "between tokens"), idle, beside, strict=True):
        ratio = p95(loaded) / p95(alone)
        findings.check(
            ratio <= MOST_SLOWDOWN,
            f"{name} at p95: {p95(alone) * 1e3:.1f} ms idle, {p95(loaded) * 1e3:.1f} ms beside background "
            f"work ({len(loaded)} times): {ratio:.2f}x (limit {MOST_SLOWDOWN})",
        )
    rate = tokens / (options.rounds * options.seconds)
    findings.check(
        rate > 0, f"meanwhile the background work got {rate:.0f} prompt and output tokens a second"
    )


async def throughput(client: Client, load: Load, options: argparse.Namespace, findings: Findings) -> None:
    async def seconds_of(each: Load) -> float:
        began = time.perf_counter()
        await each(client, [new_body(BACKGROUND_TOKENS) for _ in range(options.lines)])
        return time.perf_counter() - began

    shares = []
    for _ in range(options.rounds):
        await asyncio.sleep(ARRIVAL_MEMORY_S)  # for so long, steps stay short in case the chat comes back
        background_s = await seconds_of(load)
        shares.append(await seconds_of(plain_requests) / background_s)
    share, rounds = statistics.median(shares), ", ".join(f"{each:.1%}" for each in shares)
    findings.check(
        share >= LEAST_THROUGHPUT,
        f"alone it gets {share:.1%} of the throughput of plain requests, the median of {rounds} "
        f"(at least {LEAST_THROUGHPUT:.0%})",
    )


async def served_tokens(client: Client) -> float:
    await asyncio.sleep(0.5)  # for the replica's next report
    return (await client.scrape()).total("tokens_total")


async def until_full(client: Client, background: asyncio.Future[None]) -> None:
    while (await client.scrape()).total("tenant_slots") < SLOTS:
        await asyncio.wait([background], timeout=0.5)
        if background.done():
            background.result()
            raise RuntimeError("the background work never filled the replica")


async def come_to_rest(client: Client) -> None:
    if not await client.settled():
        raise RuntimeError("the server did not come to rest")


PARTS = {part.__name__: part for part in (latency, throughput)}


async def run(url: str, options: argparse.Namespace) -> Findings:
    findings = Findings()
    async with connect(url) as client:
        await chat(client, 1)
        for name in options.only:
            await PARTS[name](client, LOADS[options.load], options, findings)
        await come_to_rest(client)
        scrape = await client.scrape()
    billed_s, busy_s = scrape.total("device_seconds_total"), scrape.total("busy_seconds_total")
    findings.check(
        abs(billed_s / busy_s - 1) <= MOST_UNACCOUNTED,
        f"the requests' device_seconds add up to {billed_s:.2f} s, of {busy_s:.2f} s that the replica was "
        f"busy (within {MOST_UNACCOUNTED:.0%})",
    )
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--load", choices=LOADS, default="batch", help="how the background work is sent")
    parser.add_argument("--seconds", type=float, default=15, help="of each period, for latency")
    parser.add_argument("--lines", type=int, default=6 * SLOTS, help="of each round, for throughput")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tenants = write_tenants(Path(folder) / "tenants.yaml", {TENANT: {}})
        flags = ["--ctx-size", 2048, "--slots", SLOTS, "--kv-tokens", 16384, "--tenants", tenants]
        flags += ["--stream-interval-ms", 0, "--no-speculation"]  # so that each event is one token
        with Server(options.model, *flags, key=f"key-{ADMIN}") as server:
            return bool(asyncio.run(run(server.url, options)).missed)


if __name__ == "__main__":
    sys.exit(main())
