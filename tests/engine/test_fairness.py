"""Shares between tenants, counted in steps and tokens."""

import itertools
from collections import Counter

import pytest

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT
from tests.engine.fakes import expected, fake_rig, noise, small_cpu_cost

SEEDS = itertools.count()


def busy_rig(**options):
    return fake_rig(
        **{"window": 1024, "blocks": 2048, "step_tokens": 256} | options, reads=False, checked=False
    )


class Client:
    """Keeps a number of requests open, each with a prompt of its own."""

    def __init__(self, rig, streams, prompt_tokens=16, **fields):
        self.rig, self.streams, self.prompt_tokens, self.fields = rig, streams, prompt_tokens, fields
        self.open = []

    def top_up(self):
        self.open = [answer for answer in self.open if not answer.done]
        while len(self.open) < self.streams:
            self.open.append(self.rig.submit(noise(self.prompt_tokens, next(SEEDS)), **self.fields))

    @property
    def service(self):
        tenant = self.rig.core.queues[self.fields.get("flex", False)].tenants.get(self.fields["tenant"])
        return tenant.prompt_tokens + 2 * tenant.output_tokens if tenant else 0


def serve(steps, *clients):
    """The service that each client gets in these steps."""
    before = [client.service for client in clients]
    for _ in range(steps):
        for client in clients:
            client.top_up()
        clients[0].rig.step()
    return [client.service - earlier for client, earlier in zip(clients, before, strict=True)]


def slots_by_tenant(rig):
    return Counter(sequence.tenant.share.tenant for sequence in rig.core.slots.running)


@pytest.mark.parametrize(
    ("slots", "max_tokens", "steps", "overlaps"),
    [
        (16, 32, 400, False),
        (16, 900, 400, True),
        (4, 64, 1500, False),
        (2, 900, 4000, True),
        (1, 20, 6000, False),
    ],
)
def test_weights_1_and_3_get_tokens_in_that_ratio(slots, max_tokens, steps, overlaps):
    rig = busy_rig(slots=slots, overlaps=overlaps)
    light, heavy = (Client(rig, 2 * slots, tenant=str(w), weight=w, max_tokens=max_tokens) for w in (1, 3))
    light_service, heavy_service = serve(steps, light, heavy)
    assert heavy_service / light_service == pytest.approx(3, rel=0.1)
    assert light_service + heavy_service > 0.95 * 2 * slots * steps


def test_prompts_count_as_service_too():
    rig = busy_rig(slots=8)
    reader = Client(rig, 16, prompt_tokens=400, tenant="reader", max_tokens=2)
    writer = Client(rig, 16, prompt_tokens=4, tenant="writer", max_tokens=200)
    reading, writing = serve(1200, reader, writer)
    assert reading == pytest.approx(writing, rel=0.1)


@pytest.mark.parametrize(
    ("slots", "blocks", "overlaps"), [(16, 2048, False), (16, 2048, True), (1, 2048, False), (16, 70, False)]
)
def test_a_flood_does_not_delay_another_tenants_first_token(slots, blocks, overlaps):
    rig = busy_rig(slots=slots, blocks=blocks, overlaps=overlaps)
    flood = Client(rig, 10 * slots, prompt_tokens=64, tenant="flood", max_tokens=100)
    for _ in range(10):
        serve(53, flood)
        answer = rig.submit(noise(32, next(SEEDS)), tenant="light", max_tokens=4)
        serve(3 if overlaps else 1, flood)
        assert answer.tokens


