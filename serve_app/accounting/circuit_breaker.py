"""Calls to the ledger that never hold up a request for long."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from serve_app.accounting.ledger import LedgerClient

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_BACKGROUND_TIMEOUT_S = 5.0


class LedgerDown(Exception):
    """The ledger failed or did not answer in time."""


class LedgerCircuitBreaker:
    """After one failed call, requests stop waiting for the ledger until a background report gets through."""

    max_wait_s = 0.5  # the longest that a request waits

    def __init__(self, ledger: LedgerClient) -> None:
        self._ledger = ledger
        self.up = True

    async def call_if_up(self, call: Callable[[LedgerClient], Awaitable[Result]]) -> Result:
        """Call on behalf of a request: fail at once if the ledger is down. Raises LedgerDown."""
        if not self.up:
            raise LedgerDown
        return await self.call(call, self.max_wait_s)

    async def call(
        self, call: Callable[[LedgerClient], Awaitable[Result]], timeout_s: float | None = None
    ) -> Result:
        """Call even if the ledger is down, and note whether it answered. Raises LedgerDown."""
        try:
            async with asyncio.timeout(timeout_s or _BACKGROUND_TIMEOUT_S):
                result = await call(self._ledger)
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # this task was cancelled, rather than the remote call
            self.mark_down(type(error).__name__)
            raise LedgerDown from error
        if not self.up:
            logger.info("The ledger answers again")
        self.up = True
        return result

    def mark_down(self, cause: str) -> None:
        if self.up:
            logger.warning("The ledger does not answer (%s); until it does, quotas hold per process", cause)
        self.up = False
