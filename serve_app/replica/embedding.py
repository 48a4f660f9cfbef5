"""One embedding model or reranker as an `EmbeddingService`."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.pooling.inputs import Inputs, PoolingOptions, RefusedInput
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
from serve_app.replica.turns import Part, Ticket, TurnMissed, Turns

_Embedded = tuple[NDArray[np.float32], int]  # the vectors, and the tokens read

# The size of a turn.
CPU_TURN_TOKENS, GPU_TURN_TOKENS = 512, 16384
_INPUTS_PER_TURN = 32
_CHARACTERS_PER_TOKEN = 4  # roughly, since a text is tokenized only in its turn
_COUNTED_TURNS = 16  # counting tokens is so much quicker that one turn counts those of this many
_WAIT_FOR_BUDGET_S = 30.0  # while the tenant's other requests hold what this one needs


class Embedder(Protocol):
    max_tokens: int  # of one input

    def count(self, inputs: Inputs, options: PoolingOptions) -> int: ...

    def embed(self, inputs: Inputs, options: PoolingOptions) -> tuple[NDArray[np.float32], int]: ...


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
        turn_tokens: int = CPU_TURN_TOKENS,
        deterministic: bool = False,
    ) -> None:
        """If `deterministic`, requests share no turn, since a vector's last bits may depend on its batch."""
        super().__init__(model, replica, ledger, usage_log, database, price)
        self._embedder, self._turn_tokens = embedder, turn_tokens
        self._deterministic, self._turns = deterministic, Turns()
        self._open: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}  # by `flex` and tenant
        self._reported_busy_s = 0.0

    @property
    def flex_requests(self) -> int:
        return self._open[True].total()

    def demand(self, open_calls: int) -> float:
        return max(open_calls - self.flex_requests, 0) / self.capacity

    def fault(self, stall_timeout_s: float) -> str | None:
        return stall(self._turns.age_s, stall_timeout_s)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        self.start()
        tier = self._open[request.flex]
        if tier[request.share.tenant] > MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        if tier.total() > MAX_WAITING:
            raise Overloaded("replica")
        tier[request.share.tenant] += 1
        ticket = Ticket(request.share, request.priority, request.flex, request.deadline)
        try:
            # The model's thread cannot be cancelled, so a turn that has begun is finished and charged.
            return await asyncio.shield(run_to_end(self._run_and_record(request, ticket)))
        finally:
            ticket.abandoned.set_result(None)

    async def _run_and_record(self, request: EmbeddingRequest, ticket: Ticket) -> Embeddings:
        tenant, arrived = request.share.tenant, time.monotonic()
        labels, tokens = (self._model, tenant), 0
        vectors: dict[int, bytes] = {}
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
                device_seconds=ticket.device_seconds,
                stop_reason=reason or "error",
                duration_s=time.monotonic() - arrived,
            )

        with self._usage.open_request(so_far, request.deadline):
            try:
                if budgets_of(request.share):
                    meter = await self._meter(request, ticket)
                    if await self._grants.reserve(meter, ticket.abandoned):
                        raise TurnMissed if ticket.abandoned.done() else Overloaded("tenant")
                for part in turns_of(request.inputs, request.options, self._turn_tokens):
                    rows, used = await self._embed_part(ticket, request, part)
                    vectors.update(
                        zip(part, map(np.ndarray.tobytes, rows.astype("<f4", copy=False)), strict=True)
                    )
                    tokens += used
                reason = "cancelled" if ticket.abandoned.done() else "eos"
            except TurnMissed:
                reason = "cancelled" if ticket.abandoned.done() else "timeout"
            except (InvalidRequest, BudgetRefusal, Overloaded):
                reason = "error" if tokens else None  # a refusal leaves no record, unless work was done
                raise
            finally:
                self._open[request.flex] -= Counter([tenant])
                if reason:
                    queue_s = (ticket.first_turn_at or time.monotonic()) - arrived
                    self._reporter.counts.observe(metrics.QUEUE, labels, queue_s)
                    self._reporter.counts.add(metrics.TOKENS, (*labels, "prompt"), tokens)
                    self._usage.record(so_far())
                if meter:
                    self._grants.finish(meter, so_far() if reason else None)
        await self._deliver_charges(request.share)
        if reason == "timeout":
            raise Overloaded("replica")
        return Embeddings([vectors[index] for index in sorted(vectors)], tokens)

    async def _meter(self, request: EmbeddingRequest, ticket: Ticket) -> Meter:
        """All inputs are counted first, since a part of the vectors would be of no use."""
        tokens = 0
        for part in turns_of(request.inputs, request.options, _COUNTED_TURNS * self._turn_tokens):
            count = partial(self._embedder.count, [request.inputs[index] for index in part], request.options)
            with _placing_refusals(request, part):
                tokens += await self._turns.run(ticket, count)
        deadline = time.time() + _WAIT_FOR_BUDGET_S
        return Meter(
            request.request_id, request.share, self._price, deadline, prompt_tokens=tokens, cached_tokens=0
        )

    async def _embed_part(self, ticket: Ticket, request: EmbeddingRequest, indices: list[int]) -> _Embedded:
        inputs, options = [request.inputs[index] for index in indices], request.options
        size = max(sum(_sizes(inputs, options)) / self._turn_tokens, len(inputs) / _INPUTS_PER_TURN)
        part = Part(ticket if self._deterministic else options, size, inputs)
        with _placing_refusals(request, indices):
            return await self._turns.run_together(ticket, part, partial(self._embed_together, options))

    def _embed_together(self, options: PoolingOptions, parts: list[Part]) -> list[_Embedded | Exception]:
        """Each part is counted first, so that an input which is refused ends only its own request."""
        if len(parts) == 1:
            return [self._embedder.embed(parts[0].inputs, options)]
        outcomes: dict[int, _Embedded | Exception] = {}
        tokens = {}
        for index, part in enumerate(parts):
            try:
                tokens[index] = self._embedder.count(part.inputs, options)
            except Exception as error:
                outcomes[index] = error
        if tokens:
            rows, _ = self._embedder.embed(
                [each for index in tokens for each in parts[index].inputs], options
            )
            for index, used in tokens.items():
                own, rows = np.split(rows, [len(parts[index].inputs)])
                outcomes[index] = own, used
        return [outcomes[index] for index in range(len(parts))]

    def current_state(self) -> tuple[ReplicaState, dict[str, SlotDemand]]:
        self._reporter.counts.add(metrics.BUSY, (self._model,), self._turns.busy_s - self._reported_busy_s)
        self._reported_busy_s = self._turns.busy_s
        waiting = {tenant: requests - 1 for tenant, requests in self._open[False].items() if requests > 1}
        state = ReplicaState(
            model=self._model,
            replica=self._replica,
            window=self._embedder.max_tokens,
            waiting=waiting,
            step_age_s=self._turns.age_s,
        )
        return state, {}


