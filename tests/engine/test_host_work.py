"""Host work on behalf of a tenant: a step does not wait for it, and tenants get its threads fairly."""

import os
import random
import threading
from concurrent.futures import Future, wait
from dataclasses import replace

import pytest

from model_runtime.engine import host_pool, pooled_draws
from model_runtime.engine.host_pool import HostPool
from model_runtime.sampling import grammar, state
from model_runtime.sampling.cpu_time import add_cpu_seconds
from model_runtime.sampling.state import ChoiceSampler
from tests.engine.fakes import expected, fake_rig, noise, stammer
from tests.engine.rig import make_request
from tests.engine.test_overlap import STATEFUL, sampling_rig  # noqa: F401

GRAMMAR = STATEFUL["grammar"]
COSTLY = {"bad_words": ("zzzzzz",)}


@pytest.fixture
def pool():
    pool = HostPool("test", threads_per_lane=1)
    yield pool
    pool.close()


def occupy(pool, tenant):
    """Keeps a thread busy until the returned event is set."""
    began, release = threading.Event(), threading.Event()
    pool.submit(tenant, 1, object(), lambda: (began.set(), release.wait(60)), limit_s=60)
    assert began.wait(60)
    return release


def before_each_costly_draw(monkeypatch, action):
    draws = ChoiceSampler.draws

    def patched(sampler, drafts=()):
        if sampler.is_costly:
            action()
        return draws(sampler, drafts)

    monkeypatch.setattr(ChoiceSampler, "draws", patched)


def test_tenants_get_the_pools_time_by_weight(pool):
    order, release = [], occupy(pool, "other")

    def work(tenant):
        order.append(tenant)
        add_cpu_seconds(1)

    tasks = [pool.submit(w, w, index, lambda w=w: work(w), 60) for w in (1, 3) for index in range(40)]
    release.set()
    wait(tasks, 60)
    assert order[:40].count(3) == pytest.approx(30, abs=1)


def test_a_cancelled_task_never_runs(pool):
    ran, release = [], occupy(pool, "a")
    tasks = [pool.submit("a", 1, "owner", lambda index=index: ran.append(index), 60) for index in range(3)]
    assert tasks[1].cancel()
    release.set()
    tasks[2].result(60)
    assert ran == [0, 2]


def test_a_tenant_that_overruns_moves_to_threads_of_low_priority_and_blocks_no_other(pool):
    def niceness(tenant):
        return pool.submit(tenant, 1, "owner", lambda: os.nice(0), 60).result(60)

    usual = niceness("greedy")
    pool.submit("greedy", 1, "owner", lambda: add_cpu_seconds(2), limit_s=0.1).result(60)
    assert niceness("greedy") == min(usual + host_pool.SLOW_NICENESS, 19)
    release = occupy(pool, "greedy")
    assert niceness("modest") == usual
    release.set()


@pytest.mark.parametrize("overlaps", [False, True])
def test_others_finish_while_a_mask_is_stuck_and_its_text_stays_the_same(sampling_rig, monkeypatch, overlaps):  # noqa: F811
    def submit_both(rig):
        common = {"max_tokens": 30, "seed": 5}
        return rig.submit(noise(20), tenant="a", n=2, **common, **GRAMMAR), rig.submit(noise(9), **common)

    calm = sampling_rig()
    wanted = submit_both(calm)
    calm.drain()

    rig, free = sampling_rig(overlaps=overlaps), threading.Event()
    stuck, plain = submit_both(rig)
    rig.run_until(lambda: len(stuck.tokens) >= 3)
    rig.core.draws.patient = False
    before_each_costly_draw(monkeypatch, lambda: free.wait(60))
    rig.run_until(lambda: plain.done)
    assert len(stuck.tokens) < 12
    free.set()
    rig.core.draws.patient = True
    wait(rig.core.draws._late.values(), 60)
    rig.drain()
    assert plain.scored == wanted[1].scored
    assert all(stuck.choices[index].scored == wanted[0].choices[index].scored for index in (0, 1))


