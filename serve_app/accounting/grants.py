"""How a replica asks the database for parts of budgets."""

import asyncio
import logging
import time
from collections import Counter

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING_PER_TENANT, StopReason
from serve_app.accounting.background import in_background
from serve_app.accounting.budgets import Ask, BudgetExhausted, BudgetUnknown, Grant
from serve_app.accounting.meter import Meter
from serve_app.accounting.store import holds
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.usage import Usage

logger = logging.getLogger(__name__)

POLL_S = 0.1  # between asks for what other requests may give back
_RETRY_S = 0.5  # after a failure, for which asks fail without a try
_WAIT_FOR_OTHERS_S = 2.0  # before a request that needs cache hits to fit makes do with what is free


class Grants:
    """Asks that arrive during a transaction share the next one. To be used from one event loop."""

    def __init__(self, database: Database | None) -> None:
        self._database = database
        self._queue: dict[str, tuple[Ask, asyncio.Future[Grant | None] | None]] = {}  # by holder
        self._sender: asyncio.Task[None] | None = None
        self._failed_at: float | None = None
        self._waiting: Counter[str] = Counter()  # requests that wait for others' holds, by tenant

    async def reserve(self, meter: Meter, disconnected: asyncio.Future[None]) -> StopReason | None:
        """Get a request's first grant. Return the reason if the request ends first.

        It waits while other requests hold what it needs. Raises BudgetRefusal or Overloaded.
        """
        began = time.monotonic()
        while not meter.accept(grant := await self.ask(meter)):
            step = meter.after_refusal(grant, patient=time.monotonic() - began < _WAIT_FOR_OTHERS_S)
            if step == "give up":
                raise BudgetExhausted(grant.tightest, grant.renews)
            if step == "wait":
                await self._pause(meter.tenant, disconnected)
            if disconnected.done():
                return "cancelled"
            if time.time() >= meter.deadline:
                return "timeout"
        return None

    async def ask(self, meter: Meter) -> Grant:
        """Send a meter's next ask. Raises BudgetUnknown."""
        if self._database is None or (self._failed_at and time.monotonic() - self._failed_at < _RETRY_S):
            raise BudgetUnknown
        answer: asyncio.Future[Grant | None] = asyncio.get_running_loop().create_future()
        self._send(meter.ask(time.monotonic()), answer)
        if (grant := await answer) is None:
            raise BudgetUnknown
        return grant

    def finish(self, meter: Meter, usage: Usage | None) -> None:
        """Give back what a request did not use. Storing its record does that too, but a little later."""
        if meter.asks and (usage is None or meter.scarce):
            self._send(meter.last_ask(usage), None)

    async def close(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender], timeout=1.0)
            self._sender.cancel()

    async def _pause(self, tenant: str, disconnected: asyncio.Future[None]) -> None:
        if self._waiting[tenant] >= MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        self._waiting[tenant] += 1
        try:
            await asyncio.wait([disconnected], timeout=until_next(POLL_S))
        finally:
            self._waiting -= Counter([tenant])

    def _send(self, ask: Ask, answer: asyncio.Future[Grant | None] | None) -> None:
        self._queue[ask.holder] = (ask, answer)
        if self._sender is None or self._sender.done():
            self._sender = in_background(self._send_all())

    async def _send_all(self) -> None:
        while self._queue:
            batch, self._queue = list(self._queue.values()), {}
            grants = await self._commit([ask for ask, _ in batch])
            if grants is None:  # those that came meanwhile would only wait for the same failure
                batch += self._queue.values()
                self._queue = {ask.holder: (ask, None) for ask, answer in batch if answer is None}
            for index, (_, answer) in enumerate(batch):
                if answer and not answer.done():
                    answer.set_result(grants[index] if grants else None)
            if grants is None:
                await asyncio.sleep(_RETRY_S)

    async def _commit(self, asks: list[Ask]) -> list[Grant] | None:
        assert self._database is not None
        try:
            grants = await self._database.write(
                lambda connection: holds.reserve(connection, asks, time.time())
            )
        except Exception as error:
            if self._failed_at is None:
                expected = isinstance(error, DatabaseUnavailable)
                logger.error("Requests that have a budget are refused: %s", error, exc_info=not expected)
            self._failed_at = time.monotonic()
            return None
        if self._failed_at is not None:
            logger.info("Budgets can be checked again")
        self._failed_at = None
        return grants


def until_next(period_s: float) -> float:
    """The time to the next multiple of `period_s`. Requests that sleep until then share a transaction."""
    return period_s - time.monotonic() % period_s
