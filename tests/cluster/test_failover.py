"""Failover's decisions, over scripted replicas."""

import asyncio
import time

import pytest

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Delta, Finish, Resume, TokenLogprobs
from model_runtime.settings import Settings
from serve_app.cluster import failover, wire
from serve_app.cluster.failover import GAVE_UP, ReplicaLost, with_failover
from serve_app.replica.service import Unavailable
from tests.cluster.requests import make_request

END = Finish(reason="eos")
HANG = object()


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(failover, "RETRY_DELAY_S", 0)


class Replicas:
    """Each attempt plays the next script: batches, None, an exception, or HANG."""

    def __init__(self, *scripts):
        self._scripts = iter(scripts)
        self.asked, self.failovers, self.abandoned_as = [], 0, []
        self.hanging = asyncio.Event()

    async def attempt(self, request, earlier):
        self.asked.append((request, earlier and earlier.copy()))
        for item in next(self._scripts):
            if item is HANG:
                self.hanging.set()
                await asyncio.Future()
            if isinstance(item, Exception):
                raise item
            yield item

    def record_failover(self, model):
        self.failovers += 1

    def record_abandoned(self, model, request, counter, reason):
        self.abandoned_as.append((reason, counter.output_tokens))

    async def read(self, request):
        return [delta async for batch in with_failover(request, self.attempt, "m", self) for delta in batch]

    def run(self, **changes):
        return asyncio.run(self.read(make_request(**changes)))


def test_only_open_choices_resume_from_what_the_reader_was_given():
    first = [
        Delta(0, "a", (5,), prompt_logprobs=(TokenLogprobs(2, -1.0),), mirostat_mu=9.0),
        Delta(1, "x", (6,), finish=END),
    ]
    second = [Delta(0, "é!", (7, 8), mirostat_mu=7.5)]
    rest = [Delta(0, "z", (9,), finish=END), Delta(2, finish=END)]
    replicas = Replicas([first, None, second, ReplicaLost()], [None, rest])
    assert replicas.run(settings=Settings(n=3), prompt_logprobs=True) == [*first, *second, *rest]
    (_, nothing), (resumed, earlier) = replicas.asked
    assert resumed.resume == (Resume(0, (5, 7, 8), 7.5, 3), Resume(2))
    assert not resumed.prompt_logprobs
    assert (nothing, earlier.output_tokens, earlier.failovers) == (None, 4, 1)
    assert (replicas.failovers, replicas.abandoned_as) == (1, [])


def test_a_request_with_no_output_yet_starts_again():
    replicas = Replicas([[], ReplicaLost()], [[Delta(0, finish=END)]])
    replicas.run(prompt_logprobs=True)
    assert replicas.asked[1][0] == replicas.asked[0][0]


def test_a_loss_after_the_last_delta_changes_nothing():
    replicas = Replicas([[Delta(0, finish=END)], ReplicaLost()])
    assert replicas.run() == [Delta(0, finish=END)]
    assert (replicas.failovers, replicas.abandoned_as) == (0, [])


def test_the_second_loss_fails_the_request():
    replicas = Replicas([[Delta(0, "a", (5,))], ReplicaLost()], [[Delta(0, "b", (6,))], ReplicaLost()])
    finish = replicas.run()[-1].finish
    assert (finish.reason, finish.error, finish.output_tokens) == ("error", GAVE_UP, 2)
    assert (replicas.failovers, replicas.abandoned_as) == (1, [("error", 2)])


@pytest.mark.parametrize("refusal", [Overloaded("tenant"), Unavailable("none"), InvalidRequest("no", "n")])
def test_a_first_refusal_reaches_the_reader(refusal):
    replicas = Replicas([None, refusal])
    with pytest.raises(type(refusal)):
        replicas.run()
    assert replicas.abandoned_as == []


def test_bad_input_is_still_refused_after_a_loss_that_the_reader_has_not_seen():
    replicas = Replicas([None, ReplicaLost()], [None, InvalidRequest("no", "n")])
    with pytest.raises(InvalidRequest):
        replicas.run()
    assert replicas.abandoned_as == []


def test_a_begun_request_waits_for_room_until_its_deadline():
    begun, full = [[Delta(0, "a", (5,))], ReplicaLost()], [None, Overloaded("replica")]
    assert Replicas(begun, full, full, [[Delta(0, finish=END)]]).run()[-1].finish == END
    late = Replicas(begun, full)
    assert late.run(deadline=time.time())[-1].finish.reason == "timeout"
    assert late.abandoned_as == [("timeout", 1)]


@pytest.mark.parametrize(("successor", "records"), [([[], HANG], [("cancelled", 1)]), ([None, HANG], [])])
def test_a_hang_up_is_recorded_here_only_if_no_replica_holds_the_request(successor, records):
    replicas = Replicas([[Delta(0, "a", (5,))], ReplicaLost()], successor)

    async def hang_up():
        reader = asyncio.create_task(replicas.read(make_request()))
        await replicas.hanging.wait()
        reader.cancel()
        await asyncio.wait([reader])

    asyncio.run(hang_up())
    assert replicas.abandoned_as == records


def test_a_silent_call_shows_signs_of_life_and_closing_it_cancels_the_work(monkeypatch):
    monkeypatch.setattr(wire, "HEARTBEAT_S", 0.001)

    async def scenario():
        cancelled = asyncio.Event()

        async def work():
            try:
                yield "first"
                await asyncio.Future()
            finally:
                cancelled.set()

        messages = wire.with_heartbeat(work(), acknowledge=False)
        seen = [await anext(messages) for _ in range(4)]
        await messages.aclose()
        await asyncio.wait_for(cancelled.wait(), 60)
        return seen

    assert asyncio.run(scenario()) == ["first", None, None, None]
