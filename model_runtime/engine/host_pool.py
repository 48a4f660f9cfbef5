"""Threads for the host's work on behalf of tenants, such as compiling grammars and computing their masks.

Such work cannot be interrupted, and on a CPU it competes with the model for cores. So there are two lanes.
Work starts in the quick lane. A tenant whose tasks take too long is moved to the slow lane for a while, whose
threads have a low priority.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from model_runtime.sampling.cpu_time import cpu_seconds

Result = TypeVar("Result")

SLOW_NICENESS = 10  # about a tenth of a core that the model also wants
# A task that overruns adds this multiple of its time to its tenant's penalty, which then runs down.
PENALTY_FACTOR = 10
FORGIVEN_PENALTY_S, LONGEST_PENALTY_S = 0.5, 20.0
# A tenant's running tasks in each lane. With two in the slow lane, one request does not hold up its others.
_QUICK_TASKS, _SLOW_TASKS = 1, 2
# While a task has been in the quick lane for this many times its limit, its tenant counts as slow.
_STUCK_FACTOR = 5


def lower_thread_priority(niceness: int) -> None:
    if sys.platform == "linux":  # elsewhere it would hold for the whole process
        os.nice(niceness)


class _Task(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]
    limit_s: float


@dataclass(eq=False, slots=True)
class _Account:
    """One tenant's tasks, and the time that they took."""

    weight: float = 1.0
    queued: dict[Hashable, deque[_Task]] = field(
        default_factory=dict
    )  # by owner, in the order of their turns
    running: dict[Hashable, bool] = field(default_factory=dict)  # by owner: whether in the slow lane
    counter: float = 0.0  # its time so far, divided by its weight
    penalty_ends_at: float = 0.0
    stuck_at: float = float("inf")

    def is_slow(self, now: float) -> bool:
        return self.penalty_ends_at - now > FORGIVEN_PENALTY_S or now > self.stuck_at


class HostPool:
    """Tenants get threads by weighted time used, and a tenant's owners take turns. Any thread may call it.

    An owner is what tasks share, such as a grammar's state. Its tasks run one at a time, in order.
    """

    def __init__(self, name: str, threads_per_lane: int) -> None:
        self._name, self._threads_per_lane = name, threads_per_lane
        self._lock = threading.Lock()
        self._lanes = {slow: threading.Condition(self._lock) for slow in (False, True)}
        self._accounts: dict[Hashable, _Account] = {}
        self._with_tasks: dict[_Account, None] = {}  # those with queued tasks
        self._floor = 0.0  # the counter of the tenant that was served last; being idle earns no credit
        self._closed = False

    def submit(
        self, tenant: Hashable, weight: float, owner: Hashable, work: Callable[[], Result], limit_s: float
    ) -> Future[Result]:
        """Queue a task, which overruns after `limit_s` of processor time. Cancel the future to drop it."""
        future: Future[Result] = Future()
        with self._lock:
            if self._closed:
                future.cancel()
                return future
            if not self._accounts:
                self._start_threads()
            account = self._accounts.get(tenant) or self._accounts.setdefault(tenant, _Account())
            account.weight, account.counter = weight, max(account.counter, self._floor)
            account.queued.setdefault(owner, deque()).append(_Task(work, future, limit_s))
            self._with_tasks[account] = None
            self._offer(account)
        return future

    def is_slow(self, tenant: Hashable) -> bool:
        account = self._accounts.get(tenant)
        return account is not None and account.is_slow(time.monotonic())

    def close(self) -> None:
        """Cancel the queued tasks. Each thread ends after its present one."""
        with self._lock:
            self._closed = True
            dropped = [task for each in self._with_tasks for tasks in each.queued.values() for task in tasks]
            for lane in self._lanes.values():
                lane.notify_all()
        for task in dropped:
            task.future.cancel()

    def _start_threads(self) -> None:
        for slow in self._lanes:
            name = f"{self._name}-{'slow' if slow else 'quick'}"
            for _ in range(self._threads_per_lane):
                threading.Thread(target=self._serve, args=(slow,), name=name, daemon=True).start()

    def _offer(self, account: _Account) -> None:
        """Wake a thread, if one of the tenant's tasks could start."""
        slow = account.is_slow(time.monotonic())
        if _next_owner(account, slow) is not None:
            self._lanes[slow].notify()

    def _serve(self, slow: bool) -> None:
        if slow:
            lower_thread_priority(SLOW_NICENESS)
        while self._run_next(slow):
            pass

    def _run_next(self, slow: bool) -> bool:
        with self._lock:
            while not self._closed and (taken := self._take(slow)) is None:
                self._lanes[slow].wait()
            if self._closed:
                return False
        assert taken is not None
        account, owner, task = taken
        began, result, error = cpu_seconds(), None, None
        try:
            result = task.work()
        except BaseException as raised:  # a panic in llguidance is no Exception
            error = raised
        with self._lock:
            self._charge(account, owner, cpu_seconds() - began, task.limit_s)
            self._offer(account)  # its next task may belong in the other lane
        if error is None:
            task.future.set_result(result)
        else:
            task.future.set_exception(error)
        return True

    def _take(self, slow: bool) -> tuple[_Account, Hashable, _Task] | None:
        """Start the task whose turn it is in one lane."""
        now = time.monotonic()
        for account in sorted(self._with_tasks, key=attrgetter("counter")):
            if account.is_slow(now) != slow:
                self._offer(account)  # its penalty may have begun or ended since its tasks were queued
                continue
            while (owner := _next_owner(account, slow)) is not None:
                tasks = account.queued.pop(owner)
                task = tasks.popleft()
                if tasks:
                    account.queued[owner] = tasks
                elif not account.queued:
                    del self._with_tasks[account]
                if task.future.set_running_or_notify_cancel():
                    account.running[owner] = slow
                    self._floor = max(self._floor, account.counter)
                    if not slow:
                        account.stuck_at = now + _STUCK_FACTOR * task.limit_s
                    for other in self._with_tasks:
                        self._offer(other)
                    return account, owner, task
        return None

    def _charge(self, account: _Account, owner: Hashable, seconds: float, limit_s: float) -> None:
        if not account.running.pop(owner):
            account.stuck_at = float("inf")
        account.counter += seconds / account.weight
        if seconds > limit_s:
            now = time.monotonic()
            ends_at = max(account.penalty_ends_at, now) + PENALTY_FACTOR * seconds
            account.penalty_ends_at = min(ends_at, now + LONGEST_PENALTY_S)


def _next_owner(account: _Account, slow: bool) -> Hashable | None:
    if sum(lane == slow for lane in account.running.values()) >= (_SLOW_TASKS if slow else _QUICK_TASKS):
        return None
    return next((owner for owner in account.queued if owner not in account.running), None)
