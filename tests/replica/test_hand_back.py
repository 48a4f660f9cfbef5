"""Queued requests that leave a real engine for another replica, and a request that arrives twice."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from model_runtime.engine.engine import Engine
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.usage import UsageCounter
from serve_app.replica import submitted
from serve_app.replica.generating import GeneratingReplica
from serve_app.replica.service import HandedBack
from tests.accounting.parts import asynchronous, records, until
from tests.engine.fakes import fake_core, noise
from tests.engine.rig import make_request


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(submitted, "MOVABLE_AFTER_S", 0)
    return tmp_path / "usage"


def request(name, max_tokens):
    return replace(make_request(noise(8, 1), 128, max_tokens=max_tokens), request_id=name)


async def read(service, request, **options):
    return [batch async for batch in service.generate(request, stream=True, **options)][-1][-1].finish


@asynchronous
async def test_the_newest_queued_requests_are_handed_back_without_a_record(log):
    engine = Engine(fake_core(slots=1))
    service = GeneratingReplica(engine, "chat", "a", Ledger(), usage_log=log)
    try:
        async with aclosing(service.generate(request("running", 10**9), stream=True)) as running:
            while not await anext(running):
                pass
            old, new = (asyncio.create_task(read(service, request(name, 2))) for name in ("old", "new"))
            await until(lambda: len(service.queued()) == 2)
            service.hand_back(1)
            with pytest.raises(HandedBack):
                await new
            assert [job.request.request_id for job in service.queued()] == ["old"]
        assert (await old).reason == "max_tokens"
        assert not engine.status().waiting
    finally:
        await service.close()
    assert {record["request_id"] for record in records(log)} == {"running", "old"}


@asynchronous
async def test_cancelling_an_abandoned_attempt_spares_the_new_one(log):
    service = GeneratingReplica(Engine(fake_core()), "chat", "a", Ledger(), usage_log=log)
    try:
        async with aclosing(service.generate(request("twice", 10**9), stream=True)) as abandoned:
            await anext(abandoned)
            again = asyncio.create_task(
                read(service, request("twice", 50), earlier=UsageCounter(failovers=1))
            )
            await anext(abandoned)
        assert (await again).reason == "max_tokens"
    finally:
        await service.close()
    ends = [(record["failovers"], record["stop_reason"]) for record in records(log)]
    assert ends == [(0, "cancelled"), (1, "max_tokens")]
