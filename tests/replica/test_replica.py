import asyncio
import time
from dataclasses import replace

import pytest

from model_runtime.errors import EngineStopped, InvalidRequest, Overloaded
from model_runtime.request import Delta, Resume, Share
from model_runtime.settings import Settings
from model_runtime.status import TenantWork
from serve_app.accounting.buckets import Quota
from serve_app.accounting.ledger import SILENCE_S
from serve_app.accounting.usage import MeteredShare, UsageCounter
from serve_app.http.monitor import IngressMonitor
from serve_app.replica.generating import GeneratingReplica
from serve_app.replica.service import Unavailable
from serve_app.replica.streams import Flusher
from serve_app.tenants.access import AccessControl
from tests.accounting.parts import (
    Clock,
    FlakyLedger,
    SteppedEngine,
    asynchronous,
    make_request,
    records,
    total,
    until,
)

METERED = MeteredShare("acme")
QUOTA = Quota(tokens_per_minute=1000)


class Rig:
    """Replicas around one ledger whose clock stands still, so that its buckets show what was charged."""

    def __init__(self, folder):
        self.clock = Clock()
        self.ledger = FlakyLedger(clock=self.clock)
        self.usage_log = folder / "usage.jsonl"

    async def replica(self, name="a", **options):
        await self.ledger.ledger.admit("acme", QUOTA)
        engine = SteppedEngine()
        return engine, GeneratingReplica(
            engine, "chat", name, self.ledger, usage_log=self.usage_log, **options
        )

    async def charged(self):
        return (await self.ledger.ledger.admit("acme", QUOTA)).spent_tokens

    async def reaches(self, name, value, **labels):
        while total(await self.ledger.ledger.metrics(), name, **labels) != value:
            await asyncio.sleep(0.02)

    def records(self):
        return records(self.usage_log)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


class Reader:
    """Reads a request as the ingress would."""

    def __init__(self, service, request, stream=True, **options):
        self.batches, self.counter = [], UsageCounter()
        self.task = asyncio.create_task(self._read(service.generate(request, stream=stream, **options)))

    async def _read(self, batches):
        async for batch in batches:
            self.batches.append(batch)
            self.counter.add(batch)

    @property
    def texts(self):
        return ["".join(delta.text for delta in batch) for batch in self.batches if batch]


async def run(engine, service, request, **options):
    reader = Reader(service, request, **options)
    await until(lambda: engine.open)
    engine.step(request.max_tokens)
    await reader.task
    return reader


@asynchronous
async def test_the_first_token_goes_at_once_and_the_rest_is_coalesced(rig):
    engine, service = await rig.replica(stream_interval_ms=3_600_000)
    reader = Reader(service, make_request())
    await until(lambda: engine.open)
    engine.step()
    await until(lambda: reader.texts == ["1 "])
    for _ in range(4):
        engine.step()
        await asyncio.sleep(0.01)
    await reader.task
    assert reader.texts == ["1 ", "2 3 4 5 "]
    (last,) = reader.batches[-1]
    assert (last.tokens, last.finish.reason, last.finish.replica) == ((2, 3, 4, 5), "max_tokens", "a")


@pytest.mark.parametrize("interval_ms", [0, 5])
@asynchronous
async def test_no_token_is_stranded_when_the_engine_pauses(rig, interval_ms):
    engine, service = await rig.replica(stream_interval_ms=interval_ms)
    reader = Reader(service, make_request(max_tokens=99))
    await until(lambda: engine.open)
    for count, pause_s in enumerate([0, 0, 0.03, 0, 0.005, 0.03], start=1):
        await asyncio.sleep(pause_s)
        await asyncio.to_thread(engine.step)
        await until(lambda count=count: reader.counter.output_tokens == count)


@asynchronous
async def test_the_engine_does_not_wake_the_loop_for_each_token(rig, monkeypatch):
    engine, service = await rig.replica(stream_interval_ms=3_600_000)
    readers = [Reader(service, make_request(f"r{index}", max_tokens=50)) for index in range(16)]
    await until(lambda: len(engine.open) == 16)
    loop, wakes = asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args: wakes.append(wake(*args)))
    for _ in range(50):
        engine.step()
        await asyncio.sleep(0.001)
    await asyncio.gather(*(reader.task for reader in readers))
    assert len(wakes) == 2  # for the first tokens, and for the ends
    assert sum(reader.counter.output_tokens for reader in readers) == 800