def turns_of(inputs: Inputs, options: PoolingOptions, most_tokens: int) -> Iterator[list[int]]:
    """The indices for each turn, with about that many tokens at most. A longer input has a turn of its own.

    They go by length, so that little is padded. The longest come first, since those may be refused.
    """
    sizes = _sizes(inputs, options)
    part, tokens = list[int](), 0.0
    for index in sorted(range(len(inputs)), key=sizes.__getitem__, reverse=True):
        if part and (tokens + sizes[index] > most_tokens or len(part) == _INPUTS_PER_TURN):
            yield sorted(part)
            part, tokens = [], 0.0
        part.append(index)
        tokens += sizes[index]
    yield sorted(part)


def _sizes(inputs: Inputs, options: PoolingOptions) -> list[float]:
    """In tokens, roughly."""
    return [
        (len(options.query) + len(entry)) / (_CHARACTERS_PER_TOKEN if isinstance(entry, str) else 1)
        for entry in inputs
    ]


@contextlib.contextmanager
def _placing_refusals(request: EmbeddingRequest, indices: list[int]) -> Iterator[None]:
    """Name a refused input by its place in the request."""
    try:
        yield
    except RefusedInput as refusal:
        offset = request.first_index + indices[refusal.index] - refusal.index
        raise refusal.in_request(request.param, offset) from None
