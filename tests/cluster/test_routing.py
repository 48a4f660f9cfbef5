"""Placement and the autoscaling policy, without Ray."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from model_runtime.context import ContextPolicy
from model_runtime.engine.engine import Engine
from model_runtime.request import Share
from model_runtime.settings import Settings
from model_runtime.status import EngineStatus
from serve_app.cluster import placement, scaling
from serve_app.cluster.placement import Candidate, Placement, prefix_keys, rebalance
from serve_app.replica.engine_stats import engine_demand
from tests.cluster.requests import make_request
from tests.engine import rig
from tests.engine.fakes import fake_rig, noise
from tests.resources import ROOT


def keys_of(prompt, **changes):
    return prefix_keys(
        make_request(prompt=tuple(prompt), **{"context": ContextPolicy(2**17, 4, 8)} | changes)
    )


def loads(**requests):
    return [Candidate(name, count, slots=16) for name, count in requests.items()]


def test_a_longer_prompt_extends_the_keys_of_its_prefix():
    short, long = keys_of(range(100)), keys_of(range(128_000))
    assert short and long[: len(short)] == short and len(long) < 130


@pytest.mark.parametrize(
    "scope", [{"share": Share("other")}, {"settings": Settings(cache_salt="s")}, {"adapter": "lora"}]
)
def test_prompts_in_another_cache_scope_share_no_key(scope):
    assert not set(keys_of(range(100))) & set(keys_of(range(100), **scope))


def test_keys_are_the_same_in_another_process():
    code = "from tests.cluster.test_routing import keys_of; print(keys_of(range(100)))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.strip() == str(keys_of(range(100)))


def test_without_a_usable_prefix_the_least_loaded_replica_wins():
    assert keys_of(range(100), settings=Settings(cache_prompt=False)) == keys_of(range(5)) == ()
    assert Placement().rank((), loads(a=3, b=1, c=2)) == ["b", "c", "a"]


def test_separate_ingresses_agree_on_new_prefixes_and_spread_them():
    homes = Counter()
    for seed in range(300):
        keys = keys_of(random.Random(seed).sample(range(9999), 40))
        home = Placement().rank(keys, loads(a=0, b=1, c=2))[0]
        assert home == Placement().rank(keys, loads(c=0, a=1, b=2))[0]
        homes[home] += 1
    assert min(homes[name] for name in "abc") > 70


def test_a_chat_follows_its_own_history_rather_than_the_system_prompt_that_it_shares():
    system, router = list(range(200)), Placement()
    router.remember(keys_of([*system, *[7] * 60]), "a")
    router.remember(keys_of([*system, *[8] * 60]), "b")
    assert router.rank(keys_of([*system, *[7] * 120]), loads(a=2, b=0))[0] == "a"
    assert router.rank(keys_of([*system, *[8] * 120]), loads(a=0, b=2))[0] == "b"


@pytest.mark.parametrize(
    ("home", "other", "winner"), [(4, 0, "home"), (5, 0, "other"), (16, 15, "other"), (20, 18, "home")]
)
def test_affinity_yields_to_load(home, other, winner):
    keys, router = keys_of(range(100)), Placement()
    router.remember(keys, "home")
    assert router.rank(keys, loads(home=home, other=other))[0] == winner
    assert router.rank(keys, loads(other=other)) == ["other"]


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(placement, "REMEMBERED_PREFIXES", 10)
    router, keys = Placement(), keys_of(range(100))
    unprompted, other = router.rank(keys, loads(a=0, b=0))
    router.remember(keys, other)
    assert router.rank(keys, loads(a=0, b=0))[0] == other
    router.remember(keys_of(range(1, 300)), other)
    assert router.rank(keys, loads(a=0, b=0))[0] == unprompted


@pytest.mark.parametrize(
    ("replicas", "keep"),
    [
        ({"a": (100, 84), "new": (0, 0)}, {"a": 50}),
        ({"a": (100, 84), "b": (20, 4), "new": (0, 0)}, {"a": 40}),
        ({"a": (4, 3), "new": (0, 0)}, {"a": 2}),  # short of blocks, not of slots
        ({"a": (100, 84), "b": (16, 0)}, {}),  # no room anywhere
        ({"a": (100, 0), "new": (0, 0)}, {}),  # they wait for their tenant's max_slots
        ({"a": (16, 1), "b": (15, 0)}, {}),  # a move would only swap the two
    ],
)
def test_a_queue_is_shared_out_when_another_replica_has_room(replicas, keep):
    assert rebalance([Candidate(name, load, 16, queued) for name, (load, queued) in replicas.items()]) == keep


def test_flex_work_counts_as_load_only_for_more_flex_work():
    replicas = [Candidate("batch", 200, 16, flex=198), Candidate("chats", 30, 16, queued=14)]
    assert Placement().rank((), replicas) == ["batch", "chats"]
    assert Placement().rank((), replicas, flex=True) == ["chats", "batch"]
    assert rebalance(replicas) == {"chats": 16}


def replicas_wanted(*demands, requests=0, target=1):
    metrics = {scaling.DEMAND: dict(enumerate(demands))} if demands else None
    context = SimpleNamespace(
        running_replicas=demands,
        aggregated_metrics=metrics,
        total_num_requests=requests,
        target_num_replicas=target,
    )
    return scaling.replicas_for_demand(context)[0]


@pytest.mark.parametrize(
    ("running", "waiting", "used_blocks", "wanted"),
    [
        (0, 0, 0, 0),
        (16, 0, 300, 1),  # full, and nobody waits
        (16, 1, 300, 2),
        (16, 40, 300, 4),
        (4, 0, 950, 2),  # the pool is the limit
        (4, 12, 890, 4),
        (2, 50, 100, 4),  # they wait for the prompts before theirs to be read
    ],
)
def test_demand_follows_slots_waiting_requests_and_the_pool(running, waiting, used_blocks, wanted):
    status = EngineStatus(
        num_slots=16,
        slots=(None,) * running,
        waiting={"a": waiting},
        free_blocks=0,
        cached_blocks=1000 - used_blocks,  # a full cache is no pressure
        used_blocks=used_blocks,
        step_age_s=0,
        work={},
        preemptions=0,
        sampler_faults=0,
    )
    assert replicas_wanted(engine_demand(status)) == wanted


def engine_without_thread(rig):
    """So that the test takes the steps."""
    engine = object.__new__(Engine)
    vars(engine).update(
        _core=rig.core,
        _waiting_counter=rig.waiting_counter,
        _inbox=SimpleQueue(),
        _advanced_at=None,
        _failure=None,
    )
    return engine


def test_flex_work_adds_no_replica_and_keeps_the_last():
    rig = fake_rig(slots=16, window=1024, blocks=66, speculation=False)
    engine = engine_without_thread(rig)
    for seed in range(100):
        rig.submit(noise(200, seed), max_tokens=100, flex=True)
    rig.step(30)
    assert engine.status().used_blocks > 50 and engine_demand(engine.status()) == 0
    assert replicas_wanted(scaling.IN_USE) == replicas_wanted(1, scaling.IN_USE) == 1


@pytest.mark.parametrize(("behind", "wanted"), [(0, 2), (40, 4)])
def test_a_request_that_lacks_blocks_asks_for_a_replica_beside_free_slots(behind, wanted):
    rig = fake_rig(slots=16, window=1024, blocks=66, speculation=False)
    engine = engine_without_thread(rig)
    rig.submit(noise(380, 1), max_tokens=100)
    rig.step(10)
    large = rig.submit(noise(900, 2))
    small = [rig.submit(noise(8, seed)) for seed in range(behind)]
    rig.step(2)
    status = engine.status()
    assert len(status.slots) == 1 and status.used_blocks < 0.45 * 66
    assert replicas_wanted(engine_demand(status)) == wanted
    for answer in [large, *small]:
        rig.cancel(answer)
    assert engine_demand(engine.status()) < 0.5


def test_replicas_are_merged_when_their_work_fits_fewer():
    assert replicas_wanted(0.4, 0.5, 0.1) == 1
    assert replicas_wanted(scaling.IN_USE, 0) == replicas_wanted(0, requests=0.5) == 1


def test_a_loading_replica_is_not_taken_for_an_idle_one():
    assert [replicas_wanted(target=target) for target in (0, 1)] == [0, 1]


def test_all_ingresses_keep_a_long_conversation_on_its_replica():
    def turn(length):
        return prefix_keys(rig.make_request(noise(length), 64, truncation="shift"))

    first, later = turn(100), turn(5000)
    replicas = [Candidate(name, 0, 4) for name in "abcde"]
    home, *others = Placement().rank(first, replicas)

    def with_home(**changes):
        return [replace(each, **changes) if each.replica == home else each for each in replicas]

    assert Placement().rank(later, with_home(requests=11))[0] == home
    assert Placement().rank(later, with_home(requests=12))[0] != home
    # Once it has moved, it stays where most of it is cached.
    replicas = with_home(conversations={first.key: 100})
    moved = [
        replace(each, conversations={first.key: 900}) if each.replica == others[0] else each
        for each in replicas
    ]
    assert Placement().rank(later, moved)[0] == others[0]


def test_all_ingresses_keep_a_long_conversation_on_the_replica_that_has_seen_most_of_it():
    policy = ContextPolicy(64, 4, 8, long_prompts=True)
    earlier, later = (keys_of(range(length), context=policy) for length in (100, 900))
    by_hash = Placement().rank(later, loads(a=0, b=0))[0]
    (other,) = {"a", "b"} - {by_hash}
    (seen := placement.Conversations()).note(earlier)
    holder, idle = Candidate(other, 20, slots=16, conversations=seen), Candidate(by_hash, 0, slots=16)
    assert Placement().rank(later, [idle, holder])[0] == other
    assert Placement().rank(later, [idle, replace(holder, requests=48)])[0] == by_hash
