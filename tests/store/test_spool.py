"""Each request is stored once, whichever process is killed, and while the database or the disk fails."""

import asyncio
import contextlib
import multiprocessing
import os
import resource
import signal
import time
from contextlib import closing
from decimal import Decimal

import pytest

from serve_app.accounting import leftovers, recorder, spool, usage_writer
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.leftovers import LeftoverCollector, collect_after_stop, spool_folder
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.store.usage_reads import Selection, read_totals
from serve_app.accounting.usage_log import UsageLog
from serve_app.accounting.usage_writer import UsageWriter
from serve_app.config.price import Price
from serve_app.replica.generating import GeneratingReplica
from tests.accounting.parts import SteppedEngine, asynchronous, make_request, records, total, until
from tests.store.records import ALWAYS, store, stored, usage

PRICE = Price(prompt=2, output=10)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for module, name in ((recorder, "UPKEEP_S"), (recorder, "COLLECT_S"), (usage_writer, "RETRY_S")):
        monkeypatch.setattr(module, name, 0.02)
    monkeypatch.setattr(usage_writer, "GAP_S", 0)


def spooled(database):
    return b"".join(path.read_bytes() for path in spool.spool_files(spool_folder(database)))


def counted(database):
    with database.transaction(write=False, timeout_s=60) as connection:
        return sum(each.requests for each in read_totals(connection, Selection(*ALWAYS), 1))


async def complete(replica, engine, request_id):
    batches = replica.generate(make_request(request_id, max_tokens=1), stream=False)
    answer = asyncio.ensure_future(anext(batches))
    await until(lambda: engine.open)
    engine.step()
    await answer


