"""Check what the clients saw against the usage records, the database and the server's resources."""

import contextlib
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.chaos.faults import PROCESSES, Fault, Supervisor
from benchmarks.chaos.load import Outcome
from benchmarks.tenant_load import Findings

Record = dict[str, Any]
# Pools start their threads and connections as they are needed.
MAX_GROWTH = {"threads": 16, "sockets": 8, "files": 16}
_KINDS = ("prompt", "cached", "output")


def _some(items: Iterable[object]) -> str:
    """The count, and the first few."""
    items = list(items)
    return f"{len(items)} {items[:3]}" if items else "0"


def check_endings(outcomes: Sequence[Outcome], faults: Sequence[Fault], findings: Findings) -> None:
    endings = Counter(outcome.ending for outcome in outcomes)
    findings.check(endings["answered"] > len(outcomes) / 2, f"{len(outcomes)} requests: {dict(endings)}")
    wrong = [outcome.user for outcome in outcomes if not outcome.text_is_right]
    findings.check(not wrong, f"texts unlike their seed's: {_some(wrong)}")
    unexplained = [
        (each.user, each.tenant, each.ending) for each in outcomes if not _is_explained(each, faults)
    ]
    findings.check(not unexplained, f"endings that no fault or quota explains: {_some(unexplained)}")


def _is_explained(outcome: Outcome, faults: Sequence[Fault]) -> bool:
    """No request is poisoned, so few errors are right."""
    ending, tenant = outcome.ending, outcome.tenant
    if ending in ("answered", "hung up"):
        return True
    if ending == "budget" or "insufficient_quota" in ending:
        return tenant == "capped"
    if ending.startswith("429"):
        return tenant == "throttled"
    during = [
        fault for fault in faults if fault.began_at <= outcome.ended_at and outcome.sent_at <= fault.ended_at
    ]
    if ending == "disconnected":
        return any(fault.breaks_connections for fault in during)
    if ending.startswith("401"):
        return any(tenant in fault.keyless for fault in during)
    if "budget cannot be checked" in ending:
        return bool(during) and tenant in ("capped", "funded")
    return False


def read_records(logs: Iterable[str], usage_log: Path, findings: Findings) -> list[Record]:
    """Those of the server's log and of the file together, since a full disk keeps some from the file."""
    text = usage_log.read_text()
    records, broken = [], [] if text.endswith("\n") else ["the last"]
    for line in text.splitlines():
        try:
            records.append(json.loads(line))
        except ValueError:
            broken.append(line)
    findings.check(not broken, f"{len(records)} lines in the usage log; not whole: {_some(broken)}")
    logged = (line for log in logs for line in log.splitlines() if line.startswith('{"version"'))
    return records + list(map(json.loads, logged))


def deduplicated(records: Iterable[Record]) -> dict[str, Record]:
    """By request id. Of several records, the one with most failovers stands, and then a complete one."""
    ranked = sorted(records, key=lambda record: (record["failovers"], record["complete"]))
    return {record["request_id"]: record for record in ranked}


def check_records(outcomes: Sequence[Outcome], records: Mapping[str, Record], findings: Findings) -> None:
    by_user = defaultdict(list)
    for record in records.values():
        by_user[record["user"]].append(record)
    problems = defaultdict(list)
    for outcome in outcomes:
        own = by_user[outcome.user]
        if len(own) > 1:
            problems["repeated"].append(outcome.user)
        elif outcome.accepted and not own:
            problems["missing"].append((outcome.user, outcome.ending))
        elif own and outcome.ending[0].isdecimal():
            problems["of a refused request"].append((outcome.user, outcome.ending))
        elif own and outcome.tokens:
            prompt, cached, output = (own[0]["tokens"][kind] for kind in _KINDS)
            # A budget can end a request before its prompt is read.
            if (output, own[0]["tenant"]) != (outcome.tokens[1], outcome.tenant) or (
                output and prompt + cached != outcome.tokens[0]
            ):
                problems["unlike the response"].append((outcome.tokens, own[0]))
    reasons = Counter(record["stop_reason"] for record in records.values())
    moved = sum(record["failovers"] > 0 for record in records.values())
    found = ", ".join(f"{problem}: {_some(cases)}" for problem, cases in problems.items())
    findings.check(
        not problems,
        f"{len(records)} usage records, {moved} after a failover, {dict(reasons)}; {found or 'one each'}",
    )


def check_database(
    path: Path, records: Mapping[str, Record], tenants: Mapping[str, Mapping[str, Any]], findings: Findings
) -> None:
    amounts = "prompt_tokens, cached_tokens, output_tokens"
    sums = "sum(prompt_tokens), sum(cached_tokens), sum(output_tokens)"
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute(f"select request_id, failovers, {amounts} from usage_records").fetchall()
        summed = database.execute(f"select count(*), {sums} from usage_records").fetchone()
        totals = database.execute(f"select sum(requests), {sums} from usage_by_day").fetchone()
        by_month = database.execute(
            "select tenant, sum(prompt_tokens + output_tokens) from usage_by_day "
            "group by tenant, substr(day, 1, 7)"
        ).fetchall()
    logged = {
        (name, record["failovers"], *(record["tokens"][kind] for kind in _KINDS))
        for name, record in records.items()
    }
    findings.check(
        set(rows) == logged and len(rows) == len(logged),
        f"{len(rows)} rows in the database; only there: {_some(set(rows) - logged)}, "
        f"only in the log: {_some(logged - set(rows))}",
    )
    findings.check(summed == totals, f"requests and tokens: {summed} in rows, {totals} in daily totals")
    for tenant, used in by_month:
        if limit := tenants.get(tenant, {}).get("tokens_per_month"):
            findings.check(used <= limit, f"{tenant} used {used} tokens of its budget of {limit}")


def count_resources(supervisor: Supervisor) -> dict[tuple[str, str], int]:
    """The most that any process of each role holds. Call it while no client is connected."""
    counts: dict[tuple[str, str], int] = {}
    for role in PROCESSES:
        for process in supervisor.processes(role):
            sockets = len(process.net_connections("all"))
            held = {
                "threads": process.num_threads(),
                "sockets": sockets,
                "files": process.num_fds() - sockets,
            }
            for name, count in held.items():
                counts[role, name] = max(counts.get((role, name), 0), count)
    return counts


def check_resources(samples: Sequence[Mapping[tuple[str, str], int]], findings: Findings) -> None:
    """Each later sample against the first."""
    for name, limit in MAX_GROWTH.items():
        growth = {
            role: max(sample[role, name] for sample in samples) - samples[0][role, name] for role in PROCESSES
        }
        findings.check(
            max(growth.values()) <= limit, f"most growth of {name} at rest (limit {limit}): {growth}"
        )