class ErraticPool:
    """Runs each task at once or some steps later, by a seeded chance."""

    def __init__(self, seed):
        self.random, self.held = random.Random(seed), []

    def is_slow(self, tenant):
        return self.random.random() < 0.1

    def submit(self, tenant, weight, owner, work, limit_s):
        self.held.append((future := Future(), work))
        self.advance()
        return future

    def advance(self):
        while self.held and self.random.random() < 0.6:
            future, work = self.held.pop(0)
            if future.set_running_or_notify_cancel():
                future.set_result(work())


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "pools", [{}, {"num_states": 40}, {"sliding_window": 17, "sliding_blocks": 40}], ids=str
)
def test_draws_that_are_late_at_random_change_no_token_and_leak_nothing(monkeypatch, overlaps, pools):
    monkeypatch.setattr(pooled_draws.futures, "wait", lambda *arguments: None)
    layers = {"sliding_window": pools.get("sliding_window", 0), "recurrent": "num_states" in pools}
    for seed in range(4):
        rig = fake_rig(model=stammer, overlaps=overlaps, slots=3, blocks=12, **pools)
        rig.core.draws.patient, rig.core.draws.pool = False, (pool := ErraticPool(seed))
        fields = [COSTLY, COSTLY | {"n": 2}, {}, COSTLY | {"flex": True}, COSTLY | {"prompt_logprobs": True}]
        answers = [
            rig.submit(noise(15 + index, seed), tenant=str(index % 2), max_tokens=70, n_ctx=48, **extra)
            for index, extra in enumerate(fields)
        ]
        while not all(answer.done for answer in answers):
            assert rig.steps < 5000
            rig.step()
            pool.advance()
        rig.drain()
        for answer in answers:
            for index, choice in answer.choices.items():
                assert choice.scored == expected(answer.request, 70, index, stammer, **layers)[1]


def test_a_grammar_that_keeps_exceeding_its_time_ends_its_own_request(sampling_rig, monkeypatch):  # noqa: F811
    before_each_costly_draw(monkeypatch, lambda: add_cpu_seconds(0.5))
    rig = sampling_rig(speculation=False)
    slow, plain = rig.submit(noise(9), n=3, max_tokens=50, **GRAMMAR), rig.submit(noise(9), max_tokens=50)
    rig.drain()
    assert plain.finish.reason == "max_tokens"
    assert sum(len(choice.tokens) for choice in slow.choices.values()) <= 8
    for choice in slow.choices.values():
        assert choice.finish.no_token_left and "take too long" in choice.finish.error


def test_one_slow_mask_is_forgiven(sampling_rig, monkeypatch):  # noqa: F811
    seconds = iter([1.5, *[0] * 40, 1.5, *[0] * 40])
    before_each_costly_draw(monkeypatch, lambda: add_cpu_seconds(next(seconds)))
    answer = sampling_rig(speculation=False).generate(noise(9), max_tokens=60, **GRAMMAR)
    assert answer.finish.reason == "max_tokens"


def test_the_time_of_masks_counts_against_the_tenants_share(monkeypatch):
    before_each_costly_draw(monkeypatch, lambda: add_cpu_seconds(0.02))  # as long as about 20 tokens take
    rig = fake_rig(speculation=False)
    for tenant, fields in {"masked": COSTLY, "plain": {}}.items():
        rig.submit(noise(30), tenant=tenant, max_tokens=50, **fields)
    rig.drain()
    masked, plain = (rig.core.queues.interactive.tenants[name].counter for name in ("masked", "plain"))
    assert masked - plain == pytest.approx(50 * 20, rel=0.25)


@pytest.mark.parametrize("name", ["penalties", "DRY"])
def test_a_history_that_grows_long_moves_to_the_pool_with_the_same_text(sampling_rig, monkeypatch, name):  # noqa: F811
    fields = STATEFUL[name] | {"max_tokens": 40, "repeat_last_n": -1}
    threads = []
    before_each_costly_draw(monkeypatch, lambda: threads.append(threading.current_thread().name))
    wanted = sampling_rig().generate(noise(10), **fields).scored
    assert not threads
    monkeypatch.setattr(state, "LONG_HISTORY_TOKENS", 30)
    assert sampling_rig().generate(noise(10), **fields).scored == wanted
    assert threads and all(thread.startswith("draws") for thread in threads)


def test_a_grammar_is_compiled_once_for_all_its_prompts_and_for_no_other_request(sampling_rig, monkeypatch):  # noqa: F811
    compiled, compile_in_worker = [], grammar._compile_in_worker
    monkeypatch.setattr(grammar, "_compile_in_worker", lambda g: compiled.append(g) or compile_in_worker(g))
    rig, request = sampling_rig(), make_request(noise(9), 128, **GRAMMAR)
    for seed in range(5):
        rig.submit_request(replace(request, request_id=str(seed), prompt=tuple(noise(9, seed))))
        rig.drain()
    assert len(compiled) == 1
    rig.generate(noise(9), **GRAMMAR)
    rig.generate(noise(9), tenant="other", deadline=request.deadline, **GRAMMAR)
    assert len(compiled) == 3
