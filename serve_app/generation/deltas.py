"""Submit a plan's requests to a model, and combine the deltas that come back into one stream."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import chain

from model_runtime.request import Delta, Finish, GenerationRequest, TokenLogprobs
from serve_app.accounting.budgets import BudgetExhausted
from serve_app.replica.service import ModelService

Batches = AsyncGenerator[list[Delta], None]

# Each prompt is a call to a replica. Hundreds at once would hold up other tenants' calls, on the event
# loops of both the ingress and the replica, so the later ones are sent one by one, and are paced.
PROMPTS_AT_ONCE = 16
PROMPT_INTERVAL_S = 0.005
PROMPT_S = 0.008  # about what a call costs the two event loops

Pace = Callable[[float], Awaitable[None]]  # counts processor time against the tenant, and waits for its turn


def submit(
    service: ModelService, requests: Sequence[GenerationRequest], pace: Pace, *, stream: bool
) -> Batches:
    """Choices are numbered across the requests. Closing the generator cancels them all."""
    streams = [service.generate(request, stream=stream) for request in requests]
    if requests[0].prompt_logprobs:
        streams = [_sharing_prompt_logprobs(stream) for stream in streams]
    return streams[0] if len(streams) == 1 else merged(streams, requests[0].settings.n, pace)


async def _sharing_prompt_logprobs(stream: Batches) -> Batches:
    """Copy the prompt's log probabilities, which only choice 0 brings, to each choice's first delta."""
    scores: tuple[TokenLogprobs, ...] | None = None
    held: list[Delta] = []
    begun: set[int] = set()
    async with aclosing(stream):
        async for batch in stream:
            held += batch
            if scores is None:
                scores = next((delta.prompt_logprobs for delta in batch if delta.choice == 0), None)
            ready = []
            if scores is not None:
                for delta in held:
                    ready.append(delta if delta.choice in begun else replace(delta, prompt_logprobs=scores))
                    begun.add(delta.choice)
                held = []
            yield ready


async def merged(streams: list[Batches], n: int, pace: Pace) -> Batches:
    """Yields nothing until every prompt has been accepted, so that a refusal still gets its status.

    If a budget has room for only some of the prompts, the others end with "budget", and those are answered.
    """
    unaffordable: set[int] = set()
    turn = asyncio.Lock()
    arrivals: asyncio.Queue[tuple[int, list[Delta] | Exception | None]] = asyncio.Queue(len(streams))

    async def forward(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                if index >= PROMPTS_AT_ONCE:
                    async with turn:
                        await asyncio.sleep(PROMPT_INTERVAL_S)
                        await pace(PROMPT_S)
                async for batch in stream:
                    await arrivals.put((index, [replace(d, choice=index * n + d.choice) for d in batch]))
        except Exception as error:
            await arrivals.put((index, error))
        else:
            await arrivals.put((index, None))

    tasks = [asyncio.create_task(forward(index)) for index in range(len(streams))]
    unaccepted, running = set(range(len(streams))), len(streams)
    deltas: list[Delta] = []
    try:
        while running:
            index, item = await arrivals.get()
            if isinstance(item, BudgetExhausted) and len(unaffordable) < len(streams) - 1:
                unaffordable.add(index)
                deltas += [Delta(index * n + choice, finish=Finish(reason="budget")) for choice in range(n)]
                item = None
            if isinstance(item, Exception):
                if deltas and not unaccepted:
                    yield deltas
                raise item
            unaccepted.discard(index)
            running -= item is None
            deltas += item or ()
            if not unaccepted and arrivals.empty():
                yield deltas
                deltas = []
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def joined(deltas: list[Delta]) -> Delta:
    """All the deltas of one choice, as one."""
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        tokens=tuple(chain.from_iterable(delta.tokens for delta in deltas)),
        logprobs=tuple(chain.from_iterable(delta.logprobs for delta in deltas)),
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
