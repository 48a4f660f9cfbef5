import asyncio
import re
from dataclasses import replace

import pytest

from model_runtime.status import SlotStatus
from serve_app.accounting.ledger import SILENCE_S, Ledger
from serve_app.accounting.reports import Increments, IngressState, ReplicaState, Report
from serve_app.http.monitor import Health, IngressMonitor
from serve_app.observability import exposition, metrics
from serve_app.replica.service import Unavailable
from serve_app.tenants.access import AccessControl
from tests.accounting.parts import Clock, FlakyLedger, asynchronous, bearer, tenants_text, total, until
from tests.resources import ROOT


def slot(tenant, state="decode"):
    return SlotStatus(f"id-{tenant}", tenant, state, 64, 10, 1, 0, 0, 11, 0)


BUSY = ReplicaState(
    model="chat",
    replica="a",
    num_slots=4,
    busy_slots=3,
    slots=(slot("acme"), slot("acme", "prefill"), slot("bob")),
    waiting={"bob": 5},
    free_blocks=7,
    cached_blocks=2,
    used_blocks=3,
    output_tokens={"acme": 10, "bob": 20},
)


def report(state=BUSY, number=1, source="a", requests=0):
    increments = Increments(number)
    increments.counts.add(metrics.REQUESTS, ("chat", "acme", "eos"), requests)
    return Report(source, number, increments, state, {})


@pytest.fixture
def control(tmp_path):
    (tmp_path / "t.yaml").write_text(
        tenants_text(acme={}, bob={}, ops={"admin": True}, elsewhere={"models": ["other"]})
    )
    clock = Clock()
    control = AccessControl(FlakyLedger(clock=clock), tenants_file=tmp_path / "t.yaml")
    control.clock, control.ledger = clock, control.breaker._ledger
    yield control
    control.close()


@asynchronous
async def test_series_exist_at_zero_also_after_the_ledger_restarts(control):
    monitor = IngressMonitor(control, {"chat": ()})
    for _ in range(2):
        await monitor.metrics()
        text = await monitor.metrics()
        for name in ("shift_loops_total", "context_shifts_total", "waiting_requests", "queue_seconds_count"):
            assert total(text, name, model="chat", tenant="acme") == 0
        assert total(text, "requests_total", tenant="bob", stop_reason="error") == 0
        assert total(text, "sampler_faults_total", model="chat") == total(text, "replicas", model="chat") == 0
        assert total(text, "shift_loops_total", tenant="elsewhere") is None
        control.ledger.ledger = Ledger()


@pytest.mark.parametrize("leaves", ["politely", "silently"])
@asynchronous
async def test_when_a_replica_goes_its_gauges_vanish_and_counters_stay(leaves):
    clock = Clock()
    ledger = Ledger(clock)
    await ledger.report(report(requests=2))
    await ledger.report(report(replace(BUSY, replica="b"), source="b", requests=3))
    text = await ledger.metrics()
    assert [total(text, "slots", replica="a", state=each) for each in ("idle", "prefill", "decode")] == [
        1,
        1,
        2,
    ]
    assert [total(text, "kv_blocks", replica="a", state=each) for each in ("free", "cached", "used")] == [
        7,
        2,
        3,
    ]
    assert (total(text, "tenant_slots", tenant="acme"), total(text, "waiting_requests", tenant="bob")) == (
        4,
        10,
    )

    if leaves == "politely":
        await ledger.report(report(None, 2))
    else:
        clock.now += SILENCE_S
    await ledger.report(report(replace(BUSY, replica="b"), 2, "b"))
    text = await ledger.metrics()
    assert b'replica="a"' not in text
    assert [total(text, name) for name in ("replicas", "tenant_slots", "requests_total")] == [1, 3, 5]


@asynchronous
async def test_a_report_that_is_repeated_or_overtaken_changes_nothing():
    ledger = Ledger()
    for each in (
        report(requests=1),
        report(None, 2, requests=1),
        report(requests=1),
        report(None, 2, requests=1),
    ):
        await ledger.report(each)
    text = await ledger.metrics()
    assert (total(text, "requests_total"), total(text, "slots")) == (2, None)


