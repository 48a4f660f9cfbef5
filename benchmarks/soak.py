"""Many requests against a real server on Ray, while its processes are killed and its disk fills.

python -m benchmarks.soak [--requests 100000] [--seed 0] [--faults kill freeze disk tenants hangup]
python -m benchmarks.soak --calm [--requests 20000]

The faults are in `benchmarks.chaos`. This file has the calm soak: bots that talk to themselves through a
small window. No process restarts in it, so it can also show memory that grows, and metrics that drift.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos import faults, run
from benchmarks.tenant_load import ADMIN, Answer, Client, Findings, connect, write_tenants
from tests.servers import Server
from tests.tiny_models import write_tiny_model

WINDOW = 192
SLOTS = 8
KV_TOKENS = 1024  # less than the slots could use, so that requests are preempted too
BOTS = 12
LONGEST_HISTORY = 60  # messages of a bot whose prompts are read through shifts
TENANTS = {
    "plain": {},
    "heavy": {"weight": 3},
    "metered": {"requests_per_minute": 10**6, "tokens_per_minute": 10**9},
    "narrow": {"max_slots": 2},
}
MAX_GROWTH = 0.05
MAX_LOG_BYTES_PER_REQUEST = 500  # 10 MB for 20,000


@dataclass
class Outcomes:
    """What the bots saw."""

    sent: int = 0
    answered: dict[str, tuple[int, int]] = field(default_factory=dict)  # id -> prompt and output tokens
    hung_up: set[str] = field(default_factory=set)
    hung_up_unheard: int = 0  # before any answer, so perhaps before a replica had the request
    failures: list[str] = field(default_factory=list)


async def talk(client: Client, bot: int, turns: Iterator[int], outcomes: Outcomes) -> None:
    """One bot: each answer is its next question."""
    tenant, chance = list(TENANTS)[bot % len(TENANTS)], random.Random(bot)
    history = [{"role": "user", "content": f"Hello, I am {bot}."}]
    for turn in turns:
        body: dict[str, Any] = {
            "messages": [{"role": "system", "content": "Be brief."}, *history],
            "truncation": "shift" if bot % 3 == 0 else "auto",
            "seed": turn,
            "stream": chance.random() < 0.7,
            **chance.choices(
                [
                    {"max_tokens": chance.randint(1, 24)},
                    {"max_tokens": WINDOW, "ignore_eos": True, "n_discard": chance.randint(1, 40)},
                    {"max_tokens": 12, "n": 2},
                    {"max_tokens": 8 * WINDOW, "logit_bias": {"100": 100}},  # a loop, for the guard to end
                ],
                weights=[85, 8, 5, 2],
            )[0],
        }
        answer = await _ask(client, tenant, body, chance, outcomes)
        said = answer.text.encode("ascii", "ignore").decode()[:24].strip() or "Go on."
        kept = history if bot % 3 == 0 and len(history) < LONGEST_HISTORY else history[-10:]
        history = [*kept, {"role": "assistant", "content": said}, {"role": "user", "content": said}]


async def _ask(
    client: Client, tenant: str, body: dict[str, Any], chance: random.Random, outcomes: Outcomes
) -> Answer:
    answer, luck = Answer(), chance.random()
    outcomes.sent += 1
    events = 1 if luck < 0.07 and body["stream"] else 0
    patience = asyncio.timeout(chance.uniform(0, 0.1) if luck > 0.95 else None)
    try:
        async with patience:
            await client.post(tenant, "/v1/chat/completions", body, answer, events=events)
    except Exception as error:
        if not patience.expired():
            outcomes.failures.append(repr(error))
            return answer
    if answer.status not in (200, None) or "error" in answer.final:
        outcomes.failures.append(f"{answer.status}: {answer.final}")
    elif usage := answer.final.get("usage"):
        outcomes.answered[answer.final["id"]] = (usage["prompt_tokens"], usage["completion_tokens"])
    elif not (events or patience.expired()):
        outcomes.failures.append(f"a stream was cut short: {answer.final}")
    elif "id" in answer.final:
        outcomes.hung_up.add(answer.final["id"])
    else:
        outcomes.hung_up_unheard += 1
    return answer


async def soak(
    url: str,
    requests: int,
    read_records: Callable[[], list[dict[str, Any]]],
    findings: Findings,
    between_rounds: Callable[[int], None] = lambda sent: None,
    rounds: int = 1,
) -> None:
    outcomes = Outcomes()
    async with connect(url) as client:
        for index in range(rounds):
            turns = iter(range(requests * index // rounds, requests * (index + 1) // rounds))
            await asyncio.gather(*(talk(client, bot, turns, outcomes) for bot in range(BOTS)))
            between_rounds(outcomes.sent)
        settled = await client.settled()
        scrape = await client.scrape()

    hang_ups = len(outcomes.hung_up) + outcomes.hung_up_unheard
    finding = f"{outcomes.sent} requests, {hang_ups} hang-ups, {len(outcomes.failures)} failed or hung"
    findings.check(not outcomes.failures and hang_ups > 0, " ".join([finding, *outcomes.failures[:3]]))
    findings.check(settled, f"afterwards {scrape.total('kv_blocks', state='used'):.0f} blocks are in use")
    shifts, loops = scrape.total("context_shifts_total"), scrape.total("shift_loops_total")
    preemptions = scrape.total("preemptions_total")
    findings.check(shifts > 0, f"{shifts:.0f} shifts, {loops:.0f} shift loops, {preemptions:.0f} preemptions")

    records = read_records()
    billed = {record["request_id"]: record["tokens"] for record in records}
    missing = (outcomes.answered.keys() | outcomes.hung_up) - billed.keys()
    wrong = [
        name
        for name, tokens in billed.items()
        if outcomes.answered.get(name) not in (None, (tokens["prompt"] + tokens["cached"], tokens["output"]))
    ]
    reasons = Counter(record["stop_reason"] for record in records)
    findings.check(
        len(billed) == len(records) <= outcomes.sent and not (missing or wrong or reasons["error"]),
        f"{len(records)} usage records: {len(records) - len(billed)} repeated, {len(missing)} missing, "
        f"{len(wrong)} unlike the response; {dict(reasons)}",
    )
    recorded = [len(records), *(sum(tokens[kind] for tokens in billed.values()) for kind in _KINDS)]
    counted = [scrape.total("requests_total"), *(scrape.total("tokens_total", kind=kind) for kind in _KINDS)]
    finding = f"requests and prompt, cached and output tokens: {recorded} in records"
    findings.check(recorded == counted, f"{finding}, {list(map(int, counted))} in metrics")


_KINDS = ("prompt", "cached", "output")


def resident_bytes(server: Server) -> dict[str, int]:
    """Of the processes that run our code, and of all together."""
    sizes = {"all": 0}
    for process in [psutil.Process(server.process.pid), *server.descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes["all"] += process.memory_info().rss
    for deployment in ("ingress", "ledger", "model-"):
        sizes[deployment.rstrip("-")] = sum(each.memory_info().rss for each in server.replicas(deployment))
    return sizes


def log_bytes(server: Server) -> int:
    """What the command has printed, and Ray's own log files."""
    arguments = (argument for process in server.descendants() for argument in process.cmdline())
    folder = next(
        each.partition("=")[2] for each in arguments if each.startswith(("--log_dir=", "--log-dir="))
    )
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return len(server.log.encode()) + sum(path.stat().st_size for path in files)


