"""Carry a request across the loss of its replica, so that its reader sees one unbroken stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Protocol

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Delta, Finish, GenerationRequest, Resume, StopReason
from serve_app.accounting.budgets import BudgetExhausted, BudgetRefusal
from serve_app.accounting.usage import UsageCounter
from serve_app.cluster.suspects import Suspects, Suspicion
from serve_app.replica.service import HandedBack, Unavailable

GAVE_UP = "Replicas failed repeatedly while running this request, so it is not tried again."
REFUSALS = (InvalidRequest, Overloaded, BudgetRefusal)
RETRY_DELAY_S = 0.25
_MAX_DELAYS = 8  # a request that keeps finding no room asks this many times less often


class ReplicaLost(RuntimeError):
    """The replica died or went silent during a call."""

    replica: str | None = None  # its id, if it had taken the call up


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
    request: GenerationRequest, attempt: Attempt, model: str, recorder: FailoverRecorder, suspects: Suspects
) -> AsyncGenerator[list[Delta], None]:
    """The replica on which a request ends writes its usage record; if there is none, `recorder` does."""
    progress, suspicion = _Progress(request), Suspicion(suspects)
    moved = False  # it has begun, and then had to look for a replica again
    on_replica = answered = refused = False
    reason: StopReason = "cancelled"
    error, delays = None, 0
    try:
        while True:
            if not await suspicion.begin(request.deadline):
                reason = "timeout"
                break
            try:
                async with aclosing(
                    attempt(progress.remainder(), progress.counter if moved else None)
                ) as batches:
                    async for batch in batches:
                        if batch != []:  # an empty batch may mean that no replica is up yet
                            on_replica = True
                            suspicion.advance(sum(len(delta.tokens) for delta in batch or ()))
                        if batch is not None:
                            progress.record(batch)
                            answered = True
                            yield batch
                return
            except HandedBack:
                moved, on_replica = True, False
                continue
            except ReplicaLost as loss:
                if not progress.open:
                    return
                moved, on_replica, delays = True, False, 0
                if suspicion.is_to_blame(loss.replica):
                    reason, error = "error", GAVE_UP
                    break
                progress.counter.failovers += 1
                recorder.record_failover(model)
            except (*REFUSALS, Unavailable) as refusal:
                if refused := _reaches_reader(refusal, moved, answered):
                    raise
                moved, on_replica = True, False
                if isinstance(refusal, InvalidRequest):  # the successor has a smaller window, say
                    reason, error = "error", str(refusal)
                    break
                if isinstance(refusal, BudgetExhausted):
                    reason = "budget"
                    break
            finally:
                suspicion.end()
            # A request that has begun is not refused: it waits for room as long as it may live.
            delays = min(delays + 1, _MAX_DELAYS)
            if time.time() + delays * RETRY_DELAY_S >= request.deadline:
                reason = "timeout"
                break
            await asyncio.sleep(delays * RETRY_DELAY_S)
    finally:
        if moved and not on_replica and not refused:
            recorder.record_abandoned(model, request, progress.counter, reason)
    yield progress.ending(reason, error)


def _reaches_reader(refusal: Exception, moved: bool, answered: bool) -> bool:
    """Whether to pass a refusal on, rather than wait for room or end the request with a reason."""
    if isinstance(refusal, InvalidRequest):
        return not (moved and answered)
    return not moved and not (answered and isinstance(refusal, Overloaded))
