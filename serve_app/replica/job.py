"""One generation request inside a replica: what has been sent for it, and what its next batch holds."""

import asyncio
import time
from dataclasses import dataclass, field, replace

from model_runtime.request import Delta, Finish, GenerationRequest, StopReason
from serve_app.accounting.usage import Usage, UsageCounter
from serve_app.observability import metrics
from serve_app.replica.streams import Outbox, coalesce

FIRST_BATCH_S = 0.25  # a stream with no token by then gets an empty batch, so that its response can begin


@dataclass(eq=False, slots=True)
class Job:
    request: GenerationRequest
    replica: str
    choices: list[int]  # those that run here; after a failover, only the unfinished ones
    outbox: Outbox
    counter: UsageCounter  # of the deltas that have left the outbox
    disconnected: asyncio.Future[None] = field(default_factory=asyncio.Future)
    hand_back: asyncio.Future[None] = field(default_factory=asyncio.Future)  # done once it should move
    arrived: float = field(default_factory=time.monotonic)
    lease_wait_s: float = 0.0
    answered: bool = False  # a batch has been sent, so the request can no longer be refused

    def begin_stream(self) -> None:
        """Have a stream's first batch sent now, even if it is empty."""
        if self.outbox.stream and not self.answered:
            self.outbox.due.set()

    def to_batch(self, deltas: list[Delta]) -> list[Delta]:
        """Merge the deltas of each choice, add what the engine does not know, and count them as sent."""
        batch = coalesce(deltas)
        for index, delta in enumerate(batch):
            if finish := delta.finish:
                finish = replace(
                    finish,
                    replica=self.replica,
                    failovers=self.counter.failovers,
                    queue_s=finish.queue_s + self.lease_wait_s,
                )
                if self.request.resume and self.counter.cached_tokens is not None:  # match the usage record
                    finish = replace(finish, cached_tokens=self.counter.cached_tokens)
                batch[index] = replace(delta, finish=finish)
        self.counter.add(batch)
        return batch

    def end_unstarted(self, reason: StopReason, error: str | None = None) -> None:
        """Finish every choice of a request that never entered the engine."""
        resumed = {resume.choice: len(resume.tokens) for resume in self.request.resume}
        finish = Finish(reason=reason, error=error, prompt_tokens=len(self.request.prompt))
        self.outbox.deltas.extend(
            Delta(choice, finish=replace(finish, output_tokens=resumed.get(choice, 0)))
            for choice in self.choices
        )

    def record_metrics(self, counts: metrics.Counts, usage: Usage) -> None:
        """Record the shifts and latencies of a request that has ended."""
        labels, finishes = (usage.model, usage.tenant), self.counter.finishes
        first = finishes[self.choices[0]]
        counts.add(metrics.SHIFT_LOOPS, labels, any(end.reason == "shift_loop" for end in finishes.values()))
        counts.observe(metrics.SHIFTS_PER_REQUEST, labels, usage.shifts)
        counts.observe(metrics.QUEUE, labels, first.queue_s)
        if self.request.resume:  # its first tokens came from another replica
            return
        if self.outbox.first_token_at is not None:
            counts.observe(metrics.FIRST_TOKEN, labels, self.outbox.first_token_at - self.arrived)
        if first.output_tokens > 1:
            counts.observe(metrics.PER_TOKEN, labels, first.output_s / (first.output_tokens - 1))