@asynchronous
async def test_histograms_are_cumulative_and_labels_are_escaped():
    ledger, odd = Ledger(), 'a"b\\c\nd\re'
    for number, values in enumerate([(0, 1, 2), (1000,)], start=1):
        sent = report(None, number)
        for value in values:
            sent.increments.counts.observe(metrics.SHIFTS_PER_REQUEST, (odd, "acme"), value)
        sent.increments.counts.observe(metrics.SHIFTS_PER_REQUEST, ("chat", f"t{number}"), 7)
        await ledger.report(sent)
        text = await ledger.metrics()
    bounds = ("0.0", "1.0", "4.0", "256.0", "+Inf")
    assert [total(text, "shifts_per_request_bucket", tenant="acme", le=le) for le in bounds] == [
        1,
        2,
        3,
        3,
        4,
    ]
    assert total(text, "shifts_per_request_sum", model=odd) == 1003
    assert total(text, "shifts_per_request_sum", model="chat") == 14


@asynchronous
async def test_a_large_scrape_yields_often_and_rewrites_only_what_changed(monkeypatch):
    ledger = Ledger()
    await ledger.report(report(IngressState(True, {"chat": tuple(f"t{index}" for index in range(1000))})))
    scrape, turns = asyncio.create_task(ledger.metrics()), 0
    while not scrape.done():
        turns += 1
        await asyncio.sleep(0)
    lines = scrape.result().count(b"\n")
    assert lines > 20_000 and lines / turns < 300

    written, write = [], exposition._fill
    monkeypatch.setattr(exposition, "_fill", lambda *given: written.append(given[2:]) or write(*given))
    await ledger.report(report(None, source="b", requests=1))
    assert (await ledger.metrics()).count(b"\n") == lines + 1
    assert written == [(("chat", "acme", "eos"), [1])]


@asynchronous
async def test_a_rejection_takes_no_label_from_the_request(control):
    monitor = IngressMonitor(control, {"chat": ()})
    monitor.record_rejection("chat", "acme", "token_quota")
    monitor.record_rejection("whatever was sent", None, "unauthorized")
    monitor.record_failover("chat")
    text = await monitor.metrics()
    assert total(text, "rejected_requests_total", model="chat", tenant="acme", reason="token_quota") == 1
    assert (
        total(text, "rejected_requests_total", reason="unauthorized") == total(text, "failovers_total") == 1
    )
    assert b"whatever" not in text


@asynchronous
async def test_a_tenant_sees_only_its_own_slots(control):
    monitor = IngressMonitor(control, {"chat": ()})
    await control.ledger.report(report())
    (seen,) = await monitor.replicas(control.authenticate(bearer("acme")))
    assert len(seen.slots) == 2 and "bob" not in repr(seen)
    assert await monitor.replicas(control.authenticate(bearer("ops"))) == [BUSY]
    assert await monitor.replicas(control.authenticate(bearer("elsewhere"))) == []


@asynchronous
async def test_health_follows_the_replicas_and_not_the_ledger(control):
    monitor = IngressMonitor(control, {"chat": ()})
    assert await monitor.health() == Health(False, 0, 0)
    await control.ledger.report(report())
    assert await monitor.health() == Health(True, 1, 3)

    control.ledger.state = "refusing"
    assert (await monitor.health()).ready
    with pytest.raises(Unavailable):
        await monitor.metrics()
    control.ledger.ledger, control.ledger.state = Ledger(control.clock), "up"
    await until(lambda: control.breaker.up)
    assert (await monitor.health()).ready  # the new ledger has not heard from the replica yet

    control.clock.now += SILENCE_S
    assert not (await monitor.health()).ready
    assert (await IngressMonitor(control, {"chat": ()}, scales_to_zero=True).health()).ready


def test_the_manual_lists_exactly_the_metrics():
    rows = re.findall(r"^\| `(\w+)` \| ([a-z]+) \|([^|]*)\|", (ROOT / "docs/metrics.md").read_text(), re.M)
    listed = {name: (kind, tuple(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows}
    assert listed == {metric.name: (metric.kind, metric.labels) for metric in metrics.METRICS}
