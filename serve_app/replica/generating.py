"""One engine as a `ModelService`: it takes each request from arrival to its usage record."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from model_runtime.errors import EngineStopped, Overloaded
from model_runtime.request import Delta, Finish, GenerationRequest, StopReason
from model_runtime.status import EngineStatus
from serve_app.accounting.background import run_to_end
from serve_app.accounting.budgets import budgets_of, key_id_of
from serve_app.accounting.leases import Lease, Leases
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.reports import ReplicaState, ReportReply, SlotDemand
from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import UsageCounter
from serve_app.config.price import Price
from serve_app.replica import engine_stats
from serve_app.replica.base import Replica, stall
from serve_app.replica.budget import BudgetGuard
from serve_app.replica.job import FIRST_BATCH_S, Job
from serve_app.replica.preparing import Preparing
from serve_app.replica.service import HandedBack, Unavailable
from serve_app.replica.streams import Flusher
from serve_app.replica.submitted import Submitted

_LEASE_POLL_S = 0.1  # between reports while requests wait for slots that another replica may free
_ROOM_POLL_S = 0.25  # between tries to enter an engine whose queue is full
_STOPPED = "The replica has stopped."


class RunningEngine(Protocol):
    """The part of `model_runtime.engine.engine.Engine` that a replica uses."""

    @property
    def window(self) -> int: ...

    def check(self, request: GenerationRequest) -> None: ...

    def submit(self, request: GenerationRequest, sink: Callable[[Delta], None]) -> None: ...

    def cancel(self, request_id: str) -> None: ...

    def allow(self, request_id: str, more_tokens: int, *, close: bool = False) -> None: ...

    def drop_cache(self, tenant: str) -> Future[None]: ...

    def set_adapters(self, sources: Mapping[str, str]) -> None: ...

    def status(self) -> EngineStatus: ...

    def close(self) -> None: ...


class GeneratingReplica(Replica):
    """A stream's output is charged as it is sent, and everything else when the request ends.

    If this replica dies, the ingress has thus seen all that was charged, and the next one can leave it out.
    """

    def __init__(
        self,
        engine: RunningEngine,
        model: str,
        replica: str,
        ledger: LedgerClient,
        *,
        stream_interval_ms: float = 50,
        usage_log: str | Path | None = None,
        database: Database | None = None,
        price: Price | None = None,
    ) -> None:
        super().__init__(model, replica, ledger, usage_log, database, price)
        self._engine, self._interval_s = engine, stream_interval_ms / 1000
        self._leases = Leases()
        self._submitted = Submitted()
        self._preparing = Preparing()
        self._reported_demands: dict[str, SlotDemand] = {}
        self._reported_status: EngineStatus | None = None
        self._closing = False
        self._flex_requests = 0

    @cached_property
    def _flusher(self) -> Flusher:
        return Flusher(self._interval_s)  # made on first use, since it needs the running event loop

    @property
    def capacity(self) -> int:
        return self._engine.status().num_slots

    @property
    def flex_requests(self) -> int:
        return self._flex_requests

    def demand(self, open_calls: int) -> float:
        return engine_stats.engine_demand(self._engine.status())

    def fault(self, stall_timeout_s: float) -> str | None:
        status = self._engine.status()
        return status.failure or stall(status.step_age_s, stall_timeout_s)

    async def close(self) -> None:
        """Stop the engine. Requests that are still open get Unavailable."""
        self._closing = True
        self._preparing.close()
        await asyncio.to_thread(self._engine.close)
        await super().close()

    async def window(self) -> int:
        return self._engine.window

    async def drop_cache(self, tenant: str, replica: str) -> bool:
        await asyncio.wrap_future(self._engine.drop_cache(tenant))
        return replica == self._replica

    def set_adapters(self, sources: Mapping[str, str]) -> None:
        self._engine.set_adapters(sources)

    def queued(self) -> list[Job]:
        """The requests that could move to another replica."""
        return self._submitted.movable(self._engine.status())

    def hand_back(self, count: int) -> None:
        """End up to `count` queued requests with HandedBack, and without a record."""
        for job in self.queued()[: max(count, 0)]:
            job.hand_back.set_result(None)

    async def generate(
        self, request: GenerationRequest, *, stream: bool, earlier: UsageCounter | None = None
    ) -> AsyncGenerator[list[Delta], None]:
        """See `ModelService.generate`. `earlier` is what the ingress received from replicas that died."""
        self.start()
        choices = [resume.choice for resume in request.resume] or list(range(request.settings.n))
        # Flex work takes no lease, which would keep its tenant's other requests waiting.
        lease = None if request.flex else self._leases.request(request.share, len(choices), request.priority)
        outbox = self._flusher.open(len(choices), stream=stream)
        job = Job(request, self._replica, choices, outbox, earlier.copy() if earlier else UsageCounter())
        last_batch = run_to_end(self._run_noted(job, lease))
        last_batch.add_done_callback(lambda _: outbox.due.set())
        self._flex_requests += request.flex
        try:
            while True:
                await outbox.due.wait()
                outbox.due.clear()
                if last_batch.done():
                    yield last_batch.result()
                    return
                if (batch := self._next_batch(job)) is not None:
                    yield batch
        finally:
            self._flex_requests -= request.flex
            job.disconnected.set_result(None)

    def _next_batch(self, job: Job) -> list[Delta] | None:
        """Return any batch but the last, which is sent only after the usage record is written."""
        if job.hand_back.done():
            return None
        deltas = job.outbox.take()
        finishes = [delta.finish for delta in deltas if delta.finish]
        open_choices = sum(choice not in job.counter.finishes for choice in job.choices) if finishes else 1
        if len(finishes) >= open_choices or any(map(self._is_failure, finishes)):
            job.outbox.deltas.extendleft(reversed(deltas))
            return None
        if job.answered and not deltas:
            return None
        if not job.answered:
            job.answered = True
            self._reporter.report_soon()
        if tokens := sum(len(delta.tokens) for delta in deltas):
            self._reporter.charge(job.request.share.tenant, key_id_of(job.request.share), tokens)
        return job.to_batch(deltas)

    def _is_failure(self, finish: Finish) -> bool:
        """Whether the choice ended because of this replica, and should resume on another."""
        return finish.replica_failed or (self._closing and finish.reason in ("cancelled", "error"))

    async def _run_noted(self, job: Job, lease: Lease | None) -> list[Delta]:
        """Keep a note of what has been sent, which becomes the record if this process is killed."""
        so_far = partial(
            job.counter.usage, job.request, self._model, replica=self._replica, cut_short="error"
        )
        budget = BudgetGuard(job, self._grants, self._price) if budgets_of(job.request.share) else None
        with self._usage.open_request(so_far, job.request.deadline), budget or contextlib.nullcontext():
            return await self._run_and_record(job, lease, budget)

    async def _run_and_record(self, job: Job, lease: Lease | None, budget: BudgetGuard | None) -> list[Delta]:
        """Run the request, record its usage, and return its last batch. A refusal leaves no record."""
        try:
            reason = await budget.reserve() if budget else None
            if reason or (lease and (reason := await self._wait_for_lease(job, lease))):
                job.end_unstarted(reason)
            else:
                async with self._submitted.holding(job) as may_run:
                    if may_run:
                        await self._run(job, budget)
                    else:
                        job.end_unstarted("cancelled")
        finally:
            self._flusher.close(job.outbox)
            if lease:
                self._leases.release(lease)
                self._ask_for_slots()
        deltas = job.outbox.take()
        if not job.disconnected.done() and job.hand_back.done():
            raise HandedBack
        if not job.disconnected.done() and any(self._is_failure(d.finish) for d in deltas if d.finish):
            raise Unavailable(_STOPPED)  # whoever takes the request over writes its record
        if budget:
            budget.refuse_if_prompt_did_not_fit(deltas)
        charged_tokens = job.counter.output_tokens
        batch = job.to_batch(deltas)
        duration_s = time.monotonic() - job.arrived
        usage = job.counter.usage(job.request, self._model, replica=self._replica, duration_s=duration_s)
        self._usage.record(usage, charged_tokens)
        if budget:
            budget.usage = usage
        job.record_metrics(self._reporter.counts, usage)
        await self._deliver_charges(job.request.share)
        return batch

    async def _run(self, job: Job, budget: BudgetGuard | None) -> None:
        """Submit the request, and wait until the engine has finished each of its choices."""
        try:
            if reason := await self._submit(job, budget):
                return job.end_unstarted(reason)
        except EngineStopped:
            raise Unavailable(_STOPPED) from None
        except Exception as refusal:
            if not job.answered:
                raise
            return job.end_unstarted("error", str(refusal))
        if job.outbox.stream:
            asyncio.get_running_loop().call_later(FIRST_BATCH_S, job.begin_stream)
        ends = [job.outbox.ended, job.disconnected, job.hand_back]
        with budget.supplying(self._engine.allow) if budget else contextlib.nullcontext():
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not job.outbox.ended.done():
            self._engine.cancel(job.request.request_id)
            await job.outbox.ended

    async def _submit(self, job: Job, budget: BudgetGuard | None) -> StopReason | None:
        """A stream that has begun waits for room in a full engine. Return the reason if it ends meanwhile."""
        request, sink = (budget.limited_request(), budget.put) if budget else (job.request, job.outbox.put)
        while True:
            try:
                submit = partial(self._engine.submit, sink=sink)
                return await self._preparing.call(submit, request, job.disconnected)
            except Overloaded:
                if not job.answered:
                    raise
            await asyncio.wait([job.disconnected], timeout=_ROOM_POLL_S)
            if job.disconnected.done():
                return "cancelled"
            if self._closing:
                raise EngineStopped
            if time.time() >= job.request.deadline:
                return "timeout"

    async def _wait_for_lease(self, job: Job, lease: Lease) -> StopReason | None:
        """Wait until the tenant is within its `max_slots`. Return the reason if the request ends first."""
        self._ask_for_slots()
        check_at = job.arrived + FIRST_BATCH_S
        while not lease.granted.done() and not job.disconnected.done():
            if self._closing:
                raise Unavailable(_STOPPED)
            if (left_s := job.request.deadline - time.time()) <= 0:
                break
            if time.monotonic() >= check_at:
                # Refuse bad input before the stream begins. This may compile a grammar a second time,
                # so it is done only for requests that have to wait.
                try:
                    await self._preparing.call(self._engine.check, job.request, job.disconnected)
                except EngineStopped:
                    raise Unavailable(_STOPPED) from None
                job.begin_stream()
                check_at = math.inf
            either = [lease.granted, job.disconnected]
            timeout_s = min(left_s, self._reporter.breaker.max_wait_s / 2, check_at - time.monotonic())
            await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if self._reporter.overdue:
                self._leases.grant_locally()
        job.lease_wait_s = time.monotonic() - job.arrived
        if job.disconnected.done():
            return "cancelled"
        return None if lease.granted.done() else "timeout"

    def _ask_for_slots(self) -> None:
        if self._reporter.overdue:
            self._leases.grant_locally()
        self._reporter.report_soon(0)

    def current_state(self) -> tuple[ReplicaState, dict[str, SlotDemand]]:
        status = self._engine.status()
        engine_stats.count_work(self._reporter.counts, self._model, self._reported_status, status)
        self._reported_status, self._reported_demands = status, self._leases.demands()
        outside = Counter(self._leases.waiting()) + self._preparing.waiting()
        state = engine_stats.replica_state(self._model, self._replica, self._engine.window, status, outside)
        if state.slots or state.waiting:
            self._reporter.report_soon()
        return state, self._reported_demands

    def on_reply(self, reply: ReportReply) -> None:
        self._leases.grant(reply.slots, self._reported_demands)
        if self._leases.waiting():
            self._reporter.report_soon(_LEASE_POLL_S)
