"""Shares a model that runs one call at a time between tenants, by the time that each has used."""

import asyncio
import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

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


class Part(NamedTuple):
    """What one request brings to a turn."""

    kind: Hashable  # only parts of one kind share a turn
    size: float  # as a share of a full turn, above 0
    inputs: Any = None


class _Waiting(NamedTuple):
    part: Part
    called: asyncio.Future[None]  # its own turn has come, or another's has taken it along
    outcome: asyncio.Future[Any]


class Turns:
    """The tenant with the least time for its weight goes next, and within it the lowest priority.

    Flex requests get a turn only when no other waits. Use it from one event loop.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.busy_s = 0.0
        self._clock = clock
        self._began_at: float | None = None
        self._waiting: dict[Ticket, _Waiting] = {}
        self._batch: dict[Ticket, _Waiting] = {}  # of the present turn; the first is the one that runs it
        self._counters: dict[tuple[bool, str], float] = {}  # seconds divided by weight, by tier and tenant
        self._floors = {False: 0.0, True: 0.0}  # the counter of the last served; being idle earns no credit

    @property
    def age_s(self) -> float:
        """How long the present turn has taken."""
        return 0.0 if self._began_at is None else self._clock() - self._began_at

    async def run(self, ticket: Ticket, work: Callable[[], Result]) -> Result:
        """Wait for a turn, and call `work` on a thread. Do not cancel it, since the thread would go on."""
        return await self.run_together(ticket, Part(ticket, 1.0), lambda _: [work()])

    async def run_together(
        self, ticket: Ticket, part: Part, work: Callable[[list[Part]], Sequence[Result | Exception]]
    ) -> Result:
        """Like `run`, but waiting parts of the same kind fill the turn, and share its time by their sizes.

        `work` is called for only one of them, and gives an outcome for each.
        """
        account = (ticket.flex, ticket.share.tenant)
        self._counters[account] = max(self._counters.get(account, 0.0), self._floors[ticket.flex])
        own = await self._wait(ticket, part)
        if next(iter(self._batch), None) is ticket:
            await self._take_turn(ticket, work)
        result: Result = await own.outcome
        return result

    async def _take_turn(self, first: Ticket, work: Callable[[list[Part]], Sequence[object]]) -> None:
        batch, tier = self._batch, first.flex
        parts = [waiting.part for waiting in batch.values()]
        self._floors[tier] = max(self._floors[tier], self._counters[tier, first.share.tenant])
        self._began_at = self._clock()
        for ticket in batch:
            ticket.first_turn_at = ticket.first_turn_at or time.monotonic()
        try:
            outcomes = await asyncio.to_thread(work, parts)
        except Exception as error:
            outcomes = [error] * len(parts)
        seconds, self._began_at, self._batch = self.age_s, None, {}
        self.busy_s += seconds
        for (ticket, waiting), outcome in zip(batch.items(), outcomes, strict=True):
            own_s = seconds * waiting.part.size / sum(part.size for part in parts)
            ticket.device_seconds += own_s
            self._counters[tier, ticket.share.tenant] += own_s / ticket.share.weight
            if isinstance(outcome, Exception):
                waiting.outcome.set_exception(outcome)
            else:
                waiting.outcome.set_result(outcome)
        # Not at once, so that these requests can ask for their next turns first.
        asyncio.get_running_loop().call_soon(self._grant)

    async def _wait(self, ticket: Ticket, part: Part) -> _Waiting:
        timeout_s = ticket.deadline - time.time()
        if ticket.abandoned.done() or timeout_s <= 0:
            raise TurnMissed
        loop = asyncio.get_running_loop()
        own = self._waiting[ticket] = _Waiting(part, loop.create_future(), loop.create_future())
        loop.call_soon(self._grant)
        await asyncio.wait(
            [own.called, ticket.abandoned], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
        )
        if not own.called.done():
            del self._waiting[ticket]
            raise TurnMissed
        return own

    def _grant(self) -> None:
        if self._batch or not self._waiting:
            return
        line = sorted(self._waiting, key=self._place_in_line)
        flex, kind, room = line[0].flex, self._waiting[line[0]].part.kind, 1.0
        for ticket in line:
            part = self._waiting[ticket].part
            if not self._batch or (ticket.flex == flex and part.kind == kind and part.size <= room):
                room -= part.size
                self._batch[ticket] = self._waiting.pop(ticket)
                self._batch[ticket].called.set_result(None)

    def _place_in_line(self, ticket: Ticket) -> tuple[bool, float, str, int, int]:
        tenant = ticket.share.tenant
        return ticket.flex, self._counters[ticket.flex, tenant], tenant, ticket.priority, ticket.serial
