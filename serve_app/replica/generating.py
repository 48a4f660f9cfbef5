"""One engine as a ModelService: it streams, charges, records usage and reports to the ledger. Free of Ray."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from model_runtime.request import Delta, EngineStopped, Finish, GenerationRequest, Overloaded, StopReason
from model_runtime.status import EngineStatus, TenantWork
from serve_app.accounting.background import in_background
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker
from serve_app.accounting.leases import Lease, Leases
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.reporter import Reporter
from serve_app.accounting.reports import ReplicaState, ReportReply, SlotDemand
from serve_app.accounting.usage import MeteredShare, UsageCounter, UsageLog
from serve_app.observability import metrics
from serve_app.replica.service import Unavailable
from serve_app.replica.streams import Flusher, Outbox, coalesce

_FIRST_BATCH_S = 0.25  # after which a stream that has no token yet gets an empty batch
_LEASE_POLL_S = 0.1  # between reports while requests wait for slots that another replica may free
_ROOM_POLL_S = 0.25  # between tries to enter an engine whose queue is full
_STOPPED = "The replica has stopped."


class RunningEngine(Protocol):
    """What this module needs of `model_runtime.engine.engine.Engine`."""

    @property
    def window(self) -> int: ...

    def check(self, request: GenerationRequest) -> None: ...

    def submit(self, request: GenerationRequest, sink: Callable[[Delta], None]) -> None: ...

    def cancel(self, request_id: str) -> None: ...

    def status(self) -> EngineStatus: ...

    def close(self) -> None: ...


@dataclass(eq=False, slots=True)
class _Job:
    request: GenerationRequest
    choices: list[int]
    outbox: Outbox
    counter: UsageCounter  # of what has left the outbox
    lease: Lease | None
    hung_up: asyncio.Future[None]
    arrived: float
    lease_wait_s: float = 0.0
    answered: bool = False  # a batch has gone out


class GeneratingReplica:
    """A stream's output is charged as it is sent, and all else when the request ends.

    So the ingress has seen what a dead replica has charged, and the next replica does not charge it again.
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
    ) -> None:
        self._engine, self._model, self._replica = engine, model, replica
        self._interval_s = stream_interval_ms / 1000
        self._breaker = LedgerCircuitBreaker(ledger)
        self._reporter = Reporter(self._breaker, self)
        self._usage = UsageLog(usage_log, self._reporter)
        self._leases = Leases()
        self._asked: dict[str, SlotDemand] = {}
        self._counted: EngineStatus | None = None
        self._closing = False

    @cached_property
    def _flusher(self) -> Flusher:
        return Flusher(self._interval_s)

    def start(self) -> None:
        """Begin reporting, on the running event loop."""
        self._reporter.start()

    async def close(self) -> None:
        """Stop the engine. Requests that are still open get Unavailable."""
        self._closing = True
        await asyncio.to_thread(self._engine.close)
        await self._reporter.close()

    async def window(self) -> int:
        return self._engine.window

    async def generate(
        self, request: GenerationRequest, *, stream: bool, earlier: UsageCounter | None = None
    ) -> AsyncGenerator[list[Delta], None]:
        """As ModelService's. `earlier` is what the ingress received from replicas that have died."""
        self.start()
        choices = [resume.choice for resume in request.resume] or list(range(request.settings.n))
        lease = self._leases.request(request.share, len(choices))
        outbox = self._flusher.open(len(choices), stream=stream)
        counter = earlier.copy() if earlier else UsageCounter()
        job = _Job(request, choices, outbox, counter, lease, asyncio.Future(), time.monotonic())
        # A task of its own sees the request to its end, whatever becomes of this generator.
        life = in_background(self._see_through(job))
        life.add_done_callback(lambda _: outbox.due.set())
        life.add_done_callback(lambda _: life.cancelled() or life.exception())  # unread after a hang-up
        try:
            while True:
                await outbox.due.wait()
                outbox.due.clear()
                if life.done():
                    yield life.result()
                    return
                if (batch := self._next_batch(job)) is not None:
                    yield batch
        finally:
            job.hung_up.set_result(None)

    def _next_batch(self, job: _Job) -> list[Delta] | None:
        """The last batch is not made here: it follows the request's record."""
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
            self._reporter.charges[job.request.share.tenant] += tokens
        return self._hand_over(job, deltas)

    def _hand_over(self, job: _Job, deltas: list[Delta]) -> list[Delta]:
        batch = coalesce(deltas)
        for index, delta in enumerate(batch):
            if finish := delta.finish:
                finish = replace(finish, replica=self._replica, queue_s=finish.queue_s + job.lease_wait_s)
                if job.request.resume and job.counter.cached_tokens is not None:  # as the record will say
                    finish = replace(finish, cached_tokens=job.counter.cached_tokens)
                batch[index] = replace(delta, finish=finish)
        job.counter.add(batch)
        return batch

    def _is_failure(self, finish: Finish) -> bool:
        return finish.replica_failed or (self._closing and finish.reason in ("cancelled", "error"))

    async def _see_through(self, job: _Job) -> list[Delta]:
        """Run the request, settle it, and give its last batch. A refusal leaves no record."""
        try:
            await self._run(job)
        finally:
            self._flusher.close(job.outbox)
            if job.lease:
                self._leases.release(job.lease)
                self._ask_for_slots()
        deltas = job.outbox.take()
        if not job.hung_up.done() and any(self._is_failure(delta.finish) for delta in deltas if delta.finish):
            raise Unavailable(_STOPPED)  # the record is left to whoever takes the request over
        charged_tokens = job.counter.output_tokens
        batch = self._hand_over(job, deltas)
        self._record_usage(job, charged_tokens)
        if isinstance(job.request.share, MeteredShare):
            await self._reporter.flush()
        return batch

    async def _run(self, job: _Job) -> None:
        request, outbox = job.request, job.outbox
        if job.lease and (reason := await self._wait_for_lease(job, job.lease)):
            return self._end_unstarted(job, reason)
        try:
            if reason := await self._submit(job):
                return self._end_unstarted(job, reason)
        except EngineStopped:
            raise Unavailable(_STOPPED) from None
        except Exception as refusal:
            if not job.answered:
                raise
            return self._end_unstarted(job, "error", str(refusal))
        if outbox.stream:
            asyncio.get_running_loop().call_later(_FIRST_BATCH_S, self._answer, job)
        await asyncio.wait([outbox.ended, job.hung_up], return_when=asyncio.FIRST_COMPLETED)
        if not outbox.ended.done():
            self._engine.cancel(request.request_id)
            await outbox.ended

    async def _submit(self, job: _Job) -> StopReason | None:
        """A stream that has its status can no longer be refused, so it waits for room, and may end there."""
        while True:
            try:
                await _call_engine(partial(self._engine.submit, sink=job.outbox.put), job.request)
                return None
            except Overloaded:
                if not job.answered:
                    raise
            await asyncio.wait([job.hung_up], timeout=_ROOM_POLL_S)
            if job.hung_up.done():
                return "cancelled"
            if self._closing:
                raise EngineStopped
            if time.time() >= job.request.deadline:
                return "timeout"

    @staticmethod
    def _answer(job: _Job) -> None:
        if job.outbox.stream and not job.answered:
            job.outbox.due.set()

    async def _wait_for_lease(self, job: _Job, lease: Lease) -> StopReason | None:
        """Gives the reason if the request ends while it waits."""
        self._ask_for_slots()
        check_at = job.arrived + _FIRST_BATCH_S
        while not lease.granted.done() and not job.hung_up.done():
            if self._closing:
                raise Unavailable(_STOPPED)
            if (left_s := job.request.deadline - time.time()) <= 0:
                break
            if time.monotonic() >= check_at:
                # Bad input is refused before a stream gets its status. Only requests that wait compile twice.
                await _call_engine(self._engine.check, job.request)
                self._answer(job)
                check_at = math.inf
            either = [lease.granted, job.hung_up]
            timeout_s = min(left_s, self._breaker.max_wait_s / 2, check_at - time.monotonic())
            await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if self._reporter.overdue:
                self._leases.grant_alone()
        job.lease_wait_s = time.monotonic() - job.arrived
        if job.hung_up.done():
            return "cancelled"
        return None if lease.granted.done() else "timeout"

    def _ask_for_slots(self) -> None:
        if self._reporter.overdue:
            self._leases.grant_alone()
        self._reporter.report_soon(0)

    @staticmethod
    def _end_unstarted(job: _Job, reason: StopReason, error: str | None = None) -> None:
        resumed = {resume.choice: len(resume.tokens) for resume in job.request.resume}
        for choice in job.choices:
            finish = Finish(reason=reason, error=error, prompt_tokens=len(job.request.prompt))
            finish = replace(finish, output_tokens=resumed.get(choice, 0))
            job.outbox.deltas.append(Delta(choice, finish=finish))

    def _record_usage(self, job: _Job, charged_tokens: int) -> None:
        duration_s = time.monotonic() - job.arrived
        usage = job.counter.usage(job.request, self._model, replica=self._replica, duration_s=duration_s)
        self._usage.record(usage, charged_tokens)
        counts, labels = self._reporter.counts, (usage.model, usage.tenant)
        finishes = job.counter.finishes
        counts.add(
            metrics.SHIFT_LOOPS, labels, any(each.reason == "shift_loop" for each in finishes.values())
        )
        counts.observe(metrics.SHIFTS_PER_REQUEST, labels, usage.shifts)
        first = finishes[job.choices[0]]
        counts.observe(metrics.QUEUE, labels, first.queue_s)
        if job.request.resume:  # its first tokens came from another replica
            return
        if job.outbox.first_token_at is not None:
            counts.observe(metrics.FIRST_TOKEN, labels, job.outbox.first_token_at - job.arrived)
        if first.output_tokens > 1:
            counts.observe(metrics.PER_TOKEN, labels, first.output_s / (first.output_tokens - 1))

    def current_state(self) -> tuple[ReplicaState, dict[str, SlotDemand]]:
        status = self._engine.status()
        self._count_work(status)
        self._asked = self._leases.demands()
        state = ReplicaState(
            model=self._model,
            replica=self._replica,
            num_slots=status.num_slots,
            busy_slots=len(status.slots),
            slots=status.slots,
            waiting=dict(Counter(status.waiting) + Counter(self._leases.waiting())),
            free_blocks=status.free_blocks,
            cached_blocks=status.cached_blocks,
            used_blocks=status.used_blocks,
            step_age_s=status.step_age_s,
            output_tokens={tenant: work.output_tokens for tenant, work in status.work.items()},
            failed=status.failure is not None,
        )
        if state.slots or state.waiting:
            self._reporter.report_soon()
        return state, self._asked

    def on_reply(self, reply: ReportReply) -> None:
        self._leases.grant(reply.slots, self._asked)
        if self._leases.waiting():
            self._reporter.report_soon(_LEASE_POLL_S)

    def _count_work(self, status: EngineStatus) -> None:
        before, self._counted = self._counted, status
        counts, model, nothing = self._reporter.counts, self._model, TenantWork()
        counts.add(metrics.PREEMPTIONS, (model,), status.preemptions - (before.preemptions if before else 0))
        faults = status.sampler_faults - (before.sampler_faults if before else 0)
        counts.add(metrics.SAMPLER_FAULTS, (model,), faults)
        for tenant, work in status.work.items():
            old = before.work.get(tenant, nothing) if before else nothing
            if work != old:
                counts.add(metrics.TOKENS, (model, tenant, "prompt"), work.prompt_tokens - old.prompt_tokens)
                counts.add(metrics.TOKENS, (model, tenant, "cached"), work.cached_tokens - old.cached_tokens)
                counts.add(metrics.TOKENS, (model, tenant, "output"), work.output_tokens - old.output_tokens)
                counts.add(metrics.SHIFTS, (model, tenant), work.shifts - old.shifts)


async def _call_engine(call: Callable[[GenerationRequest], None], request: GenerationRequest) -> None:
    settings = request.settings
    if settings.grammar or settings.bad_words or settings.dry_multiplier:  # these are compiled first
        await asyncio.to_thread(call, request)
    else:
        call(request)