@asynchronous
async def test_a_racing_engine_thread_loses_and_reorders_nothing(rig):
    engine, service = await rig.replica(stream_interval_ms=1)
    readers = [Reader(service, make_request(f"r{i}", max_tokens=400 + 50 * i, n=2)) for i in range(8)]
    await until(lambda: len(engine.open) == 16)
    await asyncio.to_thread(lambda: [(engine.step(), time.sleep(0)) for _ in range(750)])
    for index, reader in enumerate(readers):
        await reader.task
        for choice in (0, 1):
            deltas = [delta for batch in reader.batches for delta in batch if delta.choice == choice]
            assert [token for delta in deltas for token in delta.tokens] == list(range(1, 401 + 50 * index))
            assert [bool(delta.finish) for delta in deltas] == [False] * (len(deltas) - 1) + [True]


@asynchronous
async def test_a_whole_response_is_one_batch_and_a_waiting_stream_an_empty_one(rig):
    engine, service = await rig.replica(stream_interval_ms=0)
    whole, stream = Reader(service, make_request("w"), stream=False), Reader(service, make_request("s"))
    await until(lambda: stream.batches == [[]])
    for _ in range(5):
        engine.step()
        await asyncio.sleep(0.01)
    await whole.task
    assert [[delta.text for delta in batch] for batch in whole.batches] == [["1 2 3 4 5 "]]


@pytest.mark.parametrize(
    ("refusal", "seen"),
    [
        (InvalidRequest("no"), InvalidRequest),
        (Overloaded("tenant"), Overloaded),
        (EngineStopped(), Unavailable),
    ],
)
@asynchronous
async def test_a_refusal_comes_before_any_batch_and_holds_nothing(rig, refusal, seen):
    engine, service = await rig.replica()
    engine.refusal, share = refusal, Share("acme", max_slots=1)
    with pytest.raises(seen):
        await anext(service.generate(make_request(share=share), stream=False))
    assert rig.records() == []
    engine.refusal = None
    await run(engine, service, make_request(share=share))


@asynchronous
async def test_a_slow_refusal_also_comes_before_any_batch(rig):
    def compile_and_refuse(request, sink):
        time.sleep(0.4)
        raise InvalidRequest("no")

    engine, service = await rig.replica()
    engine.submit = compile_and_refuse
    request = make_request(share=Share("acme", max_slots=1), settings=Settings(dry_multiplier=1))
    with pytest.raises(InvalidRequest):
        await anext(service.generate(request, stream=True))


@pytest.mark.parametrize("reason", ["max_tokens", "cancelled", "timeout"])
@asynchronous
async def test_a_stream_that_waited_for_its_slot_quota_also_waits_for_room(rig, reason):
    engine, service = await rig.replica()
    share, deadline = Share("acme", max_slots=1), time.time() + (1.5 if reason == "timeout" else 600)
    Reader(service, make_request("running", share=share))
    await until(lambda: engine.open)
    reader = Reader(service, make_request(share=share, deadline=deadline))
    await until(lambda: reader.batches or reader.task.done())
    engine.refusal = Overloaded("replica")
    engine.step(5)
    await asyncio.sleep(0.3)
    if reason == "cancelled":
        reader.task.cancel()
    elif reason == "max_tokens":
        engine.refusal = None
    await until(lambda: engine.step() or len(rig.records()) == 2)
    assert rig.records()[1]["stop_reason"] == reason


