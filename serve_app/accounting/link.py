"""Calls to the ledger that never hold up a request for long."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from serve_app.accounting.ledger import LedgerClient

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_PATIENT_S = 5.0

_tasks: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def in_background(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Start a task outside the current request's context, since Ray cancels a hung-up request's own calls."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class LedgerDown(Exception):
    pass


class LedgerLink:
    """After one failed call, requests stop waiting for the ledger until a background report gets through."""

    prompt_s = 0.5  # the longest that a request waits

    def __init__(self, ledger: LedgerClient) -> None:
        self._ledger = ledger
        self.up = True

    async def promptly(self, call: Callable[[LedgerClient], Awaitable[Result]]) -> Result:
        if not self.up:
            raise LedgerDown
        return await self.patiently(call, self.prompt_s)

    async def patiently(
        self, call: Callable[[LedgerClient], Awaitable[Result]], timeout_s: float | None = None
    ) -> Result:
        try:
            async with asyncio.timeout(timeout_s or _PATIENT_S):
                result = await call(self._ledger)
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # aimed at the caller, not passed on from a call that was cancelled far away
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
