"""Send one request's prompts or embedding inputs to a model no faster than its token quota allows."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from model_runtime.request import Delta, Finish, GenerationRequest
from serve_app.accounting.usage import UsageCounter
from serve_app.generation.planning import Plan
from serve_app.generation.request import Request
from serve_app.replica.service import EmbeddingRequest, Embeddings, EmbeddingService, ModelService
from serve_app.tenants.access import RequestDenied
from serve_app.tenants.caller import Caller
from serve_app.tenants.token_gate import Reservation, TokenGate, token_limits

# After this long a stream begins although a prompt still waits: the first, or a later one.
_FIRST_SILENCE_S, _LATER_SILENCE_S = 10.0, 0.25
_ADDED_TOKENS = 2  # that an embedding model's tokenizer puts around a text
_BYTES_PER_TOKEN = 4  # typically


async def gated(gate: TokenGate, request: Request, plan: Plan) -> ModelService:
    """The service to run `plan` on. Raises RequestDenied if its prompts cannot all start in time."""
    service: ModelService = request.target.model.service
    if not token_limits(request.caller):
        return service
    # The default cap says nothing about how long the answers will be.
    is_capped = request.settings.get("max_tokens") is not None or plan.settings.ignore_eos
    costs = [_most_tokens(each) if is_capped else len(each.prompt) for each in plan.requests]
    await gate.refuse_if_late(request.caller, costs, round(plan.requests[0].deadline - time.time()))
    return _GatedModel(gate, request.caller, service)


def _most_tokens(request: GenerationRequest) -> int:
    return len(request.prompt) + request.settings.n * request.max_tokens


class _GatedModel:
    """A `ModelService` for the prompts of one request, which start in their order."""

    def __init__(self, gate: TokenGate, caller: Caller, service: ModelService) -> None:
        self._gate, self._caller, self._service = gate, caller, service
        self._turn = asyncio.Lock()
        self._num_prompts = 0

    async def window(self) -> int:
        return await self._service.window()

    async def drop_cache(self, tenant: str, replica: str) -> bool:
        return await self._service.drop_cache(tenant, replica)

    def generate(self, request: GenerationRequest, *, stream: bool) -> AsyncGenerator[list[Delta], None]:
        self._num_prompts += 1
        return self._generate(request, stream, begun=self._num_prompts > 1)

    async def _generate(
        self, request: GenerationRequest, stream: bool, begun: bool
    ) -> AsyncGenerator[list[Delta], None]:
        reserving, counter = asyncio.ensure_future(self._reserve(request, begun)), UsageCounter()
        try:
            await asyncio.wait([reserving], timeout=_LATER_SILENCE_S if begun else _FIRST_SILENCE_S)
            if not reserving.done():
                yield []
            if await reserving is None:
                yield [Delta(choice, finish=Finish(reason="timeout")) for choice in range(request.settings.n)]
                return
            async with aclosing(self._service.generate(request, stream=stream)) as batches:
                async for batch in batches:
                    counter.add(batch)
                    yield batch
        finally:
            reserving.cancel()
            prompt_tokens = len(request.prompt) - (counter.cached_tokens or 0) if counter.tokens else 0
            reserving.add_done_callback(lambda task: _settle(task, prompt_tokens + counter.output_tokens))

    async def _reserve(self, request: GenerationRequest, begun: bool) -> Reservation | None:
        """None if the deadline comes first."""
        try:
            async with asyncio.timeout(request.deadline - time.time()), self._turn:
                costs = [_most_tokens(request)]
                return await self._gate.reserve(self._caller, costs, begun=begun, flex=request.flex)
        except TimeoutError:
            return None


def _settle(reserving: asyncio.Future[Reservation | None], tokens: int) -> None:
    if not reserving.cancelled() and not reserving.exception() and (reservation := reserving.result()):
        reservation.settle(tokens)


async def embed_gated(
    gate: TokenGate, caller: Caller, service: EmbeddingService, request: EmbeddingRequest, timeout_s: float
) -> Embeddings:
    """Inputs that do not fit the bucket at once go in parts, each with a usage record of its own."""
    if not token_limits(caller):
        return await service.embed(request)
    # Only the replica has the tokenizer. A token takes at least a byte, and usually several.
    deadline, inputs = time.monotonic() + timeout_s, request.inputs
    query_bytes = len(request.options.query.encode())
    likely = [_tokens(entry, _BYTES_PER_TOKEN) + query_bytes // _BYTES_PER_TOKEN for entry in inputs]
    await gate.refuse_if_late(caller, likely, timeout_s)
    costs = [_tokens(entry, 1) + query_bytes for entry in inputs]
    parts: list[Embeddings] = []
    start = 0
    while start < len(inputs):
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                reservation = await gate.reserve(caller, costs[start:], begun=start > 0, flex=request.flex)
        except TimeoutError:
            message = (
                f"The limit on tokens a minute let only {start} inputs through in time. Send fewer at once."
            )
            raise RequestDenied(
                429, message, "tokens", "rate_limit_exceeded", "token_quota", {}, caller.tenant
            ) from None
        part, tokens = request, 0
        if reservation.count < len(inputs):
            part_id = f"{request.request_id}-{len(parts)}"
            some = inputs[start : start + reservation.count]
            part = replace(request, request_id=part_id, inputs=some, first_index=start)
        try:
            parts.append(await service.embed(part))
            tokens = parts[-1].prompt_tokens
        finally:
            reservation.settle(tokens)
        start += reservation.count
    return Embeddings(
        [vector for part in parts for vector in part.vectors], sum(part.prompt_tokens for part in parts)
    )


def _tokens(entry: str | Sequence[int], bytes_per_token: int) -> int:
    return len(entry.encode()) // bytes_per_token + _ADDED_TOKENS if isinstance(entry, str) else len(entry)