def run_calm(requests: int, chosen_model: str | None, findings: Findings) -> None:
    memory, began = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        model = chosen_model or write_tiny_model(Path(folder) / "tiny", tokenizer=True)
        tenants = write_tenants(Path(folder) / "tenants.yaml", TENANTS)
        flags = ["--ctx-size", WINDOW, "--slots", SLOTS, "--kv-tokens", KV_TOKENS, "--tenants", tenants]
        with Server(model, *flags, key=f"key-{ADMIN}") as server:

            def measure(sent: int) -> None:
                memory.append(resident_bytes(server))
                sizes = ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in memory[-1].items())
                print(f"      {sent} requests after {time.monotonic() - began:.0f} s: {sizes}", flush=True)

            at_start = log_bytes(server)
            asyncio.run(soak(server.url, requests, server.usage_records, findings, measure, rounds=10))
            logged = log_bytes(server) - at_start
    for name, size in memory[-1].items():
        growth = size / memory[0][name] - 1
        findings.check(growth < MAX_GROWTH, f"memory of {name} grew {growth:.1%} after the first tenth")
    limit = MAX_LOG_BYTES_PER_REQUEST * requests
    findings.check(logged < limit, f"logs grew by {logged / 1e6:.2f} MB (limit {limit / 1e6:.2f})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, help="by default 100,000, or 20,000 with --calm")
    parser.add_argument("--model", help="by default a tiny random one")
    parser.add_argument("--calm", action="store_true", help="cause no faults, and watch memory and logs")
    parser.add_argument("--seed", type=int, default=0, help="fixes the requests and the order of the faults")
    parser.add_argument("--faults", nargs="+", choices=faults.FAULTS, default=faults.FAULTS)
    processes = list(faults.PROCESSES)
    parser.add_argument(
        "--processes", nargs="+", choices=processes, default=processes, help="to kill or freeze"
    )
    parser.add_argument(
        "--fault-every", type=int, default=2000, help="requests from a recovery to the next fault"
    )
    parser.add_argument("--keep-log", type=Path, help="a file for the server's log")
    options, findings = parser.parse_args(), Findings()
    if options.requests is not None and options.requests < 100:
        parser.error("--requests must be at least 100")
    if options.calm:
        run_calm(options.requests or 20_000, options.model, findings)
    else:
        if "disk" in options.faults:
            faults.enter_mount_namespace()
        plan = run.Plan(
            options.requests or 100_000,
            options.seed,
            options.faults,
            options.processes,
            options.fault_every,
            options.model,
            options.keep_log,
        )
        run.run(plan, findings)
    return bool(findings.missed)


if __name__ == "__main__":
    sys.exit(main())