@pytest.mark.parametrize("stream", [True, False])
@asynchronous
async def test_a_request_leaves_one_record_and_its_charge_precedes_its_end(rig, stream, caplog):
    caplog.set_level("INFO", "slotwise.usage")
    engine, service = await rig.replica()
    await run(engine, service, make_request(share=METERED, n=3, key_name="ci\n"), stream=stream)
    assert await rig.charged() == 10 + 3 * 5
    (record,) = rig.records()
    assert record | {"time": 0, "duration_s": 0} == {
        "version": 1,
        "time": 0,
        "request_id": "r",
        "tenant": "acme",
        "client_request_id": None,
        "key_name": "ci\n",
        "key_id": None,
        "user": None,
        "cost": None,
        "device_seconds": 0,
        "complete": True,
        "model": "chat",
        "adapter": None,
        "tokens": {"prompt": 10, "cached": 0, "output": 15},
        "stop_reason": "max_tokens",
        "shifts": 0,
        "failovers": 0,
        "replica": "a",
        "duration_s": 0,
    }
    assert [
        message for message in caplog.messages if "acme" in message
    ] == rig.usage_log.read_text().splitlines()


@pytest.mark.parametrize("stream", [True, False])
@asynchronous
async def test_a_hang_up_is_charged_for_the_work_done(rig, stream):
    engine, service = await rig.replica()
    reader = Reader(service, make_request(share=METERED, max_tokens=99), stream=stream)
    await until(lambda: engine.open)
    engine.step(3)
    await until(lambda: not stream or reader.texts)
    engine.step(4)  # never sent
    reader.task.cancel()
    await rig.reaches("requests_total", 1, stop_reason="cancelled")
    assert not engine.open and await rig.charged() == 10 + 7
    assert [record["tokens"] for record in rig.records()] == [{"prompt": 10, "cached": 0, "output": 7}]


@pytest.mark.parametrize(("computed", "cached"), [(0, 0), (4, 2)])
@asynchronous
async def test_a_prompt_that_was_not_finished_is_charged_in_part(rig, computed, cached):
    engine, service = await rig.replica()
    reader = Reader(service, make_request(share=METERED))
    await until(lambda: engine.open)
    engine.end(engine.open[0], "timeout", cached_tokens=cached, work=TenantWork(computed, cached))
    await reader.task
    assert rig.records()[0]["tokens"] == {"prompt": computed, "cached": cached, "output": 0}
    assert await rig.charged() == computed


@asynchronous
async def test_a_failover_is_charged_and_recorded_once(rig):
    (dying, first), (engine, second) = await rig.replica("a"), await rig.replica("b")
    request = make_request(share=METERED, n=2, max_tokens=9)
    reader = Reader(first, request)
    await until(lambda: dying.open)
    dying.step(2)
    dying.end(dying.open[0], "eos")
    dying.step()
    await until(lambda: reader.counter.output_tokens == 5)
    dying.step()  # lost with the replica
    dying.close()
    with pytest.raises(Unavailable):
        await reader.task
    await first.close()
    assert rig.records() == []

    reader.counter.failovers += 1
    await run(engine, second, replace(request, resume=(Resume(1, (1, 2, 3)),)), earlier=reader.counter)
    (record,) = rig.records()
    assert (record["tokens"]["prompt"], record["tokens"]["output"], record["failovers"]) == (10, 2 + 9, 1)
    assert await rig.charged() == 10 + 2 + 9


@asynchronous
async def test_the_ingress_records_a_request_that_no_replica_finished(rig):
    await rig.replica()
    monitor = IngressMonitor(AccessControl(rig.ledger), {"chat": ()}, usage_log=rig.usage_log)
    monitor.record_abandoned("chat", make_request(), UsageCounter(failovers=2, tokens={0: 4}), "error")
    assert total(await monitor.metrics(), "requests_total", stop_reason="error") == 1
    (record,) = rig.records()
    assert (record["tokens"]["output"], record["stop_reason"], record["replica"]) == (4, "error", None)
    assert await rig.charged() == 10  # the output was charged as it was sent


@pytest.mark.parametrize("state", ["refusing", "hanging", "mute"])
@asynchronous
async def test_serving_goes_on_without_the_ledger_which_then_gets_each_count_once(rig, state, impatient):
    engine, service = await rig.replica()
    rig.ledger.state = state
    for index in range(5):
        await run(engine, service, make_request(f"r{index}", share=MeteredShare("acme", max_slots=1)))
    assert len(rig.records()) == 5
    rig.ledger.state = "up"
    await rig.reaches("requests_total", 5)
    await service.close()
    text = await rig.ledger.metrics()
    assert (total(text, "requests_total"), total(text, "tokens_total", kind="output")) == (5, 25)
    assert await rig.charged() == 5 * 15


