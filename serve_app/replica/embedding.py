"""One embedding model as an `EmbeddingService`."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, StopReason
from serve_app.accounting.background import run_to_end
from serve_app.accounting.budgets import BudgetRefusal, budgets_of, key_id_of
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.meter import Meter
from serve_app.accounting.reports import ReplicaState, SlotDemand
from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import Usage
from serve_app.config.price import Price
from serve_app.observability import metrics
from serve_app.replica.base import Replica, stall
from serve_app.replica.service import EmbeddingRequest, Embeddings

_INPUTS_PER_TURN = 32
_WAIT_FOR_BUDGET_S = 30.0  # while the tenant's other requests hold what this one needs


class Embedder(Protocol):
    def count(self, inputs: Sequence[str] | Sequence[Sequence[int]]) -> int: ...

    def embed(
        self, inputs: Sequence[str] | Sequence[Sequence[int]], dimensions: int | None
    ) -> tuple[NDArray[np.float32], int]: ...


class EmbeddingReplica(Replica):
    """Tenants take turns at the model, a few inputs at a time, so a large request holds up no other."""

    capacity = 4

    def __init__(
        self,
        embedder: Embedder,
        model: str,
        replica: str,
        ledger: LedgerClient,
        *,
        usage_log: str | Path | None = None,
        database: Database | None = None,
        price: Price | None = None,
    ) -> None:
        super().__init__(model, replica, ledger, usage_log, database, price)
        self._embedder = embedder
        self._turn = asyncio.Lock()
        self._turn_began: float | None = None
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._open: Counter[str] = Counter()  # requests, by tenant

    @property
    def _step_age_s(self) -> float:
        return 0.0 if self._turn_began is None else time.monotonic() - self._turn_began

    def demand(self, open_calls: int) -> float:
        return open_calls / self.capacity

    def fault(self, stall_timeout_s: float) -> str | None:
        return stall(self._step_age_s, stall_timeout_s)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        self.start()
        if self._open[request.share.tenant] > MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        if self._open.total() > MAX_WAITING:
            raise Overloaded("replica")
        self._open[request.share.tenant] += 1
        disconnected = asyncio.Event()
        try:
            # The model's thread cannot be cancelled, so a turn that has begun is finished and charged.
            return await asyncio.shield(run_to_end(self._run_and_record(request, disconnected)))
        finally:
            disconnected.set()

    async def _run_and_record(self, request: EmbeddingRequest, disconnected: asyncio.Event) -> Embeddings:
        tenant, arrived = request.share.tenant, time.monotonic()
        labels, tokens, device_seconds = (self._model, tenant), 0, 0.0
        vectors: list[bytes] = []
        reason: StopReason | None = "error"
        meter: Meter | None = None

        def so_far() -> Usage:
            return Usage(
                request_id=request.request_id,
                client_request_id=request.client_request_id,
                tenant=tenant,
                key_name=request.key_name,
                key_id=key_id_of(request.share),
                user=request.user,
                model=self._model,
                replica=self._replica,
                prompt_tokens=tokens,
                device_seconds=device_seconds,
                stop_reason=reason or "error",
                duration_s=time.monotonic() - arrived,
            )

        with self._usage.open_request(so_far, request.deadline):
            try:
                async with self._tenant_locks[tenant]:  # one request of each tenant competes for turns
                    self._reporter.counts.observe(metrics.QUEUE, labels, time.monotonic() - arrived)
                    if budgets_of(request.share) and not disconnected.is_set():
                        meter = await self._meter(request)
                        if await self._grants.reserve(meter, asyncio.Future()):
                            raise Overloaded("tenant")
                    while len(vectors) < len(request.inputs) and not disconnected.is_set():
                        rows, used, seconds = await self._take_turn(request, len(vectors))
                        vectors += [row.tobytes() for row in rows.astype("<f4", copy=False)]
                        tokens, device_seconds = tokens + used, device_seconds + seconds
                reason = "cancelled" if disconnected.is_set() else "eos"
            except (InvalidRequest, BudgetRefusal, Overloaded):
                reason = "error" if tokens else None  # a refusal leaves no record, unless work was done
                raise
            finally:
                self._open -= Counter([tenant])
                if reason:
                    self._reporter.counts.add(metrics.TOKENS, (*labels, "prompt"), tokens)
                    self._usage.record(so_far())
                if meter:
                    self._grants.finish(meter, so_far() if reason else None)
        await self._deliver_charges(request.share)
        return Embeddings(vectors, tokens)

    async def _meter(self, request: EmbeddingRequest) -> Meter:
        """All inputs are counted first, since a part of the vectors would be of no use."""
        tokens = await asyncio.to_thread(self._embedder.count, request.inputs)
        deadline = time.time() + _WAIT_FOR_BUDGET_S
        return Meter(
            request.request_id, request.share, self._price, deadline, prompt_tokens=tokens, cached_tokens=0
        )

    async def _take_turn(
        self, request: EmbeddingRequest, start: int
    ) -> tuple[NDArray[np.float32], int, float]:
        """Returns the vectors, their inputs' tokens, and the seconds that the model took."""
        inputs = request.inputs[start : start + _INPUTS_PER_TURN]
        async with self._turn:
            began = self._turn_began = time.monotonic()
            try:
                rows, tokens = await asyncio.to_thread(self._embedder.embed, inputs, request.dimensions)
                return rows, tokens, time.monotonic() - began
            except InvalidRequest as refusal:
                where = f" (Inputs are counted from {start}.)" if start else ""
                raise InvalidRequest(refusal.message + where, refusal.param, refusal.code) from None
            finally:
                self._turn_began = None

    def current_state(self) -> tuple[ReplicaState, dict[str, SlotDemand]]:
        waiting = {tenant: requests - 1 for tenant, requests in self._open.items() if requests > 1}
        age_s = self._step_age_s
        return ReplicaState(model=self._model, replica=self._replica, waiting=waiting, step_age_s=age_s), {}
