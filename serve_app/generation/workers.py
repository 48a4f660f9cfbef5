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
    """A thread pool of which each tenant may use only a few threads at a time."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="prepare")
        self._permits: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_THREADS_PER_TENANT)
        )

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        permit = self._permits[tenant]
        await permit.acquire()
        future = asyncio.get_running_loop().run_in_executor(self._pool, work)

        def release(done: asyncio.Future[T]) -> None:
            permit.release()
            done.exception()  # nobody else reads it after a hang-up

        # A thread cannot be stopped, so its permit stays taken even if the caller has gone.
        future.add_done_callback(release)
        return await asyncio.shield(future)