@contextlib.contextmanager
def disk_full_at(size_bytes):
    """The kernel cuts short any write past this size, and refuses the next, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def _serve_until_killed(url, moment):
    """Leave one request ended and one open, with three tokens sent."""
    database, engine = Database(url), SteppedEngine()
    write = database.write

    async def write_and_hang(work):
        if moment == "after the commit":
            await write(work, 60)
        writing.set()
        await asyncio.Future()

    database.write, writing = write_and_hang, asyncio.Event()
    replica = GeneratingReplica(engine, "chat", "a", Ledger(), database=database, price=PRICE)
    await complete(replica, engine, "ended")
    batches = replica.generate(make_request("open", max_tokens=9), stream=True)
    first = asyncio.ensure_future(anext(batches))
    await until(lambda: engine.open)
    engine.step(3)
    sent = sum(len(delta.tokens) for delta in await first)
    while sent < 3:
        sent += sum(len(delta.tokens) for delta in await anext(batches))
    await writing.wait()
    await until(lambda: b'"output":3' in spooled(database))
    os.kill(os.getpid(), signal.SIGKILL)


def kill_a_replica(url, moment="before the commit"):
    def run():
        asyncio.run(asyncio.wait_for(_serve_until_killed(url, moment), 60))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("moment", ["before the commit", "after the commit"])
def test_a_killed_replica_loses_and_doubles_nothing(database_url, tmp_path, moment):
    kill_a_replica(database_url, moment)

    for _ in range(2):
        collect_after_stop(database_url, tmp_path / "log")

    with closing(Database(database_url)) as database:
        found = {name: (u.complete, u.output_tokens, u.cost) for name, u in stored(database).items()}
        assert found == {"ended": (True, 1, Decimal("0.00003")), "open": (False, 3, Decimal("0.00005"))}
        assert (counted(database), spooled(database)) == (2, b"")
    assert [(r["request_id"], r["stop_reason"]) for r in records(tmp_path / "log")] == [("open", "error")]


@pytest.mark.parametrize("taken_over", [True, False])
def test_the_log_gets_a_killed_replicas_note_only_if_no_successor_ends_it(tmp_path, monkeypatch, taken_over):
    url = f"sqlite:///{tmp_path}/db"
    kill_a_replica(url)
    with closing(Database(url)) as database:
        collector = LeftoverCollector(database)
        assert list(collector.collect()) == []
        assert stored(database)["open"].output_tokens == 3
        if taken_over:
            store(database, usage("open", output_tokens=9, failovers=1))

        after_deadline = time.time() + 700
        monkeypatch.setattr(leftovers.time, "time", lambda: after_deadline)

        assert [each.request_id for each in collector.collect()] == ([] if taken_over else ["open"])
        assert stored(database)["open"].output_tokens == (9 if taken_over else 3)
        assert (counted(database), spooled(database)) == (2, b"")


@asynchronous
async def test_records_wait_out_a_crash_of_postgresql(postgres, monkeypatch):
    monkeypatch.setattr(usage_writer, "MAX_IN_MEMORY", 3)
    ledger, engine = Ledger(), SteppedEngine()
    with closing(Database(postgres.new_database())) as database:
        database.prepare()
        replica = GeneratingReplica(engine, "chat", "a", ledger, database=database)
        await complete(replica, engine, "before")
        with postgres.down():
            for number in range(12):
                await complete(replica, engine, f"during-{number}")
            await until(lambda: len(spool.spool_files(spool_folder(database))) > 1)  # not all in memory
            while not total(await ledger.metrics(), "usage_write_failures_total", destination="database"):
                await asyncio.sleep(0.02)
        await complete(replica, engine, "after")

        await until(lambda: len(stored(database)) == 14)
        await replica.close()
        list(LeftoverCollector(database).collect())
        assert (counted(database), spooled(database)) == (14, b"")


@asynchronous
async def test_a_commit_whose_answer_is_lost_is_not_counted_twice(database):
    write, failures = database.write, []

    async def lose_the_first_answer(work):
        await write(work, 60)
        if not failures:
            raise DatabaseUnavailable("cut off")

    database.write = lose_the_first_answer
    writer = UsageWriter(database, failures.append)
    writer.add(usage())
    await writer.close()
    assert spooled(database)

    list(LeftoverCollector(database).collect())
    assert (failures, counted(database), spooled(database)) == (["database"], 1, b"")


@asynchronous
async def test_a_living_process_keeps_its_spool_and_a_full_disk_loses_no_record(database):
    failures = []
    writer = UsageWriter(database, failures.append)
    writer.add(usage("r0"))
    with disk_full_at(len(spooled(database)) + 20):
        writer.add(usage("r1"))
    assert (failures, spooled(database).count(b"\n"), spooled(database)[-1:]) == (["spool"], 1, b"\n")

    writer.update_spool()
    assert spooled(database).count(b"\n") == 2
    assert (list(LeftoverCollector(database).collect(all_ended=True)), stored(database)) == ([], {})
    await writer.close()
    assert (sorted(stored(database)), spooled(database)) == (["r0", "r1"], b"")


def test_a_damaged_line_of_the_spool_costs_no_other(database, caplog):
    lines = [spool.record_line(usage("r0")), b"\0\xff\n", b"[]\n", spool.record_line(usage("r1")), b'{"vers']
    spool.SpoolFile(spool_folder(database), b"".join(lines)).abandon()
    list(LeftoverCollector(database).collect())
    assert sorted(stored(database)) == ["r0", "r1"]
    assert caplog.text.count("is damaged") == 3


@asynchronous
async def test_on_a_full_disk_the_log_has_whole_lines_says_so_and_catches_up(tmp_path):
    ledger, engine, log = Ledger(), SteppedEngine(), tmp_path / "log"
    replica = GeneratingReplica(engine, "chat", "a", ledger, usage_log=log)
    await complete(replica, engine, "r0")

    with disk_full_at(log.stat().st_size + 20):
        await complete(replica, engine, "r1")
        await complete(replica, engine, "r2")
        while_full = log.read_text()

    assert while_full.endswith("}\n")
    assert while_full.count("\n") == 1
    await until(lambda: len(records(log)) == 3)
    await replica.close()
    assert [record["request_id"] for record in records(log)] == ["r0", "r1", "r2"]
    assert total(await ledger.metrics(), "usage_write_failures_total", destination="log") >= 2


def test_no_record_is_glued_to_half_a_line_from_before_the_start(tmp_path):
    (tmp_path / "log").write_text('{"version":1,"ti')
    record = usage()
    UsageLog(tmp_path / "log").write(record)
    assert (tmp_path / "log").read_text().splitlines()[1:] == [record.to_json()]
