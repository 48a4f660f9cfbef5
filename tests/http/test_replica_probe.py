"""`/health` when the ledger lists no replica: a new ledger may not have heard from them yet."""

import asyncio

from serve_app.accounting.ledger import SILENCE_S, Ledger
from serve_app.http import replica_probe
from serve_app.http.monitor import IngressMonitor
from serve_app.http.replica_probe import ReplicaProbe
from serve_app.tenants.access import AccessControl
from tests.accounting.parts import Clock, asynchronous


class Model:
    """Its replica answers `works`, or with None never answers."""

    def __init__(self, works):
        self.works, self.questions = works, 0

    async def ask(self):
        self.questions += 1
        return await asyncio.Future() if self.works is None else self.works


@asynchronous
async def test_a_replica_that_answers_counts_although_the_ledger_has_not_heard_of_it():
    clock = Clock()
    monitor = IngressMonitor(AccessControl(Ledger(clock)), {"chat": ()})
    clock.now += SILENCE_S
    monitor.probe = ReplicaProbe([Model(False).ask])
    assert not (await monitor.health()).ready
    monitor.probe = ReplicaProbe([Model(None).ask, Model(False).ask, Model(True).ask])
    assert (await monitor.health()).ready


@asynchronous
async def test_many_health_checks_share_one_question():
    for works in (True, None):
        model = Model(works)
        probe = ReplicaProbe([model.ask])
        for _ in range(2):
            assert set(await asyncio.gather(*(probe.any_works() for _ in range(50)))) == {bool(works)}
        assert model.questions == 1


@asynchronous
async def test_a_yes_expires(monkeypatch):
    monkeypatch.setattr(replica_probe, "_VALID_S", 0.2)
    model = Model(True)
    probe = ReplicaProbe([model.ask])
    await probe.any_works()
    model.works = False
    await asyncio.sleep(0.25)
    assert not await probe.any_works()
