"""What counts as a replica's silence, with our router over a stand-in for the rest of Ray.

No test waits for a clock: each takes the watch's ticks itself.
"""

import asyncio
import time
from types import SimpleNamespace

import pytest
from ray.serve.request_router import RequestRouter

from model_runtime.errors import Overloaded
from model_runtime.request import Delta, Finish
from serve_app.cluster import failover, handles, silence
from serve_app.cluster.router import PrefixRouter
from serve_app.cluster.silence import SILENT_TICKS
from serve_app.config.server import ModelConfig
from tests.accounting.parts import pass_turns
from tests.cluster.requests import make_request

LAST = [Delta(0, finish=Finish(reason="eos"))]


async def settle():
    await pass_turns(30)


class Call:
    """The test routes it, and then sends its messages; `...` ends them."""

    def __init__(self, router, arguments):
        self.arguments, self.replica, self.messages = arguments, asyncio.Future(), asyncio.Queue()
        self._routed = asyncio.create_task(router._choose_replica_for_request(self))

    def route(self, name):
        self.replica.set_result(SimpleNamespace(replica_id=SimpleNamespace(unique_id=name)))

    def send(self, *messages):
        for message in messages:
            self.messages.put_nowait(message)

    async def __anext__(self):
        await self._routed
        if (message := await self.messages.get()) is ...:
            raise StopAsyncIteration
        return message

    def cancel(self):
        self._routed.cancel()


class Handle:
    routed_at_once = None

    def __init__(self):
        self.calls, self.distrusted, self.failovers = [], set(), 0
        self._router = object.__new__(PrefixRouter)
        self._router.distrust, self._router.answering = self.distrusted.add, list
        self.model = handles.RemoteModel(self, ModelConfig(model="m"), self)

    def options(self, **options):
        return self

    def remote(self, *arguments, prefix_keys, edition):
        self.calls.append(Call(self._router, arguments))
        if self.routed_at_once:
            self.calls[-1].route(self.routed_at_once)
        return self.calls[-1]

    def record_failover(self, model):
        self.failovers += 1

    async def ask(self, replica, *, stream=True, **changes):
        """The task that reads a new request's batches, and its call."""

        async def read():
            return [batch async for batch in self.model.generate(make_request(**changes), stream=stream)]

        reader = asyncio.create_task(read())
        await settle()
        if replica:
            self.calls[-1].route(replica)
        await settle()
        return reader, self.calls[-1]

    async def tick(self, count):
        for _ in range(count):
            self.model._silence.tick()
            await settle()


@pytest.fixture
def run(monkeypatch):
    async def choose(router, call):
        return await call.replica

    monkeypatch.setattr(RequestRouter, "_choose_replica_for_request", choose)
    monkeypatch.setattr(silence, "TICK_S", 3600)
    monkeypatch.setattr(failover, "RETRY_DELAY_S", 0)
    return lambda scenario: asyncio.run(asyncio.wait_for(scenario(Handle()), 120))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("said", [[], [None]])
def test_a_call_leaves_a_silent_replica_even_before_its_first_message(run, stream, said):
    async def scenario(handle):
        reader, call = await handle.ask("frozen", stream=stream)
        call.send(*said)
        await settle()
        await handle.tick(SILENT_TICKS)
        assert len(handle.calls) == 1
        await handle.tick(1)
        handle.calls[1].route("healthy")
        handle.calls[1].send(LAST, ...)
        assert await reader == [LAST]
        assert (handle.failovers, handle.distrusted) == (1, {"frozen"})

    run(scenario)


def test_a_call_may_wait_long_for_its_turn_at_a_replica_that_answers_others(run):
    async def scenario(handle):
        (_, served), (reader, waiting) = await handle.ask("busy"), await handle.ask("busy")
        await handle.ask("frozen")
        for _ in range(4):
            served.send(None)
            await settle()
            await handle.tick(SILENT_TICKS - 1)
        waiting.send(LAST, ...)
        assert await reader == [LAST]
        assert (handle.failovers, handle.distrusted) == (1, {"frozen"})

    run(scenario)


def test_a_call_that_is_stuck_by_itself_ends_after_its_deadline(run):
    async def scenario(handle):
        abandoned = []
        handle.record_abandoned = lambda *arguments: abandoned.append(arguments[-1])
        _, served = await handle.ask("busy")
        reader, stuck = await handle.ask("busy", deadline=time.time() - 1)
        stuck.send(None)
        for _ in range(2):
            served.send(None)
            await settle()
            await handle.tick(SILENT_TICKS - 1)
        assert (await reader)[-1][0].finish.reason == "timeout"
        assert (abandoned, handle.distrusted) == (["timeout"], set())

    run(scenario)


def test_waiting_for_a_replica_to_start_is_no_silence(run):
    async def scenario(handle):
        reader, call = await handle.ask(None)
        await handle.tick(3 * SILENT_TICKS)
        call.route("new")
        call.send(LAST, ...)
        assert (await reader, handle.failovers) == ([LAST], 0)

    run(scenario)


def test_a_slow_refusal_keeps_its_status_since_only_a_stream_without_a_replica_begins_early(run, monkeypatch):
    monkeypatch.setattr(handles, "_FIRST_BATCH_S", 0)

    async def scenario(handle):
        handle.routed_at_once = "slow"
        refused, call = await handle.ask(None)
        call.send(Overloaded("replica"))
        with pytest.raises(Overloaded):
            await refused
        handle.routed_at_once = None
        begun, call = await handle.ask(None)
        call.route("new")
        call.send(LAST, ...)
        assert await begun == [[], LAST]

    run(scenario)


def test_a_burst_of_first_requests_asks_once_for_the_window(run):
    async def scenario(handle):
        askers = [asyncio.create_task(handle.model.window()) for _ in range(100)]
        await settle()
        askers.pop().cancel()
        (call,) = handle.calls
        call.route("a")
        call.send(64, ...)
        assert await asyncio.gather(*askers) == [64] * 99

    run(scenario)
