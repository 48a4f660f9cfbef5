"""Batch the rate-limit checks that an ingress sends to the ledger."""

import asyncio
from collections.abc import Awaitable, Callable

from serve_app.accounting.background import in_background
from serve_app.accounting.buckets import Quota, RateDecision
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown

Admission = tuple[str, Quota]  # a tenant, and its quota


class AdmissionBatcher:
    """Admissions that arrive during a call share the next one: any call costs each end a millisecond."""

    def __init__(self, send: Callable[[list[Admission]], Awaitable[list[RateDecision]]]) -> None:
        self._send = send
        self._waiting: dict[asyncio.Future[RateDecision | None], Admission] = {}
        self._sender: asyncio.Task[None] | None = None

    async def admit(self, tenant: str, quota: Quota) -> RateDecision:
        """Raises LedgerDown."""
        answer: asyncio.Future[RateDecision | None] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = (tenant, quota)
        if self._sender is None or self._sender.done():
            self._sender = in_background(self._send_all())
        try:
            decision = await answer
        finally:
            self._waiting.pop(answer, None)  # a cancelled request must not count against the quota
        if decision is None:
            raise LedgerDown
        return decision

    async def _send_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            call = asyncio.ensure_future(self._send(list(batch.values())))
            # Nobody waits longer than this, and a call that hangs must not hold up those after it.
            await asyncio.wait([call], timeout=LedgerCircuitBreaker.max_wait_s)
            answered = not call.cancel() and not call.cancelled() and call.exception() is None
            for index, answer in enumerate(batch):
                if not answer.done():
                    answer.set_result(call.result()[index] if answered else None)
