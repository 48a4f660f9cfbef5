"""Threads for what must not block the event loop: parsing, templating, tokenizing and encoding responses.

A thread cannot be stopped from outside, so work that can be long calls `checkpoint` as it goes.
"""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

from serve_app.generation.host_time import HostTime
from serve_app.generation.shared_pool import SharedPool

T = TypeVar("T")

_THREADS = 64
_THREADS_PER_TENANT = 4
_SLICE_S = 0.005  # how long a job runs before it is charged
FREE_S = 0.003  # of each job of a request for a model: the replica's fair shares limit how many those are
_ITEMS_PER_CHECK = 256
_RECHECK_S = 0.5  # how often a job that waits for its turn looks whether its tenant is now alone


class _Job:
    def __init__(
        self, host_time: HostTime, tenant: str, weight: float, free_s: float, tenant_lock: threading.Lock
    ) -> None:
        self.tenant_lock = tenant_lock
        self.abandoned = threading.Event()
        self.slice_ends = 0.0
        self._host_time, self._tenant, self._weight = host_time, tenant, weight
        self._charged_s = free_s  # its thread's processor time is paid for up to here

    def run(self, work: Callable[[], T]) -> T:
        self._charged_s += time.thread_time()
        token = _current.set(self)
        try:
            self.wait_for_turn()
            return work()
        finally:
            _current.reset(token)
            self.charge()

    def charge(self, elsewhere_s: float = 0.0) -> None:
        here_s = max(0.0, time.thread_time() - self._charged_s)
        self._charged_s += here_s
        if used_s := here_s + elsewhere_s:
            self._host_time.charge(self._tenant, self._weight, used_s)

    def wait_for_turn(self) -> None:
        while not self.abandoned.is_set():
            if not (wait_s := self._host_time.wait_s(self._tenant)):
                self.slice_ends = time.monotonic() + _SLICE_S
                return
            self.abandoned.wait(min(wait_s, _RECHECK_S))
        raise asyncio.CancelledError


_current: ContextVar[_Job | None] = ContextVar("job", default=None)


def checkpoint() -> None:
    """In a worker: wait here if the tenant is over its share, and end the job if its request has ended.

    It costs little, and does nothing in other threads. Do not call it while holding a lock.
    """
    if (job := _current.get()) and time.monotonic() >= job.slice_ends:
        job.charge()
        job.wait_for_turn()


def checked(items: Iterable[T]) -> Iterator[T]:
    """The same items, with a `checkpoint` now and then. For long loops of small steps."""
    remaining = iter(items)
    while batch := list(islice(remaining, _ITEMS_PER_CHECK)):
        checkpoint()
        yield from batch


def charge(used_s: float) -> None:
    """In a worker: count processor time that another thread or process spent on this job."""
    if job := _current.get():
        job.charge(used_s)


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """In a worker: a tenant's jobs take turns at this block, which uses something that all tenants need."""
    job = _current.get()
    with job.tenant_lock if job else contextlib.nullcontext():
        if job:
            job.wait_for_turn()
        yield


class Workers:
    """A thread pool of which each tenant may use a few threads, and its share of `host_time`."""

    def __init__(self, cores: float = 1.0) -> None:
        self.host_time = HostTime(cores)
        self._executor = ThreadPoolExecutor(_THREADS, thread_name_prefix="prepare")
        self._threads = SharedPool(_THREADS, max_per_tenant=_THREADS_PER_TENANT)
        self._tenant_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    async def run(self, tenant: str, work: Callable[[], T], *, weight: float = 1.0, free_s: float = 0.0) -> T:
        """Cancelling this ends `work` at its next checkpoint."""
        thread = await self._threads.take(tenant, 1)
        job = _Job(self.host_time, tenant, weight, free_s, self._tenant_locks[tenant])
        future = asyncio.get_running_loop().run_in_executor(self._executor, job.run, work)

        def release(done: asyncio.Future[T]) -> None:
            thread.release()
            if not done.cancelled():
                done.exception()  # nobody else reads it after a hang-up

        future.add_done_callback(release)
        try:
            return await asyncio.shield(future)
        finally:
            job.abandoned.set()
