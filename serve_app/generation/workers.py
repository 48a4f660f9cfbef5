"""Threads for what must not block the event loop: parsing, templating, tokenizing and checking grammars."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS = 32
_THREADS_PER_TENANT = 4


class Workers:
    """No tenant can take them all, however heavy its requests."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="prepare")
        self._lanes: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_THREADS_PER_TENANT)
        )

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        lane = self._lanes[tenant]
        await lane.acquire()
        future = asyncio.get_running_loop().run_in_executor(self._pool, work)

        def release(done: asyncio.Future[T]) -> None:
            lane.release()
            done.exception()  # nobody else reads it after a hang-up

        # A thread cannot be stopped, so its lane stays taken even if the caller has gone.
        future.add_done_callback(release)
        return await asyncio.shield(future)
