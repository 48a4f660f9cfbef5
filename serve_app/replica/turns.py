"""Shares a model that runs one call at a time between tenants, by the time that each has used."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from model_runtime.request import Share

Result = TypeVar("Result")

_serials = itertools.count()


class TurnMissed(Exception):
    """The request was abandoned, or its deadline passed, while it waited for a turn."""


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in line, for all its turns."""

    share: Share
    priority: int
    flex: bool
    deadline: float  # Unix time
    abandoned: asyncio.Future[None] = field(default_factory=asyncio.Future)
    serial: int = field(default_factory=_serials.__next__)
    first_turn_at: float | None = None  # on the monotonic clock
    device_seconds: float = 0.0


class Turns:
    """The tenant with the least time for its weight goes next, and within it the lowest priority.

    Flex requests get a turn only when no other waits. Use it from one event loop.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.busy_s = 0.0
        self._clock = clock
        self._began_at: float | None = None
        self._taken = False
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._counters: dict[tuple[bool, str], float] = {}  # seconds divided by weight, by tier and tenant
        self._floors = {False: 0.0, True: 0.0}  # the counter of the last served; being idle earns no credit

    @property
    def age_s(self) -> float:
        """How long the present turn has taken."""
        return 0.0 if self._began_at is None else self._clock() - self._began_at

    async def run(self, ticket: Ticket, work: Callable[[], Result]) -> Result:
        """Wait for a turn, and call `work` on a thread. Do not cancel it, since the thread would go on."""
        account = (ticket.flex, ticket.share.tenant)
        self._counters[account] = max(self._counters.get(account, 0.0), self._floors[ticket.flex])
        await self._wait(ticket)
        self._floors[ticket.flex] = max(self._floors[ticket.flex], self._counters[account])
        self._began_at = self._clock()
        ticket.first_turn_at = ticket.first_turn_at or time.monotonic()
        try:
            return await asyncio.to_thread(work)
        finally:
            seconds, self._began_at, self._taken = self.age_s, None, False
            self.busy_s += seconds
            ticket.device_seconds += seconds
            self._counters[account] += seconds / ticket.share.weight
            # Not at once, so that this request can ask for its next turn first.
            asyncio.get_running_loop().call_soon(self._grant)

    async def _wait(self, ticket: Ticket) -> None:
        timeout_s = ticket.deadline - time.time()
        if ticket.abandoned.done() or timeout_s <= 0:
            raise TurnMissed
        loop = asyncio.get_running_loop()
        granted = self._waiting[ticket] = loop.create_future()
        loop.call_soon(self._grant)
        await asyncio.wait(
            [granted, ticket.abandoned], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
        )
        if not granted.done():
            del self._waiting[ticket]
            raise TurnMissed

    def _grant(self) -> None:
        if self._waiting and not self._taken:
            self._taken = True
            self._waiting.pop(min(self._waiting, key=self._place_in_line)).set_result(None)

    def _place_in_line(self, ticket: Ticket) -> tuple[bool, float, str, int, int]:
        tenant = ticket.share.tenant
        return ticket.flex, self._counters[ticket.flex, tenant], tenant, ticket.priority, ticket.serial