@pytest.mark.parametrize("prompt_tokens", [64, 128, 512])
def test_a_flood_at_most_triples_another_tenants_time_to_first_token(prompt_tokens):
    """On the fake decoder's clock, for a request that has just missed a step."""
    rig = busy_rig(slots=16)
    decoder, flood = rig.core.decoder, Client(rig, 160, prompt_tokens=128, tenant="flood", max_tokens=16)
    serve(30, flood)
    for _ in range(5):
        serve(prompt_tokens // 16, flood)
        arrived_at = decoder.now
        serve(1, flood)
        answer = rig.submit(noise(prompt_tokens, next(SEEDS)), tenant="light", max_tokens=1)
        rig.run_until(lambda answer=answer: answer.tokens)
        assert decoder.now - arrived_at < 3 * small_cpu_cost(prompt_tokens)


@pytest.mark.parametrize("flood_tokens", [128, 900])
def test_a_light_tenant_that_keeps_coming_waits_for_a_short_step_and_costs_the_flood_little(flood_tokens):
    rig = busy_rig(slots=16, speculation=False)
    decoder, flood = rig.core.decoder, Client(rig, 64, flood_tokens, tenant="flood", max_tokens=64)
    rig.generate(noise(128), tenant="light")
    for steps in range(20, 40):
        serve(steps, flood)
        arrived_at = decoder.now
        serve(1, flood)
        answer = rig.submit(noise(128, next(SEEDS)), tenant="light", max_tokens=2)
        rig.run_until(lambda answer=answer: answer.tokens)
        assert decoder.now - arrived_at < 1.5 * small_cpu_cost(128)
    assert sum(decoder.step_tokens) / decoder.now > 0.9 * 256 / small_cpu_cost(256)


def test_a_light_tenants_prompt_of_235_ms_has_a_step_to_itself():
    rig = busy_rig(slots=16, speculation=False)
    serve(60, Client(rig, 64, 128, tenant="flood", max_tokens=64))
    answer = rig.submit(noise(235), tenant="light", max_tokens=1)
    rig.run_until(lambda: answer.tokens)
    assert rig.core.decoder.step_tokens[-1] == 235


def test_a_lone_tenant_gets_everything_and_gives_half_back_without_losing_work():
    rig = fake_rig(slots=8, speculation=False)
    answers = [rig.submit(noise(20, seed), tenant="first", max_tokens=60) for seed in range(8)]
    rig.step(10)
    assert slots_by_tenant(rig) == {"first": 8}
    answers += [rig.submit(noise(4, seed), tenant="second", max_tokens=20) for seed in range(8)]
    rig.step(5)
    assert slots_by_tenant(rig) == {"first": 4, "second": 4}
    rig.drain()
    assert sum(rig.core.decoder.step_tokens) == 8 * (20 + 59) + 8 * (4 + 19)
    assert all(answer.scored == expected(answer.request, answer.request.max_tokens)[1] for answer in answers)


@pytest.mark.parametrize("earlier", [{"streams": 0}, {"streams": 1}, {"streams": 16, "max_slots": 1}])
def test_using_less_than_a_share_earns_no_credit(earlier):
    rig = busy_rig(slots=8)
    busy = Client(rig, 16, tenant="busy", max_tokens=30)
    serve(1, Client(rig, 1, tenant="modest", max_tokens=1))
    serve(
        1000,
        busy,
        Client(rig, **earlier, tenant="modest", max_tokens=1000 if earlier["streams"] == 1 else 30),
    )
    busy_service, modest_service = serve(400, busy, Client(rig, 16, tenant="modest", max_tokens=30))
    assert busy_service == pytest.approx(modest_service, rel=0.25)


@pytest.mark.parametrize(("slots", "reader_stays"), [(1, False), (4, False), (4, True), (16, False)])
def test_a_third_tenants_long_prompt_does_not_shield_the_holder_of_the_slots(slots, reader_stays):
    rig = busy_rig(slots=slots, window=8192, speculation=False)
    for _ in range(slots):
        rig.submit(noise(16, next(SEEDS)), tenant="holder", max_tokens=4000)
    rig.step(150)
    reader = rig.submit(noise(4000, next(SEEDS)), tenant="reader", max_tokens=4000 if reader_stays else 1)
    rig.run_until(lambda: reader.tokens)
    rig.step(150 if slots == 1 else 2)  # a single slot is given up only after a whole turn
    newcomer = rig.submit(noise(16, next(SEEDS)), tenant="newcomer", max_tokens=4)
    assert rig.run_until(lambda: newcomer.tokens) == 1


def test_max_slots_holds_on_an_idle_replica_and_blocks_nobody():
    rig = busy_rig(slots=8)
    limited = Client(rig, 8, tenant="limited", max_slots=2, max_tokens=99)
    serve(5, limited)
    assert slots_by_tenant(rig) == {"limited": 2}
    serve(5, limited, Client(rig, 8, tenant="other", max_tokens=99))
    assert slots_by_tenant(rig) == {"limited": 2, "other": 6}


def test_taking_turns_in_a_small_pool_does_not_go_to_replays():
    rig = busy_rig(slots=4, blocks=66)
    answers = [rig.submit(noise(700, seed), tenant=str(seed), max_tokens=1500) for seed in range(3)]
    rig.run_until(lambda: any(answer.done for answer in answers))
    assert all(answer.tokens for answer in answers)
    rig.drain()
    assert sum(rig.core.decoder.step_tokens) < 3 * 3 * (700 + 1500)


def test_waiting_is_limited_for_each_tenant_and_for_the_replica():
    rig = busy_rig(slots=2)
    for tenant in range(MAX_WAITING // MAX_WAITING_PER_TENANT):
        Client(rig, MAX_WAITING_PER_TENANT, 1, tenant=str(tenant)).top_up()
    for tenant, scope in [("0", "tenant"), ("new", "replica")]:
        with pytest.raises(Overloaded) as refusal:
            rig.submit([5], tenant=tenant)
        assert refusal.value.scope == scope
    rig.step()
    rig.submit([5], tenant="new")
    assert sum(rig.waiting_counter.by_tenant().values()) == MAX_WAITING - 1