@asynchronous
async def test_a_slot_quota_holds_across_replicas_and_starves_none(rig, monkeypatch):
    monkeypatch.setattr("serve_app.replica.generating._LEASE_POLL_S", 0.01)
    (one, first), (two, second) = await rig.replica("a"), await rig.replica("b")
    share, readers = Share("acme", max_slots=3), []
    for index, service in enumerate([first] * 3 + [second] * 2 + [first] * 5):
        readers.append(Reader(service, make_request(f"r{index}", share=share, max_tokens=1)))
        if index in (4, 9):
            await rig.reaches("waiting_requests", index - 2)
        await until(lambda index=index: len(one.open) == min(index + 1, 3))
    other = Reader(second, make_request("other", share=Share("bob"), max_tokens=1))
    await until(lambda: two.open)
    two.step()
    await other.task

    for index in range(10):
        await until(lambda index=index: len(one.open) + len(two.open) == min(3, 10 - index))
        await asyncio.sleep(0.03)
        running = {
            choice.request.request_id: (engine, choice) for engine in (one, two) for choice in engine.open
        }
        assert set(running) == {f"r{later}" for later in range(index, min(index + 3, 10))}
        engine, choice = running[f"r{index}"]
        engine.end(choice, "eos")
    await asyncio.gather(*(reader.task for reader in readers))


@asynchronous
async def test_the_slots_of_a_dead_replica_come_free(rig):
    (one, first), (two, second) = await rig.replica("a"), await rig.replica("b")
    share = Share("acme", max_slots=2)
    Reader(first, make_request("held", share=share, n=5))
    await until(lambda: one.open)
    first._reporter._task.cancel()  # as silent as a killed process
    Reader(second, make_request("next", share=share))
    await rig.reaches("waiting_requests", 1)
    assert not two.open
    rig.clock.now += SILENCE_S
    await until(lambda: two.open)


@asynchronous
async def test_waiting_for_a_slot_quota_is_bounded_and_ends(rig, monkeypatch):
    monkeypatch.setattr("serve_app.accounting.leases.MAX_WAITING_PER_TENANT", 2)
    engine, service = await rig.replica()
    share = Share("acme", max_slots=1)
    Reader(service, make_request("running", share=share))
    await until(lambda: engine.open)
    late = Reader(service, make_request("late", share=share, deadline=time.time() + 0.3))
    gone = Reader(service, make_request("gone", share=share))
    with pytest.raises(Overloaded):
        await Reader(service, make_request("refused", share=share)).task
    gone.task.cancel()
    await late.task
    await until(lambda: len(rig.records()) == 2)
    ends = {
        record["request_id"]: (record["stop_reason"], sum(record["tokens"].values()))
        for record in rig.records()
    }
    assert ends == {"gone": ("cancelled", 0), "late": ("timeout", 0)}
    assert late.counter.finishes[0].queue_s > 0


@asynchronous
async def test_a_usage_log_can_be_rotated_and_its_failure_fails_no_request(rig, caplog):
    engine, service = await rig.replica()
    await run(engine, service, make_request("old"))
    rig.usage_log.rename(rig.usage_log.with_suffix(".1"))
    await run(engine, service, make_request("new"))
    assert [record["request_id"] for record in rig.records()] == ["new"]
    rig.usage_log.unlink()
    rig.usage_log.mkdir()
    assert (await run(engine, service, make_request())).counter.output_tokens == 5
    assert "Usage records reach only the log" in caplog.text


@pytest.mark.parametrize(("streams", "wait_s"), [(1, 200), (3, 600), (6, 1000), (8, 2000)])
@asynchronous
async def test_the_fewer_streams_there_are_the_sooner_each_gets_its_tokens(monkeypatch, streams, wait_s):
    flusher, waits = Flusher(1000), []
    outboxes = [flusher.open(1, stream=True) for _ in range(streams)]
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda delay, _: waits.append(delay))
    outboxes[0].put(Delta(0, tokens=(1,)))
    await outboxes[0].due.wait()
    assert waits == [pytest.approx(wait_s)]
