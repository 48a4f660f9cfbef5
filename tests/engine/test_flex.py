"""Priorities within a tenant, and flex work on spare capacity. Times are the fake decoder's."""

import pytest

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING_PER_TENANT
from tests.engine.fakes import expected, fake_rig, noise, small_cpu_cost
from tests.engine.test_fairness import SEEDS, Client, busy_rig, serve, slots_by_tenant


def gpu_cost(tokens):
    """Bound by memory up to hundreds of rows."""
    return max(0.007, 0.00003 * tokens)


def test_a_tenants_requests_start_by_priority_and_then_by_arrival():
    rig = fake_rig(slots=1)
    priorities = [3, 0, -2, 0, 7, -2]
    answers = [rig.submit(noise(8, index), priority=each) for index, each in enumerate(priorities)]
    for index in (2, 5, 1, 3, 0, 4):
        assert not answers[index].tokens
        rig.run_until(lambda index=index: answers[index].done)


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_urgent_request_pauses_its_tenants_least_urgent_which_loses_nothing(overlaps):
    rig = fake_rig(slots=2, overlaps=overlaps, speculation=False)
    least, other = (rig.submit(noise(8, each), priority=each, max_tokens=40) for each in (9, 5))
    rig.step(5)
    urgent = rig.submit(noise(8), max_tokens=4)
    assert rig.run_until(lambda: urgent.tokens) <= 3
    assert [sequence.job.sink for sequence in rig.core.slots.paused] == [least]
    rig.drain()
    assert not rig.core.slots.preemptions
    assert all(each.scored == expected(each.request, 40)[1] for each in (least, other))


def test_priority_gains_nothing_against_another_tenant():
    rig = busy_rig(slots=8)
    pushy, polite = (Client(rig, 16, tenant=str(each), priority=each, max_tokens=30) for each in (-99, 99))
    pushy_service, polite_service = serve(400, pushy, polite)
    assert pushy_service == pytest.approx(polite_service, rel=0.1)


@pytest.mark.parametrize("tenant", ["batch", "other"])
@pytest.mark.parametrize(("slots", "blocks"), [(4, 256), (16, 14)], ids=["slots", "blocks"])
def test_flex_work_gives_up_its_slots_and_blocks_at_once_and_keeps_its_text(tenant, slots, blocks):
    rig = fake_rig(slots=slots, blocks=blocks, speculation=False)
    answers = [rig.submit(noise(30, seed), tenant="batch", flex=True, max_tokens=40) for seed in range(8)]
    rig.step(10)
    chats = [rig.submit(noise(15, seed), tenant=tenant, priority=9, max_tokens=15) for seed in range(4)]
    rig.step(2)
    assert all(chat.tokens for chat in chats)
    assert rig.run_until(lambda: all(chat.done for chat in chats)) <= 14
    rig.drain()
    assert all(answer.scored == expected(answer.request, 40)[1] for answer in answers)


def test_flex_work_takes_no_place_slot_or_share_from_its_tenant():
    rig = busy_rig(slots=8)
    own = {"tenant": "a", "max_slots": 2, "max_tokens": 30}
    batch = Client(rig, MAX_WAITING_PER_TENANT, flex=True, **own)
    batch.top_up()
    with pytest.raises(Overloaded):
        rig.submit([5], flex=True, **own)
    serve(310, batch)
    assert slots_by_tenant(rig) == {"a": 2}
    assert not rig.core.queues.interactive.tenants
    chats = [rig.submit(noise(4, seed), **own) for seed in range(2)]
    rig.step()
    assert all(chat.tokens for chat in chats)


def test_flex_work_waits_while_others_want_every_slot():
    rig = busy_rig(slots=4, step_cost=gpu_cost)
    busy, batch = Client(rig, 8, tenant="busy", max_tokens=20), Client(rig, 8, tenant="batch", flex=True)
    assert serve(200, busy, batch)[1] == 0


@pytest.mark.parametrize("beside_a_stream", [False, True])
def test_tenants_share_spare_capacity_by_weight(beside_a_stream):
    rig = busy_rig(slots=8, speculation=False)
    light, heavy = (Client(rig, 16, tenant=str(w), weight=w, flex=True, max_tokens=30) for w in (1, 3))
    stream = Client(rig, int(beside_a_stream), tenant="chat", max_tokens=900)
    light_service, heavy_service, _ = serve(2500 if beside_a_stream else 600, light, heavy, stream)
    assert heavy_service / light_service == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("overlaps", [False, True])
def test_flex_work_alone_is_as_fast_as_any_other(overlaps):
    def seconds(flex):
        rig = busy_rig(slots=16, overlaps=overlaps)
        for seed in range(48):
            rig.submit(noise(128, seed), max_tokens=32, flex=flex)
        rig.drain()
        return rig.core.decoder.now

    assert seconds(flex=True) <= 1.01 * seconds(flex=False)


@pytest.mark.parametrize("cost", [small_cpu_cost, gpu_cost])
@pytest.mark.parametrize("prompt_tokens", [32, 128])
def test_a_chat_beside_flex_work_takes_at_most_half_as_long_again(cost, prompt_tokens):
    rig = busy_rig(slots=16, step_cost=cost, speculation=False)
    decoder, batch = rig.core.decoder, Client(rig, 32, 128, tenant="batch", flex=True, max_tokens=64)
    rig.generate(noise(prompt_tokens), max_tokens=4)
    gaps, beside = [], 0
    for _ in range(6):
        serve(23, batch)
        arrived_at = decoder.now
        serve(1, batch)  # the step that it has just missed
        chat = rig.submit(noise(prompt_tokens, next(SEEDS)), max_tokens=60)
        serve(1, batch)
        # On a GPU a short prompt takes no longer than the shortest step that it could have to wait for.
        assert chat.tokens and decoder.now - arrived_at <= max(1.5 * cost(prompt_tokens), 2.5 * cost(1))
        while not chat.done:
            began_at = decoder.now
            beside += serve(1, batch)[0]
            gaps.append(decoder.now - began_at)
    assert sorted(gaps)[int(0.95 * len(gaps))] <= 1.5 * cost(1)
    assert beside > len(gaps) * (10 if cost is gpu_cost else 1)  # the rows that cost little are used
