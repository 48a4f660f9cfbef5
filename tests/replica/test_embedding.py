"""An embedding replica's turns. Time is that of a clock which only the model advances."""

import asyncio
import time
from collections import Counter

import numpy as np
import pytest

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.pooling.inputs import PoolingOptions
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.usage import MeteredShare
from serve_app.replica.embedding import CPU_TURN_TOKENS, EmbeddingReplica
from serve_app.replica.service import EmbeddingRequest
from serve_app.replica.turns import Turns
from tests.accounting.parts import Clock, asynchronous, records, total, until


class Rig:
    """It is also the model. An input is a letter and a number, and takes a second."""

    def __init__(self, folder, **options):
        self.turns, self.now, self.before_turn = [], 0.0, lambda: None
        self.ledger, self.usage_log = Ledger(Clock()), folder / "usage"
        self.replica = EmbeddingReplica(self, "embed", "a", self.ledger, usage_log=self.usage_log, **options)
        self.replica._turns = Turns(lambda: self.now)

    max_tokens = 512

    def count(self, inputs, options):
        if "" in inputs:
            raise InvalidRequest("An input is empty.", "input")
        return 2 * len(inputs)

    def embed(self, inputs, options):
        self.before_turn()
        tokens = self.count(inputs, options)
        self.turns.append(inputs[0][0])
        self.now += len(inputs)
        return np.array([[float(text[1:])] for text in inputs], np.float32), tokens

    def send(self, tenant, inputs, weight=1, **fields):
        fields = {"request_id": inputs[0], "deadline": time.time() + 3600} | fields
        return self.replica.embed(
            EmbeddingRequest(inputs=inputs, share=MeteredShare(tenant, weight), **fields)
        )


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def texts(letter, turns):
    return [f"{letter}{index}" for index in range(32 * turns)]


@asynchronous
async def test_tenants_take_turns_and_are_charged(rig):
    many = texts("a", 3)
    large, _, small = await asyncio.gather(rig.send("a", many), rig.send("a", many), rig.send("b", ["b7"]))
    assert np.frombuffer(b"".join(large.vectors), "<f4").tolist() == list(range(96))
    assert (large.prompt_tokens, small.prompt_tokens, rig.turns.index("b")) == (192, 2, 1)
    with pytest.raises(InvalidRequest):
        await rig.send("b", [""])
    assert Counter(record["tenant"] for record in records(rig.usage_log)) == {"a": 2, "b": 1}
    assert [record["device_seconds"] for record in records(rig.usage_log)] == [1, 96, 96]
    metrics = await rig.ledger.metrics()
    assert total(metrics, "tokens_total", kind="prompt", tenant="a") == 384
    assert total(metrics, "busy_seconds_total") == total(metrics, "device_seconds_total") == rig.now


@asynchronous
async def test_tenants_get_time_by_weight_however_many_requests_they_send(rig):
    light = [rig.send("a", texts("a", 4), priority=-9) for _ in range(10)]
    await asyncio.gather(*light, rig.send("b", texts("b", 40), weight=3))
    assert rig.turns[:40].count("b") == pytest.approx(30, abs=1)


@asynchronous
async def test_priority_orders_a_tenants_requests_and_flex_ones_come_after_all_others(rig):
    await asyncio.gather(
        rig.send("b", texts("f", 2), flex=True, priority=-9),
        rig.send("a", texts("l", 2), priority=1),
        rig.send("a", texts("u", 2), priority=-1),
    )
    assert "".join(rig.turns) == "uullff"


@asynchronous
async def test_small_requests_share_a_turn_and_its_time_and_a_refused_one_harms_no_other(rig):
    first, refused, second, *_ = await asyncio.gather(
        rig.send("a", ["a1"]),
        rig.send("b", ["b2", ""]),
        rig.send("c", ["c3", "c4", "c5"]),
        rig.send("d", ["d6"], options=PoolingOptions(dimensions=1)),
        rig.send("e", ["e7"], flex=True),
        return_exceptions=True,
    )
    assert rig.turns == ["a", "d", "e"] and isinstance(refused, InvalidRequest)
    assert [np.frombuffer(b"".join(each.vectors), "<f4").tolist() for each in (first, second)] == [
        [1],
        [3, 4, 5],
    ]
    assert (first.prompt_tokens, second.prompt_tokens) == (2, 6)
    seconds = {record["tenant"]: record["device_seconds"] for record in records(rig.usage_log)}
    assert seconds["c"] == pytest.approx(3 * seconds["a"], rel=1e-4)


@asynchronous
async def test_a_deterministic_replica_gives_each_request_its_own_turn(tmp_path):
    rig = Rig(tmp_path, deterministic=True)
    await asyncio.gather(rig.send("a", ["a1"]), rig.send("b", ["b2"]))
    assert rig.turns == ["a", "b"]


@asynchronous
async def test_long_inputs_make_no_long_turn(rig):
    await rig.send("a", ["a" + "0" * (3 * CPU_TURN_TOKENS)] * 5)
    assert len(rig.turns) == 5


@asynchronous
async def test_flex_work_is_no_demand_and_ends_at_its_deadline_or_hang_up(rig):
    free = asyncio.Event()
    loop = asyncio.get_running_loop()
    rig.before_turn = lambda: asyncio.run_coroutine_threadsafe(free.wait(), loop).result(60)
    busy = asyncio.ensure_future(rig.send("a", ["a1"]))
    gone = asyncio.ensure_future(rig.send("a", ["g1"], flex=True))
    await until(lambda: rig.replica.flex_requests == 1)
    assert rig.replica.demand(open_calls=2) == 1 / rig.replica.capacity
    with pytest.raises(Overloaded):
        await rig.send("a", ["l1"], flex=True, deadline=time.time() + 0.01)
    gone.cancel()
    await until(lambda: not rig.replica.flex_requests)
    free.set()
    await busy
    ends = {record["request_id"]: record["stop_reason"] for record in records(rig.usage_log)}
    assert (ends, rig.turns) == ({"l1": "timeout", "g1": "cancelled", "a1": "eos"}, ["a"])
