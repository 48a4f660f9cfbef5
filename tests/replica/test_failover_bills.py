"""What a prompt costs when its request moves between real engines."""

from contextlib import aclosing
from dataclasses import replace

import pytest

from model_runtime.engine.engine import Engine
from model_runtime.request import Resume
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.usage import UsageCounter
from serve_app.replica.generating import GeneratingReplica
from tests.accounting.parts import asynchronous, records
from tests.engine.fakes import fake_core, noise
from tests.engine.rig import make_request


async def last_finish(service, request, **options):
    return [batch async for batch in service.generate(request, stream=False, **options)][-1][-1].finish


@pytest.mark.parametrize("warm", ["first", "second"])
@asynchronous
async def test_a_prompt_is_billed_as_the_first_replica_read_it(tmp_path, warm):
    services = {
        name: GeneratingReplica(Engine(fake_core()), "chat", name, Ledger(), usage_log=tmp_path / name)
        for name in ("first", "second")
    }
    request = make_request(noise(70, 1), 128, max_tokens=10**6)
    short = replace(request, max_tokens=1)
    try:
        await last_finish(services[warm], short)
        cached = (await last_finish(services[warm], short)).cached_tokens
        assert cached > 0
        cached = cached if warm == "first" else 0

        async with aclosing(services["first"].generate(request, stream=True)) as batches:
            while not (batch := await anext(batches)):
                pass
        received, (delta,) = UsageCounter(failovers=1), batch
        received.add(batch)
        assert received.usage(request, "chat", cut_short="error").cached_tokens == cached

        resume = Resume(0, delta.tokens, None, len(delta.text))
        rest = replace(request, resume=(resume,), max_tokens=len(delta.tokens) + 2)
        finish = await last_finish(services["second"], rest, earlier=received)
    finally:
        for service in services.values():
            await service.close()
    tokens = records(tmp_path / "second")[-1]["tokens"]
    assert (tokens["prompt"], tokens["cached"], finish.cached_tokens) == (70 - cached, cached, cached)
