"""Failover's decisions, over scripted replicas."""

import asyncio
import time
from datetime import datetime

import pytest

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Delta, Finish, Resume, TokenLogprobs
from model_runtime.settings import Settings
from serve_app.accounting.budgets import Budget, BudgetExhausted, BudgetUnknown
from serve_app.cluster import failover, suspects, wire
from serve_app.cluster.failover import GAVE_UP, ReplicaLost, with_failover
from serve_app.cluster.suspects import CLEARING_TOKENS, MAX_LOSSES, Suspects
from serve_app.replica.service import HandedBack, Unavailable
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
        batches = with_failover(request, self.attempt, "m", self, Suspects())
        return [delta async for batch in batches for delta in batch]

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


def lost(replica):
    loss = ReplicaLost()
    loss.replica = replica
    return loss


def tokens(count):
    return [Delta(0, "a" * count, (5,) * count)]


def test_a_lone_request_that_loses_two_replicas_at_one_place_is_failed():
    replicas = Replicas([tokens(2), lost("a")], [None, lost("b")])
    finish = replicas.run()[-1].finish
    assert (finish.reason, finish.error, finish.output_tokens) == ("error", GAVE_UP, 2)
    assert (replicas.failovers, replicas.abandoned_as) == (1, [("error", 2)])


@pytest.mark.parametrize(
    ("scripts", "reason"),
    [
        ([[lost(None)]] * 20, "eos"),  # no replica had taken it up
        ([[None, lost("a")]] * 20, "eos"),  # one replica, silent at times
        ([[tokens(1), lost(name)] for name in "ab"], "eos"),
        ([[tokens(1), lost(name)] for name in "abc"], "error"),
        ([[tokens(CLEARING_TOKENS), lost(name)] for name in map(str, range(MAX_LOSSES - 1))], "eos"),
        ([[tokens(CLEARING_TOKENS), lost(name)] for name in map(str, range(MAX_LOSSES))], "error"),
    ],
)
def test_only_losses_that_point_at_the_request_count_against_it(scripts, reason):
    assert Replicas(*scripts, [[Delta(0, finish=END)]]).run()[-1].finish.reason == reason


@pytest.mark.parametrize("poisoned", [0, 7, 19])
def test_a_poisoned_request_fails_alone_and_takes_three_replicas_at_most(poisoned):
    """Each death takes every request that is on the replica."""

    async def scenario():
        deaths, shared = [asyncio.Event()], Suspects()

        async def attempt(request, earlier):
            death, replica = deaths[-1], str(len(deaths))
            yield None
            for step in range(50):
                await asyncio.sleep(0)
                if request.seed == poisoned and step == 25 and not death.is_set():
                    death.set()
                    deaths.append(asyncio.Event())
                if death.is_set():
                    for _ in range(3):  # until the others have heard of it
                        await asyncio.sleep(0)
                    raise lost(replica)
            yield [Delta(0, finish=END)]

        async def read(seed):
            batches = with_failover(make_request(seed=seed), attempt, "m", Replicas(), shared)
            return [batch async for batch in batches][-1][0].finish.reason

        reasons = await asyncio.gather(*map(read, range(20)))
        assert not shared.running and not shared.turn.locked()
        return reasons, len(deaths) - 1

    assert asyncio.run(scenario()) == (["error" if seed == poisoned else "eos" for seed in range(20)], 3)


def test_a_suspect_that_is_queued_passes_its_turn_on(monkeypatch):
    monkeypatch.setattr(suspects, "TURN_S", 0)

    async def scenario():
        shared = Suspects()
        pair = [suspects.Suspicion(shared) for _ in range(2)]
        for replica in "abc":
            for suspicion in pair:
                assert await suspicion.begin(time.time() + 60)
                suspicion.advance(0)
            for suspicion in pair:
                assert not suspicion.is_to_blame(replica)
                suspicion.end()

    asyncio.run(scenario())


def test_a_request_that_is_handed_back_has_had_no_failover_and_is_not_refused():
    replicas = Replicas([[], HandedBack()], [None, Overloaded("replica")], [None, [Delta(0, finish=END)]])
    assert replicas.run() == [Delta(0, finish=END)]
    assert (replicas.failovers, replicas.asked[-1][1].failovers, replicas.abandoned_as) == (0, 0, [])


def test_a_stream_that_began_without_a_replica_waits_for_room():
    assert Replicas([[], Overloaded("tenant")], [[Delta(0, finish=END)]]).run() == [Delta(0, finish=END)]


def test_after_a_loss_a_spent_budget_ends_the_answer_and_an_unknown_one_is_waited_for():
    spent = BudgetExhausted(Budget("tokens_per_day", 1, "acme"), datetime.now())
    replicas = Replicas([tokens(1), lost("a")], [None, BudgetUnknown()], [None, spent])
    assert replicas.run()[-1].finish.reason == "budget"
    assert replicas.abandoned_as == [("budget", 1)]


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
    late = Replicas(begun, *[full] * 9)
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
