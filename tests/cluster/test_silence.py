"""The limit on a replica's silence, with our router over a stand-in for the rest of Ray."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve.request_router import RequestRouter

from model_runtime.request import Delta, Finish
from serve_app.cluster import handles
from serve_app.cluster.router import PrefixRouter
from serve_app.config.server import ModelConfig
from tests.cluster.requests import make_request

SILENCE_S = 0.2
LAST = [Delta(0, finish=Finish(reason="eos"))]


class Handle:
    """Each routing takes the next (seconds until there is a replica, its name) from `routings`."""

    def __init__(self, monkeypatch, *routings):
        self.routings, self.distrusted, self.failovers = list(routings), [], 0
        monkeypatch.setattr(handles, "SILENCE_S", SILENCE_S)
        monkeypatch.setattr(RequestRouter, "_choose_replica_for_request", self._choose)
        self._router = object.__new__(PrefixRouter)
        self._router.on_replica_actor_unavailable = self.distrusted.append

    async def _choose(self):
        wait_s, name = self.routings.pop(0)
        await asyncio.sleep(wait_s)
        return SimpleNamespace(replica_id=name)

    def options(self, **options):
        return self

    def remote(self, *arguments, prefix_keys):
        messages = self._messages(asyncio.create_task(self._route()), LAST if arguments else 64)
        return SimpleNamespace(__anext__=messages.__anext__, cancel=lambda: None)

    async def _route(self):
        while (name := (await self._router._choose_replica_for_request()).replica_id) == "dead":
            pass
        return name

    @staticmethod
    async def _messages(routed, result):
        name = await routed
        if name == "freezes":
            yield None
        if name != "healthy":
            await asyncio.Future()
        yield result

    def record_failover(self, model):
        self.failovers += 1

    def ask(self, kind):
        async def call():
            model = handles.RemoteModel(self, ModelConfig(model="m"), self)
            if kind == "window":
                assert await model.window() == 64
            else:
                batches = model.generate(make_request(), stream=kind == "stream")
                assert [batch async for batch in batches if batch] == [LAST]

        asyncio.run(asyncio.wait_for(call(), 50 * SILENCE_S))


@pytest.mark.parametrize(
    ("kind", "replica"),
    [("stream", "frozen"), ("whole", "frozen"), ("window", "frozen"), ("whole", "freezes")],
)
def test_a_call_leaves_a_silent_replica_even_before_its_first_message(monkeypatch, kind, replica):
    handle = Handle(monkeypatch, (0, replica), (0, "healthy"))
    handle.ask(kind)
    assert (handle.failovers, handle.distrusted) == (1, [replica])


@pytest.mark.parametrize("before", [[], [(0, "dead")]])
def test_waiting_for_a_replica_to_start_is_no_silence(monkeypatch, before):
    handle = Handle(monkeypatch, *before, (2.5 * SILENCE_S, "healthy"))
    handle.ask("stream")
    assert (handle.failovers, handle.distrusted) == (0, [])
