"""Carry a request across the loss of its replica, so that its reader sees one unbroken stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Protocol

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Delta, Finish, GenerationRequest, Resume, StopReason
from serve_app.accounting.usage import UsageCounter
from serve_app.replica.service import Unavailable

MAX_LOSSES = 2  # after this many lost replicas, the request itself may be the cause
GAVE_UP = "Two replicas failed while running this request, so it is not tried again."
RETRY_DELAY_S = 0.25


class ReplicaLost(RuntimeError):
    """The replica died or stalled while it on_replica the request."""


Attempt = Callable[[GenerationRequest, UsageCounter | None], AsyncGenerator[list[Delta] | None, None]]
"""Runs a request on one replica, given what earlier ones produced. It yields None as a heartbeat."""


class FailoverRecorder(Protocol):
    """Counts failovers, and writes the usage records that no replica can. `IngressMonitor` is one."""

    def record_failover(self, model: str) -> None: ...

    def record_abandoned(
        self, model: str, request: GenerationRequest, counter: UsageCounter, reason: StopReason
    ) -> None: ...


@dataclass(slots=True)
class _Choice:
    """What the reader has been given of an unfinished choice."""

    tokens: list[int] = field(default_factory=list)
    characters: int = 0
    mirostat_mu: float | None = None


class _Progress:
    """What the reader has received, from which another replica can resume the request."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._prompt_scored = False
        self.open = {index: _Choice() for index in range(request.settings.n)}
        self.counter = UsageCounter()

    def record(self, batch: list[Delta]) -> None:
        self.counter.add(batch)
        for delta in batch:
            choice = self.open[delta.choice]
            choice.tokens += delta.tokens
            choice.characters += len(delta.text)
            if delta.mirostat_mu is not None:
                choice.mirostat_mu = delta.mirostat_mu
            self._prompt_scored |= bool(delta.prompt_logprobs)
            if delta.finish:
                del self.open[delta.choice]

    def remainder(self) -> GenerationRequest:
        if not self.counter.output_tokens and not self.counter.finishes and not self._prompt_scored:
            return self._request
        resume = tuple(
            Resume(index, tuple(choice.tokens), choice.mirostat_mu, choice.characters)
            for index, choice in self.open.items()
        )
        scores_due = self._request.prompt_logprobs and not self._prompt_scored
        return replace(self._request, resume=resume, prompt_logprobs=scores_due)

    def ending(self, reason: StopReason, error: str | None) -> list[Delta]:
        finish = Finish(
            reason=reason,
            error=error,
            prompt_tokens=len(self._request.prompt),
            cached_tokens=self.counter.cached_tokens or 0,
        )
        return [
            Delta(index, finish=replace(finish, output_tokens=len(choice.tokens)))
            for index, choice in self.open.items()
        ]


async def with_failover(
    request: GenerationRequest, attempt: Attempt, model: str, recorder: FailoverRecorder
) -> AsyncGenerator[list[Delta], None]:
    """The replica on which a request ends writes its usage record; if there is none, `recorder` does."""
    progress = _Progress(request)
    losses = 0
    on_replica = answered = refused = False
    reason: StopReason = "cancelled"
    error = None
    try:
        while True:
            try:
                async with aclosing(
                    attempt(progress.remainder(), progress.counter if losses else None)
                ) as batches:
                    async for batch in batches:
                        on_replica |= batch != []  # an empty batch may mean that none is up yet
                        if batch is not None:
                            progress.record(batch)
                            answered = True
                            yield batch
                return
            except ReplicaLost:
                if not progress.open:
                    return
                on_replica = False
                losses += 1
                if losses == MAX_LOSSES:
                    reason, error = "error", GAVE_UP
                    break
                progress.counter.failovers += 1
                recorder.record_failover(model)
            except (InvalidRequest, Overloaded, Unavailable) as refusal:
                # Pass a refusal on if no replica was lost, or if it is bad input and nothing was sent yet.
                if refused := not losses or (isinstance(refusal, InvalidRequest) and not answered):
                    raise
                on_replica = False
                if isinstance(refusal, InvalidRequest):  # the successor has a smaller window, say
                    reason, error = "error", str(refusal)
                    break
                # A request that has begun is not refused: it waits for room as long as it may live.
                if time.time() + RETRY_DELAY_S >= request.deadline:
                    reason = "timeout"
                    break
                await asyncio.sleep(RETRY_DELAY_S)
    finally:
        if losses and not on_replica and not refused:
            recorder.record_abandoned(model, request, progress.counter, reason)
    yield progress.ending(reason, error)
