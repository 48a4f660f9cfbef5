"""Ask the replicas themselves whether any works, for when the ledger knows of none."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from serve_app.accounting.background import in_background

_WAIT_S = 0.5  # with the wait for the ledger, about the time-out of a load balancer's health check
_VALID_S = 3.0


class ReplicaProbe:
    """`/health` needs no key, so its callers share one question to each model, and the last yes."""

    def __init__(self, models: Sequence[Callable[[], Awaitable[bool]]] = ()) -> None:
        self._asking: dict[Callable[[], Awaitable[bool]], asyncio.Task[None] | None] = dict.fromkeys(models)
        self._valid_until = 0.0

    async def any_works(self) -> bool:
        if time.monotonic() < self._valid_until:
            return True
        pending = set()
        for works, task in self._asking.items():
            if task is None or task.done():
                task = self._asking[works] = in_background(self._ask(works))
            pending.add(task)
        end = time.monotonic() + _WAIT_S
        while pending and self._valid_until <= (now := time.monotonic()) < end:
            _, pending = await asyncio.wait(pending, timeout=end - now, return_when=asyncio.FIRST_COMPLETED)
        return time.monotonic() < self._valid_until

    async def _ask(self, works: Callable[[], Awaitable[bool]]) -> None:
        if await works():
            self._valid_until = time.monotonic() + _VALID_S
