"""Send the load in rounds while faults strike. After each round the server must come to rest."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.chaos import audit
from benchmarks.chaos.faults import REPLICAS, Chaos, Supervisor, small_disk
from benchmarks.chaos.load import NARROW_SLOTS, WINDOW, Load, make_cases, tenants
from benchmarks.tenant_load import ADMIN, Findings, connect, write_tenants
from tests.servers import Server
from tests.tiny_models import write_tiny_model

CLIENTS = 48
CASES = 200
ROUND_REQUESTS = 10_000
SLOTS = 8
KV_TOKENS = 384  # less than the slots could use, so that requests are preempted too
_REST_S = 120


@dataclass(frozen=True, slots=True)
class Plan:
    requests: int
    seed: int
    faults: Sequence[str]
    processes: Sequence[str]
    requests_between_faults: int
    model: str | None
    keep_log: Path | None


def run(plan: Plan, findings: Findings) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk = folder / "disk"
        disk.mkdir()
        if "disk" in plan.faults:
            stack.enter_context(small_disk(disk, 48 * 2**20 + 2500 * plan.requests))
        model = plan.model or write_tiny_model(folder / "tiny", tokenizer=True)
        quotas = tenants(plan.requests)
        tenants_file = write_tenants(folder / "tenants.yaml", quotas)
        usage_log, database = disk / "usage.jsonl", disk / "usage.sqlite"
        flags = [
            *("--replicas", REPLICAS, "--ctx-size", WINDOW, "--slots", SLOTS, "--kv-tokens", KV_TOKENS),
            *("--tenants", tenants_file, "--usage-log", usage_log, "--database", f"sqlite:///{database}"),
        ]
        env = {"SLOTWISE_STATE_DIR": str(disk / "state")}
        supervisor = Supervisor(lambda port: Server(model, *flags, key=f"key-{ADMIN}", env=env, port=port))
        chaos = Chaos(supervisor, plan.seed, plan.faults, plan.processes, disk, tenants_file)
        load = Load(plan.seed, make_cases(plan.seed, CASES))
        try:
            asyncio.run(_rounds(plan, supervisor, chaos, load, findings))
        finally:
            supervisor.stop()  # which also stores what killed processes have left in the spool
            if plan.keep_log:
                plan.keep_log.write_text("".join(supervisor.logs))
        audit.check_endings(load.outcomes, chaos.history, findings)
        records = audit.deduplicated(audit.read_records(supervisor.logs, usage_log, findings))
        audit.check_records(load.outcomes, records, findings)
        audit.check_database(database, records, quotas, findings)


async def _rounds(plan: Plan, supervisor: Supervisor, chaos: Chaos, load: Load, findings: Findings) -> None:
    url, began = supervisor.server.url, time.monotonic()

    def progress(news: str) -> None:
        print(f"      {time.monotonic() - began:4.0f} s, {len(load.outcomes):6} requests: {news}", flush=True)

    async def send(numbers: range) -> None:
        shared = iter(numbers)
        async with connect(url) as client:
            await asyncio.gather(
                *(load.run(client, shared, hang_ups="hangup" in plan.faults) for _ in range(CLIENTS))
            )

    async def strike(sending: asyncio.Task[None]) -> None:
        while chaos.deck:
            due = len(load.outcomes) + plan.requests_between_faults
            while len(load.outcomes) < due and not sending.done():
                await asyncio.sleep(0.05)
            if sending.done():
                return
            fault = await asyncio.to_thread(chaos.strike)
            progress(
                f"{fault.kind} {fault.target}, whole again after {fault.ended_at - fault.began_at:.0f} s"
            )

    async with connect(url) as client:
        await load.learn_texts(client)
    # A first stretch without faults starts the pools, whose threads would otherwise look like a leak.
    calm = min(plan.requests // 10, 1000)
    starts = [0, *range(calm, plan.requests, ROUND_REQUESTS), plan.requests]
    samples, restless = [], []
    for start, end in pairwise(starts):
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(send(range(start, end)))
            if start:
                group.create_task(strike(sending))
        if not await _comes_to_rest(url):
            restless.append(end)
        await asyncio.sleep(1)  # for the server to close the clients' connections
        samples.append(audit.count_resources(supervisor))
        progress("NOT at rest" if end in restless else "at rest")
    finding = (
        f"no block, slot or lease was held after {len(samples) - len(restless)} of {len(samples)} rounds"
    )
    findings.check(not restless, finding)
    audit.check_resources(samples, findings)
    findings.check(bool(chaos.history) == bool(chaos.deck), f"{len(chaos.history)} faults struck")


async def _comes_to_rest(url: str) -> bool:
    """The gauges return to zero, and a request that needs all of its tenant's leases gets them."""
    body = {"prompt": "a", "max_tokens": 1, "n": NARROW_SLOTS}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_REST_S), connect(url) as client:
            return (
                await client.settled()
                and (await client.post("narrow", "/v1/completions", body)).status == 200
            )
    return False
