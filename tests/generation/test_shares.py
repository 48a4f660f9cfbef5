"""Pools, processor time and threads are shared between tenants. No test here depends on a real duration."""

import asyncio
import random
import threading
from collections import Counter

import pytest

from model_runtime.errors import Overloaded
from model_runtime.sampling.cpu_time import add_cpu_seconds
from serve_app.generation import settings
from serve_app.generation.host_time import HostTime
from serve_app.generation.shared_pool import SharedPool
from serve_app.generation.workers import Workers, charge, checkpoint
from tests.accounting.parts import asynchronous, pass_turns, until


async def let_tasks_run():
    await pass_turns(4)


@asynchronous
async def test_a_tenant_gets_half_of_a_pool_and_leaves_room_for_each_newcomer():
    pool = SharedPool(64)
    tasks = [asyncio.ensure_future(pool.take(tenant, 1)) for tenant in "abc" for _ in range(100)]
    await let_tasks_run()
    assert pool.held == {"a": 32, "b": 16, "c": 8}
    for _ in range(6):  # as holdings come back, the shares even out
        for task in tasks:
            if task.done() and task.result().tenant == "a" and pool.held["a"] > 16:
                task.result().release()
        await let_tasks_run()
    assert pool.held == {"a": 16, "b": 16, "c": 16}


@pytest.mark.parametrize("seed", range(10))
@asynchronous
async def test_a_pool_is_never_overdrawn_and_loses_nothing_to_cancellations(seed):
    chance, pool, held = random.Random(seed), SharedPool(100), Counter()

    async def use(tenant, amount):
        with await pool.take(tenant, amount):
            held[tenant] += amount
            try:
                assert held.total() <= 100 and held[tenant] <= 50
                for _ in range(chance.randrange(5)):
                    await asyncio.sleep(0)
            finally:
                held[tenant] -= amount

    tasks = []
    for _ in range(300):
        tasks.append(asyncio.ensure_future(use(chance.choice("abc"), chance.randint(1, 25))))
        if chance.random() < 0.4:
            await asyncio.sleep(0)
            chance.choice(tasks[-12:]).cancel()
    await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert not pool.held


@asynchronous
async def test_a_full_queue_and_a_long_wait_are_refused():
    pool = SharedPool(64, max_per_tenant=1, max_waiting=1, max_wait_s=0.01)
    await pool.take("a", 1)
    waiting = asyncio.ensure_future(pool.take("a", 1))
    await asyncio.sleep(0)
    with pytest.raises(Overloaded):
        await pool.take("a", 1)
    assert not waiting.done()
    with pytest.raises(Overloaded):
        await waiting


def test_busy_tenants_get_the_share_by_weight_but_only_beside_another():
    now = 0.0
    host_time, used = HostTime(0.25, lambda: now), Counter()

    def work_for(seconds, weights):
        nonlocal now
        used.clear()
        for _ in range(seconds * 1000):
            now += 0.001
            for tenant, weight in weights.items():
                if not host_time.wait_s(tenant):
                    host_time.charge(tenant, weight, 0.001)
                    used[tenant] += 0.001

    with host_time.active("light"):
        work_for(5, {"light": 1})
        assert used["light"] == pytest.approx(5)
        with host_time.active("heavy"):
            work_for(40, {"light": 1, "heavy": 3})
            assert used == pytest.approx({"light": 2.5, "heavy": 7.5}, rel=0.05)
            assert host_time.wait_s("newcomer") == 0
        now += 6
        work_for(5, {"light": 1})
        assert used["light"] == pytest.approx(5)


@asynchronous
async def test_one_tenants_jobs_leave_threads_for_others_and_end_with_their_requests():
    workers, begun, ended = Workers(), [], []

    def endless():
        begun.append(True)
        try:
            while True:
                threading.Event().wait(0.001)
                checkpoint()
        finally:
            ended.append(True)

    jobs = [asyncio.ensure_future(workers.run("a", endless)) for _ in range(100)]
    await until(lambda: len(begun) == 4)
    assert await workers.run("b", lambda: 7) == 7
    for job in jobs:
        job.cancel()
    await until(lambda: len(ended) == 4)
    assert await workers.run("a", lambda: 8) == 8
    assert len(begun) == 4


@asynchronous
async def test_a_tenant_in_debt_waits_while_another_does_not():
    workers = Workers(0.01)
    with workers.host_time.active("a"), workers.host_time.active("b"):
        await workers.run("a", lambda: charge(100))
        late = asyncio.ensure_future(workers.run("a", lambda: 1))
        for _ in range(20):
            await workers.run("b", lambda: 2, free_s=1)
        assert not late.done() and workers.host_time.wait_s("b") == 0
        late.cancel()


@asynchronous
async def test_a_tenant_checks_one_grammar_at_a_time_and_pays_for_a_slow_one(monkeypatch):
    workers, begun, may_end = Workers(), [], threading.Event()

    def validate(grammar):
        begun.append(grammar)
        if grammar == "slow":
            may_end.wait()
            add_cpu_seconds(20)

    def check(tenant, grammar):
        return asyncio.ensure_future(workers.run(tenant, lambda: settings.check_grammar(grammar, "grammar")))

    monkeypatch.setattr(settings, "validate_grammar", validate)
    with workers.host_time.active("b"):
        slow = [check("a", "slow") for _ in range(4)]
        await until(lambda: begun)
        await check("b", "quick")
        seen = list(begun)
        may_end.set()
        await until(lambda: workers.host_time.wait_s("a") > 10)
        assert seen == begun == ["slow", "quick"]
    for task in slow:
        task.cancel()
