"""One embedding model as an EmbeddingService, with the same accounting as a generating replica."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, InvalidRequest, Overloaded, StopReason
from serve_app.accounting.background import in_background
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.reporter import Reporter
from serve_app.accounting.reports import ReplicaState, ReportReply, SlotDemand
from serve_app.accounting.usage import MeteredShare, Usage, UsageLog
from serve_app.observability import metrics
from serve_app.replica.service import EmbeddingRequest, Embeddings

_INPUTS_PER_TURN = 32


class Embedder(Protocol):
    def embed(
        self, inputs: Sequence[str] | Sequence[Sequence[int]], dimensions: int | None
    ) -> tuple[NDArray[np.float32], int]: ...


class EmbeddingReplica:
    """Tenants take turns at the model, a few inputs at a time, so a large request holds up no other."""

    def __init__(
        self,
        embedder: Embedder,
        model: str,
        replica: str,
        ledger: LedgerClient,
        *,
        usage_log: str | Path | None = None,
    ) -> None:
        self._embedder, self._model, self._replica = embedder, model, replica
        self._reporter = Reporter(LedgerCircuitBreaker(ledger), self)
        self._usage = UsageLog(usage_log, self._reporter)
        self._turn = asyncio.Lock()
        self._turn_began: float | None = None
        self._heads: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # of each tenant's line
        self._open: Counter[str] = Counter()

    @property
    def step_age_s(self) -> float:
        return 0.0 if self._turn_began is None else time.monotonic() - self._turn_began

    def start(self) -> None:
        """Begin reporting, on the running event loop."""
        self._reporter.start()

    async def close(self) -> None:
        await self._reporter.close()

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        self.start()
        if self._open[request.share.tenant] > MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        if self._open.total() > MAX_WAITING:
            raise Overloaded("replica")
        self._open[request.share.tenant] += 1
        hung_up = asyncio.Event()
        # A thread cannot be cancelled, so a task of its own finishes the turn and charges for it.
        life = in_background(self._see_through(request, hung_up))
        life.add_done_callback(lambda _: life.cancelled() or life.exception())
        try:
            return await asyncio.shield(life)
        finally:
            hung_up.set()

    async def _see_through(self, request: EmbeddingRequest, hung_up: asyncio.Event) -> Embeddings:
        tenant, arrived = request.share.tenant, time.monotonic()
        vectors: list[bytes] = []
        tokens = 0
        reason: StopReason | None = "error"
        try:
            async with self._heads[tenant]:
                self._reporter.counts.observe(
                    metrics.QUEUE, (self._model, tenant), time.monotonic() - arrived
                )
                while len(vectors) < len(request.inputs) and not hung_up.is_set():
                    rows, used = await self._take_turn(request, len(vectors))
                    vectors += [row.tobytes() for row in rows.astype("<f4", copy=False)]
                    tokens += used
            reason = "cancelled" if hung_up.is_set() else "eos"
        except InvalidRequest:
            reason = "error" if tokens else None  # a refusal, unless work was done
            raise
        finally:
            self._open -= Counter([tenant])
            if reason:
                self._record_usage(request, tokens, reason, time.monotonic() - arrived)
        if isinstance(request.share, MeteredShare):
            await self._reporter.flush()
        return Embeddings(vectors, tokens)

    async def _take_turn(self, request: EmbeddingRequest, start: int) -> tuple[NDArray[np.float32], int]:
        inputs = request.inputs[start : start + _INPUTS_PER_TURN]
        async with self._turn:
            self._turn_began = time.monotonic()
            try:
                return await asyncio.to_thread(self._embedder.embed, inputs, request.dimensions)
            except InvalidRequest as refusal:
                where = f" (Inputs are counted from {start}.)" if start else ""
                raise InvalidRequest(refusal.message + where, refusal.param, refusal.code) from None
            finally:
                self._turn_began = None

    def _record_usage(
        self, request: EmbeddingRequest, tokens: int, reason: StopReason, duration_s: float
    ) -> None:
        self._reporter.counts.add(metrics.TOKENS, (self._model, request.share.tenant, "prompt"), tokens)
        self._usage.record(
            Usage(
                request_id=request.request_id,
                tenant=request.share.tenant,
                key_name=request.key_name,
                model=self._model,
                replica=self._replica,
                prompt_tokens=tokens,
                stop_reason=reason,
                duration_s=duration_s,
            )
        )

    def current_state(self) -> tuple[ReplicaState, dict[str, SlotDemand]]:
        waiting = {tenant: requests - 1 for tenant, requests in self._open.items() if requests > 1}
        state = ReplicaState(
            model=self._model, replica=self._replica, waiting=waiting, step_age_s=self.step_age_s
        )
        return state, {}

    def on_reply(self, reply: ReportReply) -> None:
        """Embedding takes no slots, so the ledger has nothing to say."""
