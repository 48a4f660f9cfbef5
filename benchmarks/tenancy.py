"""What tenants do to each other, on a real server on Ray with 1,000 tenants.

python -m benchmarks.tenancy [--only cost budgets flood weights scrape crowd] [--model ID]
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.soak import resident_bytes
from benchmarks.tenant_load import ADMIN, Answer, Client, Findings, allow_many_sockets, connect, write_tenants
from benchmarks.workloads import WORKLOADS
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT
from model_runtime.startup.host import allowed_cores
from tests.resources import SMOL
from tests.servers import Server

SLOTS = 16
KV_TOKENS = 16384
CROWD = [f"t{index}" for index in range(1000)]
NEVER_REACHED = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9}
TENANTS = {
    "quiet": {},
    "flood": {},
    "one": {"weight": 1},
    "three": {"weight": 3},
    "limited": NEVER_REACHED | {"max_slots": SLOTS},
    "budgeted": {"tokens_per_day": 10**12, "tokens_per_month": 10**12, "spend_per_month": 10**9},
    **dict.fromkeys(CROWD, NEVER_REACHED),
}
_random = random.Random(0)


@dataclass
class Bench:
    server: Server
    client: Client
    findings: Findings
    seconds: float
    pairs: int
    active: list[str]  # the part of the crowd that sends requests

    async def complete(self, tenant: str, prompt: int, output: int, answer: Answer | None = None) -> Answer:
        """Random token ids, so that neither the cache nor speculation helps."""
        body = {
            "prompt": [_random.randrange(10, 380) for _ in range(prompt)],
            "max_tokens": output,
            "stream": True,
            "ignore_eos": True,
            "temperature": 0.8,
            "top_k": 40,
            "top_p": 0.95,
        }
        return await self.client.post(tenant, "/v1/completions", body, answer)

    async def must_complete(self, tenant: str, prompt: int, output: int) -> Answer:
        return completed(await self.complete(tenant, prompt, output), tenant, output)

    @contextlib.asynccontextmanager
    async def busy(self, tenant: str, streams: int, prompt: int, output: int) -> AsyncIterator[None]:
        """Keep that many requests of `tenant` open."""

        async def repeat() -> None:
            await self.must_complete(
                tenant, prompt, _random.randint(1, output)
            )  # out of step with the others
            while True:
                await self.must_complete(tenant, prompt, output)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(repeat()) for _ in range(streams)]
            yield
            for task in tasks:
                task.cancel()


def completed(answer: Answer, tenant: str, output: int) -> Answer:
    if answer.final.get("usage", {}).get("completion_tokens") != output:
        raise RuntimeError(f"a request of {tenant} failed: {answer.status} {answer.final}")
    return answer


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


async def flood(bench: Bench) -> None:
    """A tenant that sends one prompt after another takes over half the replica, and then waits its turn."""

    async def first_tokens(seconds: float, pause_s: float = 0.0) -> list[float]:
        times, end = [], time.monotonic() + seconds
        while time.monotonic() < end or len(times) < 20:
            await asyncio.sleep(pause_s + _random.uniform(0, 0.1))
            times.append((await bench.must_complete("quiet", 128, 2)).first_token_s)
        return times

    alone = await first_tokens(bench.seconds / 3)
    async with bench.busy("flood", 10 * SLOTS, 128, 128):
        await asyncio.sleep(bench.seconds / 4)
        for how, pause_s in ("within its share", 2 * statistics.median(alone)), ("without pauses", 0.0):
            beside = await first_tokens(bench.seconds, pause_s)
            ratio = p95(beside) / p95(alone)
            bench.findings.check(
                ratio <= 1.6,
                f"time to first token at p95, {how}: {p95(alone) * 1e3:.0f} ms alone, "
                f"{p95(beside) * 1e3:.0f} ms beside {10 * SLOTS} streams of another tenant "
                f"({len(beside)} requests): {ratio:.2f}x (limit 1.6)",
            )


async def weights(bench: Bench) -> None:
    async with bench.busy("one", 2 * SLOTS, 8, 64), bench.busy("three", 2 * SLOTS, 8, 64):
        await asyncio.sleep(bench.seconds / 4)
        before = await bench.client.scrape()
        await asyncio.sleep(bench.seconds)
        after = await bench.client.scrape()
    one, three = (
        after.total("tokens_total", tenant=tenant, kind="output")
        - before.total("tokens_total", tenant=tenant, kind="output")
        for tenant in ("one", "three")
    )
    finding = f"weights 1 and 3 got {one:.0f} and {three:.0f} output tokens: {three / one:.2f} (2.7 to 3.3)"
    bench.findings.check(abs(three / one / 3 - 1) <= 0.1, finding)


async def scrape(bench: Bench) -> None:
    """Slowest after every tenant has been active, since unchanged series keep their text."""

    async def timed() -> tuple[float, float, int]:
        began = time.perf_counter()
        lines = (await bench.client.scrape()).text.count(b"\n")
        return began, time.perf_counter(), lines

    for start in range(0, len(bench.active), 100):
        await asyncio.gather(*(bench.must_complete(name, 1, 2) for name in bench.active[start : start + 100]))
    stream = Answer()
    streaming = asyncio.create_task(bench.complete("quiet", 8, 30_000, stream))
    while len(stream.event_times) < 40 and not streaming.done():
        await asyncio.sleep(0.1)
    began, ended, lines = await timed()
    again = await timed()
    await asyncio.sleep(0.5)
    streaming.cancel()
    bench.findings.check(
        ended - began < 1,
        f"a scrape of {lines} lines, beside a stream: {ended - began:.2f} s with {len(bench.active)} tenants "
        f"active since the last (limit 1), {again[1] - again[0]:.2f} s with none",
    )
    gaps = list(pairwise(stream.event_times))
    usual = max(end - start for start, end in gaps if end < began)
    during = max(end - start for start, end in gaps if end >= began)
    finding = f"the stream's longest pause: {usual * 1e3:.0f} ms before, {during * 1e3:.0f} ms during"
    bench.findings.check(during < usual + 0.1, f"{finding} (limit 100 ms more)")


async def crowd(bench: Bench) -> None:
    tasks: list[asyncio.Task[Answer]] = []

    async def open_streams(tenants: list[str]) -> Counter[Any]:
        """All at once, and too long to end. Gives their statuses."""
        answers = [Answer() for _ in tenants]
        opened = [
            asyncio.create_task(bench.complete(tenant, 8, 30_000, answer))
            for tenant, answer in zip(tenants, answers, strict=True)
        ]
        tasks.extend(opened)
        while any(
            answer.status is None and not task.done() for answer, task in zip(answers, opened, strict=True)
        ):
            await asyncio.sleep(0.1)
        return Counter(
            each.status if each.status == 200 or "Retry-After" in each.headers else "failed"
            for each in answers
        )

    async def hang_up() -> bool:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        tasks.clear()
        cut = [end for end in ends if isinstance(end, Exception) or "error" in getattr(end, "final", {})]
        refused = [end for end in cut if getattr(end, "status", None) in (429, 503)]
        return len(cut) == len(refused) and await bench.client.settled()

    # The pool takes its memory as blocks are first used, which would look like a leak.
    await asyncio.gather(*(bench.must_complete("quiet", 512, 1) for _ in range(KV_TOKENS // 512 + 1)))
    check = bench.findings.check
    sizes = [resident_bytes(bench.server)["all"]]
    for half in (bench.active[::2], bench.active[1::2]):
        statuses = await open_streams(half)
        sizes.append(resident_bytes(bench.server)["all"])
        check(statuses == {200: len(half)}, f"{len(half)} streams of as many tenants: {dict(statuses)}")
        check(await hang_up(), "none was cut, and after their hang-up all gauges are back at zero")
    finding = "memory: {:.0f} MB before, {:.0f} MB with those open, {:.0f} MB with the next (limit 5% more)"
    check(sizes[2] < 1.05 * sizes[1], finding.format(*(size / 1e6 for size in sizes)))

    async def overflow(burst: list[str], more: list[str]) -> Counter[Any]:
        """A burst, and then single requests until one is refused.

        A burst alone may meet no refusal: on a slow machine, a stream that has waited 10 s for a replica
        begins, and then waits for room.
        """
        statuses = await open_streams(burst)
        for tenant in more:
            statuses += (last := await open_streams([tenant]))
            if 200 not in last:
                break
        return statuses

    statuses = await overflow(["flood"] * (MAX_WAITING_PER_TENANT + SLOTS + 10), ["flood"] * 100)
    check(set(statuses) == {200, 429}, f"one tenant overflows its queue: {dict(statuses)}")
    statuses = await overflow(CROWD[: MAX_WAITING - MAX_WAITING_PER_TENANT + 20], CROWD[-100:])
    check(set(statuses) == {200, 503}, f"many more overflow the replica: {dict(statuses)}")
    waiting = (await bench.client.scrape()).total("waiting_requests")
    check(waiting <= MAX_WAITING + SLOTS, f"{waiting:.0f} wait (limit {MAX_WAITING}, and the preempted)")
    check(await hang_up(), "none was cut, and after their hang-up all gauges are back at zero")


async def cost(bench: Bench) -> None:
    await _cost_of(bench, "limited", "all three quotas", limit=0.03)


async def budgets(bench: Bench) -> None:
    await _cost_of(bench, "budgeted", "all three budgets", limit=0.02)


async def _cost_of(bench: Bench, limited: str, what: str, limit: float) -> None:
    """The workload "sixteen", for a tenant with no limits and for the tenant `limited`.

    Both do the same requests, in turns. The machine's speed changes by more than the limit from one run to
    the next, so the second figure counts each run's time in seconds that the kernels' threads got to run.
    """
    (replica,) = bench.server.replicas("model")

    async def run(tenant: str, bodies: list[dict[str, Any]]) -> tuple[float, float]:
        before, began = thread_seconds(replica), time.perf_counter()
        sent = (bench.client.post(tenant, "/v1/completions", body | {"stream": True}) for body in bodies)
        answers = await asyncio.gather(*sent)
        wall_s = time.perf_counter() - began
        for answer, body in zip(answers, bodies, strict=True):
            completed(answer, tenant, body["max_tokens"])
        used = sorted((thread_seconds(replica) - before).values())
        return wall_s, wall_s / sum(used[-allowed_cores() :])

    losses = []
    for pair in range(bench.pairs):
        bodies = WORKLOADS["sixteen"].bodies(pair)
        order = ("quiet", limited) if pair % 2 else (limited, "quiet")
        runs = {tenant: await run(tenant, bodies) for tenant in order}
        losses.append(np.log(runs[limited]) - np.log(runs["quiet"]))
    means, errors = np.mean(losses, 0), np.std(losses, 0, ddof=1) / np.sqrt(bench.pairs)
    for how, mean, error in zip(("by the clock", "by the kernels' time"), means, errors, strict=True):
        finding = f'{what} cost "sixteen" {mean:.1%} {how}, with a standard error of {error:.1%}'
        bench.findings.check(mean < limit, f"{finding} (limit {limit:.0%})")


def thread_seconds(process: psutil.Process) -> Counter[int]:
    return Counter({thread.id: thread.user_time + thread.system_time for thread in process.threads()})


PARTS: dict[str, Callable[[Bench], Awaitable[None]]] = {
    part.__name__: part for part in (cost, budgets, flood, weights, scrape, crowd)
}


async def run(server: Server, parts: list[str], seconds: float, pairs: int, active: int) -> Findings:
    async with connect(server.url) as client:
        bench = Bench(server, client, Findings(), seconds, pairs, CROWD[:active])
        await bench.must_complete("quiet", 128, 16)
        for name in parts:
            await PARTS[name](bench)
            if not await client.settled():
                raise RuntimeError(f"the server did not come to rest after {name}")
        return bench.findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=12, help="of measuring, for flood and for weights")
    parser.add_argument("--pairs", type=int, default=40, help="of runs, for cost and for budgets")
    parser.add_argument("--active", type=int, default=len(CROWD), help="tenants, for scrape and for crowd")
    options = parser.parse_args()
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        tenants = write_tenants(Path(folder) / "tenants.yaml", TENANTS)
        flags = ["--ctx-size", 2048, "--slots", SLOTS, "--kv-tokens", KV_TOKENS, "--tenants", tenants]
        with Server(options.model, *flags, key=f"key-{ADMIN}") as server:
            findings = asyncio.run(run(server, options.only, options.seconds, options.pairs, options.active))
    return bool(findings.missed)


if __name__ == "__main__":
    sys.exit(main())
