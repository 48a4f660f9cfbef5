"""A replica's slow calls to its engine, such as those that compile a grammar."""

import asyncio
import threading
import time

import pytest

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Share
from model_runtime.settings import Grammar, Settings
from serve_app.replica import preparing
from serve_app.replica.preparing import Preparing
from tests.accounting.parts import asynchronous, make_request, until

SLOW = Settings(grammar=Grammar("regex", "a+"))


class Rig:
    """Calls for the tenant `greedy` are stuck until `free` is set."""

    def __init__(self):
        self.preparing, self.free, self.called = Preparing(), threading.Event(), []

    def call(self, request):
        self.called.append(request.request_id)
        if request.request_id == "bad":
            raise InvalidRequest("It does not compile.", "regex")
        if request.share.tenant == "greedy":
            self.free.wait(60)

    def send(self, name, tenant="greedy", disconnected=None, **fields):
        request = make_request(name, **{"share": Share(tenant), "settings": SLOW} | fields)
        return asyncio.ensure_future(
            self.preparing.call(self.call, request, disconnected or asyncio.Future())
        )


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.free.set()
    rig.preparing.close()


@asynchronous
async def test_one_tenants_backlog_holds_up_no_other_and_is_dropped_when_its_client_leaves(rig):
    gone, deadline = asyncio.Future(), time.time() + 3600
    backlog = [rig.send(str(index), disconnected=gone, deadline=deadline) for index in range(100)]
    await until(lambda: rig.called)
    assert await rig.send("other", "modest") is None
    with pytest.raises(InvalidRequest):
        await rig.send("bad", "modest")
    gone.set_result(None)
    assert await asyncio.gather(*backlog[1:]) == ["cancelled"] * 99
    rig.free.set()
    await backlog[0]
    assert rig.called == ["0", "other", "bad"] and not rig.preparing.waiting()


@asynchronous
async def test_the_queue_has_a_limit_and_a_deadline_and_plain_requests_skip_it(rig, monkeypatch):
    monkeypatch.setattr(preparing, "MAX_WAITING_PER_TENANT", 2)
    first = rig.send("first")
    await until(lambda: rig.called)
    late, refused = rig.send("late", deadline=time.time() + 0.01), rig.send("refused")
    with pytest.raises(Overloaded):
        await refused
    assert await late == "timeout"
    rig.free.set()
    await first
    threads = []
    await rig.preparing.call(
        lambda _: threads.append(threading.current_thread()), make_request(), asyncio.Future()
    )
    assert rig.called == ["first"] and threads == [threading.current_thread()]
