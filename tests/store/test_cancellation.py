"""A task that is cancelled just as its wait ends still stops, so that no shutdown hangs on it.

Each test cancels at every turn of the event loop between the end of the wait and the task's waking.
"""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from serve_app.accounting import usage_writer
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.recorder import UsageRecorder
from serve_app.accounting.reporter import Reporter
from serve_app.accounting.store.usage_writes import store_records
from serve_app.batches import runner
from tests.accounting.parts import asynchronous, pass_turns, until
from tests.store.records import stored, usage

TURNS = range(6)


class HeldWork:
    """Work for one of the database's threads, which ends when the test says so."""

    def __init__(self, work):
        self._work, self.begun, self._released = work, False, threading.Event()

    def __call__(self, *args, **kwargs):
        self.begun = True
        self._released.wait(60)
        return self._work(*args, **kwargs)

    async def end(self):
        await until(lambda: self.begun)
        self._released.set()
        time.sleep(0.05)  # the loop stands still, so it learns of the commit on its next turn


@pytest.mark.parametrize("fails", [False, True])
@asynchronous
async def test_a_caller_of_the_database_is_cancelled_even_if_the_answer_has_come(database, fails):
    cancelled = []
    for turns in TURNS:
        work = HeldWork(lambda _: {}["missing"] if fails else None)
        caller = asyncio.ensure_future(database.write(work))
        await work.end()
        await pass_turns(turns)
        if caller.cancel():
            await asyncio.wait([caller])
            cancelled.append(caller.cancelled())
    assert cancelled and all(cancelled)


@asynchronous
async def test_a_recorder_that_closes_as_a_commit_returns_stops_and_keeps_the_record(database, monkeypatch):
    for turns in TURNS:
        work = HeldWork(store_records)
        monkeypatch.setattr(usage_writer, "store_records", work)
        recorder = UsageRecorder(Reporter(LedgerCircuitBreaker(Ledger()), None), None, database, {})
        recorder.start()
        recorder.record(usage(f"r{turns}"))
        await work.end()
        await pass_turns(turns)
        await recorder.close()
    assert sorted(stored(database)) == [f"r{turns}" for turns in TURNS]


@asynchronous
async def test_an_ingress_that_closes_as_a_batch_arrives_stops(database, monkeypatch):
    monkeypatch.setattr(runner, "POLL_S", 600)
    for turns in TURNS:
        app, looked = SimpleNamespace(batches_changed=asyncio.Event()), asyncio.Event()
        batches = runner.BatchRunner(app, database.turns, [])

        async def look(looked=looked):
            looked.set()

        batches._claim = look
        batches.start()
        await looked.wait()
        await pass_turns(3)
        app.batches_changed.set()
        await pass_turns(turns)
        await batches.close()
        assert all(task.cancelled() for task in batches._tasks)
