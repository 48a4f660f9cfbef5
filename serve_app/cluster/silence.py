"""Tell a replica that has gone silent from one that is slow.

Two things keep slowness from counting. Silence is the replica's, not a call's: in a burst, a call can wait
minutes for its turn at a replica that is answering others. And it is counted in ticks of this event loop,
not by the clock: while this process is starved or frozen, it could not have heard anything.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from serve_app.accounting.background import in_background
from serve_app.cluster.dispatch import Dispatch, Router
from serve_app.cluster.failover import ReplicaLost

TICK_S = 1.0
SILENT_TICKS = 30  # after which a replica counts as lost; a node that vanishes closes no connection

Result = TypeVar("Result")


@dataclass(slots=True)
class _Wait:
    timeout: asyncio.Timeout
    deadline: float
    ticks: int = 0


class SilenceWatch:
    """Watches one ingress's calls to one model. While any waits, `on_tick` is given the model's router."""

    def __init__(self, on_tick: Callable[[Router], None]) -> None:
        self._on_tick = on_tick
        self._waits: dict[Dispatch, _Wait] = {}
        self._silent_ticks: dict[str | None, int] = {}  # by replica
        self._ticking: asyncio.Task[None] | None = None

    def heard(self, dispatch: Dispatch) -> None:
        self._silent_ticks.pop(dispatch.replica, None)

    async def wait(self, dispatch: Dispatch, message: Awaitable[Result], deadline: float) -> Result:
        """Await a call's next message. Raises ReplicaLost if its replica goes silent first."""
        if self._ticking is None or self._ticking.done():
            self._ticking = in_background(self._run())
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._waits[dispatch] = _Wait(timeout, deadline)
                return await message
        except TimeoutError:
            if timeout.expired():
                raise ReplicaLost from None
            raise
        finally:
            self._waits.pop(dispatch, None)

    async def _run(self) -> None:
        while self._waits:
            await asyncio.sleep(TICK_S)
            self.tick()

    def tick(self) -> None:
        """Time spent waiting for a replica to start does not count, nor time in which nobody listens."""
        sent = [(call, wait) for call, wait in self._waits.items() if call.replica and call.router]
        self._silent_ticks = {call.replica: self._silent_ticks.get(call.replica, 0) + 1 for call, _ in sent}
        router, now = None, time.time()
        for call, wait in sent:
            assert call.replica and call.router
            router = call.router
            wait.ticks += 1
            if silent := self._silent_ticks[call.replica] > SILENT_TICKS:
                router.distrust(call.replica)
            # A call that is stuck by itself must still end.
            if silent or (wait.ticks > SILENT_TICKS and now > wait.deadline):
                del self._waits[call]
                wait.timeout.reschedule(0)
        if router:
            self._on_tick(router)
