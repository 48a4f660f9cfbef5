"""A tenant's debt of tokens never passes one prompt with its output, against a real ledger."""

import asyncio
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from model_runtime.request import Delta, Finish
from serve_app.accounting.buckets import Quota
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker
from serve_app.generation.deltas import submit
from serve_app.generation.gated import embed_gated, gated
from serve_app.replica.service import EmbeddingRequest, Embeddings
from serve_app.tenants import token_gate
from serve_app.tenants.access import RequestDenied
from serve_app.tenants.caller import Caller
from serve_app.tenants.file import Tenant
from serve_app.tenants.token_gate import TokenGate
from tests.accounting.parts import FlakyLedger, asynchronous, make_request, pass_turns

LIMIT = 100
CALLER = Caller("t", None, Tenant(tokens_per_minute=LIMIT))


class Rig:
    """A model that charges after its work, as replicas do. Time passes only in `while_time_passes`."""

    def __init__(self):
        self.now, self.most_spent, self.ids = 0.0, 0.0, []
        self.ledger = FlakyLedger(clock=lambda: self.now)
        self.bucket = self.ledger.ledger._buckets["t"]
        self.bucket.set_quota(Quota(tokens_per_minute=LIMIT), 0)
        self.gate = TokenGate(LedgerCircuitBreaker(self.ledger), lambda: self.now)
        self._chance = random.Random(1)

    async def work(self, request_id, tokens):
        self.ids.append(request_id)
        await pass_turns(self._chance.randrange(20))
        self.bucket.charge(tokens, self.now)
        self.most_spent = max(self.most_spent, self.bucket.spent_tokens(self.now))

    async def generate(self, request, *, stream):
        await self.work(request.request_id, len(request.prompt) + request.max_tokens)
        yield [Delta(0, finish=Finish(reason="max_tokens", output_tokens=request.max_tokens))]

    async def embed(self, request):
        tokens = sum(map(len, request.inputs))
        await self.work(request.request_id, tokens)
        return Embeddings([bytes(entry) for entry in request.inputs], tokens)

    async def complete(self, num_prompts, timeout_s=600, settings=(("max_tokens", 5),), **fields):
        """Each prompt costs 15 tokens. Gives their stop reasons."""
        deadline = time.time() + timeout_s
        requests = [make_request(f"r-{index}", deadline=deadline, **fields) for index in range(num_prompts)]
        target = SimpleNamespace(model=SimpleNamespace(service=self))
        request = SimpleNamespace(caller=CALLER, target=target, settings=dict(settings))
        plan = SimpleNamespace(requests=requests, settings=replace(requests[0].settings, ignore_eos=False))
        batches = submit(
            await gated(self.gate, request, plan), requests, lambda _: asyncio.sleep(0), stream=False
        )
        return [delta.finish.reason async for batch in batches for delta in batch]

    async def while_time_passes(self, work):
        task = asyncio.ensure_future(work)
        while not task.done():
            await asyncio.sleep(0.001)
            self.now += 10
        return task.result()


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(token_gate, "_FRESH_S", 0.001)
    return Rig()


@pytest.mark.parametrize("ledger", ["up", "refusing"])
@asynchronous
async def test_further_prompts_wait_for_the_bucket_in_their_order(rig, ledger):
    rig.ledger.state = ledger
    assert await rig.while_time_passes(rig.complete(60)) == ["max_tokens"] * 60
    assert rig.ids == [f"r-{index}" for index in range(60)]
    assert LIMIT - 15 < rig.most_spent < LIMIT + 15


@asynchronous
async def test_a_request_that_cannot_end_in_time_is_refused_before_any_work(rig):
    with pytest.raises(RequestDenied, match="200 prompts may take 3000 tokens") as caught:
        await rig.complete(200)
    assert (caught.value.status, caught.value.headers["x-should-retry"], rig.ids) == (429, "false", [])


@asynchronous
async def test_prompts_that_still_wait_at_the_deadline_time_out(rig):
    reasons = await rig.complete(10, timeout_s=1, settings=())  # the prompts alone would fit
    assert reasons == ["max_tokens"] * 7 + ["timeout"] * 3


@asynchronous
async def test_a_burst_of_requests_overdraws_no_more_than_one_request_does(rig):
    results = await asyncio.gather(*(rig.complete(1) for _ in range(200)), return_exceptions=True)
    assert results.count(["max_tokens"]) == 7 and rig.most_spent == 105
    assert sum(isinstance(result, RequestDenied) for result in results) == 193


@asynchronous
async def test_queued_flex_work_and_cancelled_prompts_hold_nothing_back(rig):
    await rig.gate.reserve(CALLER, [1000], begun=False, flex=True)
    for turns in range(12):
        task = asyncio.ensure_future(rig.complete(1, max_tokens=1000))
        rig.work = lambda *_: asyncio.Event().wait()
        await pass_turns(turns)
        task.cancel()
        await asyncio.wait([task])
    del rig.work
    assert await rig.complete(7) == ["max_tokens"] * 7


@asynchronous
async def test_embedding_inputs_go_in_parts_only_if_they_must(rig):
    def embed(inputs):
        request = EmbeddingRequest(request_id="e", inputs=inputs, share=CALLER.share, deadline=0)
        return embed_gated(rig.gate, CALLER, rig, request, 600)

    inputs = [[index] * 10 for index in range(200)]
    with pytest.raises(RequestDenied):
        await embed(inputs)
    await embed(inputs[:3])
    result = await rig.while_time_passes(embed(inputs[:50]))
    assert result == Embeddings([bytes(entry) for entry in inputs[:50]], 500)
    assert rig.ids[:3] == ["e", "e-0", "e-1"] and rig.most_spent < LIMIT + 10
