"""Measure a victim's requests beside each row's input, and compare them with those beside a plain flood."""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import yaml

from benchmarks.features import write_adapters
from benchmarks.isolation import batch_rows, ingress_rows, replica_rows
from benchmarks.isolation.load import EMBEDDER, FLOOD, SLOTS, WINDOW, Row, Sender, plain_body
from benchmarks.tenant_load import ADMIN, Findings, allow_many_sockets, connect, write_tenants
from tests.resources import SMOL
from tests.servers import Server

ROWS = {row.name: row for row in (FLOOD, *replica_rows.ROWS, *ingress_rows.ROWS, *batch_rows.ROWS)}
LIMIT = 2
_OPEN_FILES = 1024  # the usual limit, under which the ingress is made to run
_LEAST_REQUESTS = 5


@dataclass(frozen=True, slots=True)
class Measurement:
    first_token_s: float  # the 90th percentile of the victim's requests
    gap_s: float  # the same, of each request's longest gap between two events
    ingress_bytes: int  # the most that was resident
    outcomes: Counter[str]  # of the other tenant's requests


def send_load(name: str, port: int, pipe: Connection) -> None:
    """Runs in a child process until it is killed. Answers each message with the outcomes so far."""

    async def run() -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector, timeout=timeout
        ) as session:
            sender = Sender(session, port, name)
            load = asyncio.ensure_future(ROWS[name].load(sender))
            await asyncio.sleep(0)  # in which it makes its body
            pipe.send("started")
            while await asyncio.to_thread(pipe.recv):
                if load.done():
                    load.result()
                pipe.send(sender.outcomes)

    asyncio.run(run())


@contextlib.asynccontextmanager
async def loaded(row: Row, port: int) -> AsyncIterator[Callable[[], Awaitable[Counter[str]]]]:
    """Gives a function that asks for the sender's outcomes."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=send_load, args=(row.name, port, theirs))
    child.start()
    theirs.close()

    async def outcomes() -> Counter[str]:
        ours.send("outcomes")
        return Counter(await asyncio.to_thread(ours.recv))

    try:
        await asyncio.to_thread(ours.recv)
        yield outcomes
    finally:
        child.kill()
        child.join()


@contextlib.asynccontextmanager
async def resident_sizes(process: psutil.Process) -> AsyncIterator[list[int]]:
    """Gives a list that grows by 20 samples a second."""
    sizes: list[int] = []

    async def sample() -> None:
        while True:
            sizes.append(process.memory_info().rss)
            await asyncio.sleep(0.05)

    sampling = asyncio.ensure_future(sample())
    try:
        yield sizes
    finally:
        sampling.cancel()


async def measure(
    server: Server, row: Row, victim: dict[str, object], options: argparse.Namespace
) -> Measurement:
    """A slowed sender can need long for one request, and each stage of it must be measured.

    So a row goes on until its expected outcome has occurred.
    """
    seconds = options.seconds
    (ingress,) = server.replicas("ingress")
    first_tokens, gaps = [], []
    async with loaded(row, server.port) as read_outcomes, resident_sizes(ingress) as sizes:
        await asyncio.sleep(seconds / 4)
        began = time.monotonic()
        while True:
            await asyncio.sleep(random.uniform(0, 0.1))
            async with connect(server.url) as client:  # a new connection, since getting one is part of it
                answer = await client.post("victim", "/v1/completions", plain_body(128, 12) | victim)
            if "usage" not in answer.final:
                raise RuntimeError(f"beside {row.name}, the victim got {answer.status} {answer.final}")
            first_tokens.append(answer.first_token_s)
            gaps.append(max(later - earlier for earlier, later in pairwise(answer.event_times)))
            if (elapsed_s := time.monotonic() - began) >= seconds and len(gaps) >= _LEAST_REQUESTS:
                outcomes = await read_outcomes()
                if row.expect in outcomes or elapsed_s >= options.longest:
                    break
    async with connect(server.url) as client:
        for batch in (await client.call(row.name, "GET", "/v1/batches"))["data"]:  # they outlive their sender
            if batch["status"] in ("validating", "in_progress"):
                await client.call(row.name, "POST", f"/v1/batches/{batch['id']}/cancel")
        if not await client.settled():
            raise RuntimeError(f"the server did not come to rest after {row.name}")
    return Measurement(np.percentile(first_tokens, 90), np.percentile(gaps, 90), max(sizes), outcomes)


async def run(server: Server, rows: list[Row], options: argparse.Namespace) -> Findings:
    findings = Findings()
    floods: dict[str, Measurement] = {}  # by the victim's further fields
    for row in rows:
        if (fields := json.dumps(row.victim)) not in floods:
            async with connect(server.url) as client:  # the first such request is slow, and must not count
                await client.post("victim", "/v1/completions", plain_body(128, 12) | dict(row.victim))
            flood = floods[fields] = await measure(server, FLOOD, dict(row.victim), options)
            print(
                f"      beside a plain flood, a victim with {fields}: first token "
                f"{flood.first_token_s * 1e3:.0f} ms, gap {flood.gap_s * 1e3:.0f} ms, "
                f"ingress {flood.ingress_bytes / 1e6:.0f} MB"
            )
        flood, beside = floods[fields], await measure(server, row, dict(row.victim), options)
        first, gap = beside.first_token_s / flood.first_token_s, beside.gap_s / flood.gap_s
        findings.check(
            max(first, gap) <= LIMIT and row.expect in beside.outcomes,
            f"{row.name:24} first token {first:5.2f}x  gap {gap:5.2f}x  (limit {LIMIT})  "
            f"ingress {beside.ingress_bytes / 1e6:4.0f} MB  the sender got {dict(beside.outcomes)}"
            + ("" if row.expect in beside.outcomes else f", but no {row.expect}"),
        )
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--embedding-model", help="for the rows that need one, which are otherwise left out")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS)[1:], metavar="NAME")
    parser.add_argument("--seconds", type=float, default=8, help="of measuring for each row, at least")
    parser.add_argument("--longest", type=float, default=120, help="seconds to wait for a row's outcome")
    options = parser.parse_args()
    rows = [ROWS[name] for name in options.only]
    models = [{"model": options.model, "ctx_size": WINDOW, "slots": SLOTS, "kv_tokens": 16384}]
    if options.embedding_model:
        models.append({"model": options.embedding_model, "aliases": [EMBEDDER]})
    elif left_out := [row.name for row in rows if row.needs_embedder]:
        print(f"      left out without --embedding-model: {', '.join(left_out)}")
        rows = [row for row in rows if not row.needs_embedder]
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        entries = {"victim": {}} | {row.name: row.limits for row in ROWS.values()}
        tenants = write_tenants(Path(folder) / "tenants.yaml", entries)
        if any(row.needs_adapters for row in rows):  # with memory for half of them, so that they are evicted
            adapters = yaml.safe_load(write_adapters(options.model, Path(folder)).read_text())
            models[0] |= adapters | {"adapter_memory_mb": 80}
        config = Path(folder) / "config.yaml"
        config.write_text(json.dumps({"models": models}))
        with Server("--config", config, "--tenants", tenants, key=f"key-{ADMIN}") as server:
            server.replicas("ingress")[0].rlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
            findings = asyncio.run(run(server, rows, options))
    return bool(findings.missed)
