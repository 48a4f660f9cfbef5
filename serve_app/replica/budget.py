"""Keep a running request within its budgets, by letting the engine draw only what has been set aside."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from model_runtime.request import Delta, GenerationRequest, StopReason
from serve_app.accounting.background import in_background
from serve_app.accounting.budgets import BudgetExhausted, BudgetUnknown
from serve_app.accounting.grants import POLL_S, Grants, until_next
from serve_app.accounting.meter import Meter
from serve_app.accounting.store.holds import RENEW_S
from serve_app.accounting.usage import Usage
from serve_app.accounting.waiting import wait_at_most
from serve_app.config.price import Price
from serve_app.replica.job import Job

# How long an answer that has used its last grant keeps its slot, before it ends with "budget".
WAIT_FOR_OTHERS_S = 3.0  # to give back what they hold
WAIT_FOR_DATABASE_S = 10.0


class Allow(Protocol):
    """`Engine.allow`."""

    def __call__(self, request_id: str, more_tokens: int, *, close: bool = False) -> None: ...


class BudgetGuard:
    """For one request that has a budget. Leaving its `with` block gives back what the request did not use.

    Only `put` may be called from another thread.
    """

    def __init__(self, job: Job, grants: Grants, price: Price | None) -> None:
        self._job, self._grants, request = job, grants, job.request
        resumed = sum(len(resume.tokens) for resume in request.resume)
        self._meter = Meter(
            request.request_id,
            request.share,
            price,
            request.deadline,
            prompt_tokens=len(request.prompt),
            most_output=max(0, len(job.choices) * request.max_tokens - resumed),
            cached_tokens=job.counter.cached_tokens,
            earlier_output=job.counter.output_tokens,
            failovers=job.counter.failovers,
        )
        self._loop = asyncio.get_running_loop()
        self._running_low = asyncio.Event()
        self._wake_at = math.inf  # the count of drawn tokens at which `put` sets that event
        self.usage: Usage | None = None  # the request's record, once this replica has written one

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._grants.finish(self._meter, self.usage)

    async def reserve(self) -> StopReason | None:
        """Set the prompt and a first slice aside. See `Grants.reserve`."""
        return await self._grants.reserve(self._meter, self._job.disconnected)

    def limited_request(self) -> GenerationRequest:
        meter = self._meter
        prompt_allowance = meter.prompt_allowance if meter.needs_cache else None
        return replace(self._job.request, allowance=meter.allowed, prompt_allowance=prompt_allowance)

    def put(self, delta: Delta) -> None:
        """Count a delta on its way from the engine to the outbox."""
        meter = self._meter
        if delta.tokens:
            if meter.cached_tokens is None:
                meter.cached_tokens = delta.cached_tokens
            meter.drawn += len(delta.tokens)
            if meter.drawn >= self._wake_at and not self._loop.is_closed():
                self._wake_at = math.inf
                self._loop.call_soon_threadsafe(self._running_low.set)
        self._job.outbox.put(delta)

    @contextlib.contextmanager
    def supplying(self, allow: Allow) -> Iterator[None]:
        """Keep raising the submitted request's allowance, ahead of its need."""
        task = in_background(self._supply(allow))
        try:
            yield
        finally:
            task.cancel()

    def refuse_if_prompt_did_not_fit(self, deltas: list[Delta]) -> None:
        """Raises BudgetExhausted if the request needed more of its prompt in the cache than was there."""
        job, refusal = self._job, self._meter.prompt_refusal
        ended = any(delta.finish and delta.finish.reason == "budget" for delta in deltas)
        if ended and refusal and not (self._meter.drawn or job.answered):
            raise BudgetExhausted(refusal.tightest, refusal.renews)

    async def _supply(self, allow: Allow) -> None:
        meter, request_id = self._meter, self._job.request.request_id
        stalled_at: float | None = None
        while True:
            await self._until_due(stalled=stalled_at is not None)
            allowed = meter.allowed
            try:
                grant = await self._grants.ask(meter)
            except BudgetUnknown:
                patience_s = WAIT_FOR_DATABASE_S
            else:
                meter.accept(grant)
                patience_s = WAIT_FOR_OTHERS_S if meter.may_get_more(grant) else 0.0
            if meter.allowed > allowed:
                stalled_at = None
                allow(request_id, meter.allowed - allowed)
            elif meter.drawn >= allowed and meter.wants_more:
                stalled_at = stalled_at or time.monotonic()
                if time.monotonic() - stalled_at >= patience_s:
                    return allow(request_id, 0, close=True)
            elif meter.drawn >= meter.ask_again_at:
                meter.ask_again_at = allowed

    async def _until_due(self, *, stalled: bool) -> None:
        """Sleep until half of the last grant is used, or after a refusal all of it, or a renewal is due."""
        meter = self._meter
        self._running_low.clear()
        if meter.wants_more and not stalled:
            wake_at = self._wake_at = meter.ask_again_at
            if meter.drawn >= wake_at:
                return
        await wait_at_most(self._running_low, until_next(POLL_S if stalled else RENEW_S))
