"""The background task by which a replica or an ingress keeps the ledger informed."""

import asyncio
import contextlib
import logging
import secrets
from typing import Protocol

from serve_app.accounting.background import in_background
from serve_app.accounting.budgets import account_of
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown
from serve_app.accounting.reports import (
    Increments,
    IngressState,
    ReplicaState,
    Report,
    ReportReply,
    SlotDemand,
)
from serve_app.observability.metrics import Counts

logger = logging.getLogger(__name__)

IDLE_S = 1.0  # between reports when nothing happens
SOON_S = 0.25  # the least time between reports that nobody waits for


class ReportSource(Protocol):
    """A replica or an ingress, as its Reporter sees it."""

    def current_state(self) -> tuple[ReplicaState | IngressState, dict[str, SlotDemand]]:
        """The state for the next report, and the slots that are held and wanted, by tenant."""

    def on_reply(self, reply: ReportReply) -> None:
        """Act on the ledger's answer. By default, do nothing."""
        return None


class Reporter:
    """Sends one report at a time, and keeps its counts and charges until the ledger acknowledges them."""

    def __init__(self, breaker: LedgerCircuitBreaker, source: ReportSource) -> None:
        self.breaker, self._source = breaker, source
        self._source_id = secrets.token_hex(8)
        self._number = 0
        self._pending = Increments(1)
        self._unacknowledged: Increments | None = None
        self._due = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._planned = 0.0  # the timer's time, which uvloop's handle lacks if it was already past
        self._last_sent = 0.0
        self._next_delivery = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def counts(self) -> Counts:
        return self._pending.counts

    @property
    def overdue(self) -> bool:
        """The ledger is down, or has left a report unanswered for longer than a request should wait."""
        silent_s = asyncio.get_running_loop().time() - self._last_sent
        return not self.breaker.up or (
            self._unacknowledged is not None and silent_s >= self.breaker.max_wait_s
        )

    def charge(self, tenant: str, key_id: str | None, tokens: int) -> None:
        """Count tokens against the `tokens_per_minute` of a tenant, and of its key."""
        for account in {tenant, account_of(tenant, key_id)}:
            self._pending.charges[account] += tokens

    def start(self) -> None:
        if self._task is None:
            self._task = in_background(self._run())

    def report_soon(self, gap_s: float = SOON_S) -> None:
        """Report once `gap_s` have passed since the last report, unless one is planned sooner."""
        loop = asyncio.get_running_loop()
        when = self._last_sent + (gap_s if self.breaker.up else max(gap_s, SOON_S))
        if self._timer is None or when < self._planned:
            if self._timer:
                self._timer.cancel()
            self._timer, self._planned = loop.call_at(when, self._due.set), when

    async def flush(self) -> None:
        """Wait, briefly at most, until the ledger has all that was gathered so far."""
        if self.breaker.up:
            self.report_soon(0)
            try:
                async with asyncio.timeout(self.breaker.max_wait_s):
                    await self._next_delivery.wait()
            except TimeoutError:
                self.breaker.mark_down("TimeoutError")

    async def close(self) -> None:
        """Send the last counts, and take this source's gauges away."""
        if self._task is None or self._task.done():
            return
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(LedgerDown, TimeoutError):
            async with asyncio.timeout(2 * self.breaker.max_wait_s):
                await self._send(leaving=True)

    async def _run(self) -> None:
        while True:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            self._due.clear()
            self._last_sent = asyncio.get_running_loop().time()
            delivery, self._next_delivery = self._next_delivery, asyncio.Event()
            try:
                await self._send(leaving=False)
            except LedgerDown:
                self.report_soon()
            except Exception:
                logger.exception("A report to the ledger failed")
            delivery.set()
            self.report_soon(IDLE_S)
            await self._due.wait()

    async def _send(self, *, leaving: bool) -> None:
        if self._unacknowledged:
            await self._send_one(leaving)
        await self._send_one(leaving)

    async def _send_one(self, leaving: bool) -> None:
        state, demands = self._source.current_state()
        if self._unacknowledged is None:
            self._unacknowledged, self._pending = self._pending, Increments(self._pending.number + 1)
        self._number += 1
        report = Report(
            self._source_id, self._number, self._unacknowledged, None if leaving else state, demands
        )
        reply = await self.breaker.call(lambda ledger: ledger.report(report))
        self._unacknowledged = None
        self._source.on_reply(reply)
