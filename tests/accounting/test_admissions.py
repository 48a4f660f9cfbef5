import asyncio

import pytest

from serve_app.accounting.admissions import AdmissionBatcher
from serve_app.accounting.buckets import Quota
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown
from serve_app.accounting.ledger import Ledger
from tests.accounting.parts import asynchronous, until


class SlowLedger:
    """Each call waits until the test ends it."""

    def __init__(self):
        self.ledger, self.calls = Ledger(clock=lambda: 0.0), []
        self.admissions = AdmissionBatcher(self.send)

    async def send(self, admissions):
        gate = asyncio.Future()
        self.calls.append(([tenant for tenant, _ in admissions], gate))
        await gate
        return await self.ledger.admit_all(admissions)

    def ask(self, tenant):
        return asyncio.create_task(self.admissions.admit(tenant, Quota(requests_per_minute=2)))

    async def call(self, number):
        await until(lambda: len(self.calls) > number)
        return self.calls[number]


@asynchronous
async def test_a_burst_shares_one_call_and_each_gets_its_own_verdict(monkeypatch):
    monkeypatch.setattr(LedgerCircuitBreaker, "max_wait_s", 600)
    far = SlowLedger()
    asked = [far.ask("a")]
    _, first = await far.call(0)
    asked += map(far.ask, "aba")
    gone = far.ask("c")
    await asyncio.sleep(0)
    gone.cancel()
    first.set_result(None)
    tenants, second = await far.call(1)
    second.set_result(None)
    assert tenants == ["a", "b", "a"]
    assert [decision.exceeded for decision in await asyncio.gather(*asked)] == [None, None, None, "requests"]


@pytest.mark.parametrize("fault", ["fails", "is cancelled", "hangs"])
@asynchronous
async def test_a_bad_call_fails_only_its_own_admissions(monkeypatch, fault):
    monkeypatch.setattr(LedgerCircuitBreaker, "max_wait_s", 0.2 if fault == "hangs" else 600)
    far = SlowLedger()
    unlucky = far.ask("a")
    _, first = await far.call(0)
    monkeypatch.setattr(LedgerCircuitBreaker, "max_wait_s", 600)
    later = far.ask("b")
    if fault == "fails":
        first.set_exception(ConnectionError())
    elif fault == "is cancelled":
        first.cancel()
    with pytest.raises(LedgerDown):
        await unlucky
    (await far.call(1))[1].set_result(None)
    assert (await later).exceeded is None
