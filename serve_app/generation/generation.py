"""Run a plan. A dialect's `Writer` turns the deltas into events, or, once collected, into one response."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from model_runtime.request import Delta, Finish, TokenLogprobs
from serve_app.generation.draft import Draft, Plan
from serve_app.http.encoding import encode_events, encode_json, encode_large
from serve_app.http.errors import ApiError
from serve_app.http.exchange import Exchange
from serve_app.replica.service import ModelService, Unavailable

Json = dict[str, Any]
Batches = AsyncGenerator[list[Delta], None]

_INLINE_LOGPROBS = 64  # writing more than this many would hold up other streams


class Writer(ABC):
    """Choices are numbered across prompts: prompt `p` has those from `p * n`."""

    end_of_stream = b""

    def __init__(self, draft: Draft, plan: Plan, stream: bool) -> None:
        self.id, self.plan, self.stream = draft.id, plan, stream
        self.codec, self.settings = draft.text.codec, draft.settings
        self.created = int(time.time())
        self.num_choices = len(plan.requests) * self.settings.n
        self.finishes: dict[int, Finish] = {}
        self._tokens: list[list[int]] = [[] for _ in range(self.num_choices)]

    @abstractmethod
    def events(self, delta: Delta) -> list[Json]:
        """At least one if the delta has a finish."""

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Any:
        """The response, given each choice's deltas joined into one."""

    @property
    def finished(self) -> bool:
        return len(self.finishes) == self.num_choices

    def record(self, delta: Delta) -> None:
        if self.settings.return_tokens:
            self._tokens[delta.choice] += delta.tokens
        if delta.finish:
            self.finishes[delta.choice] = delta.finish
            if delta.finish.reason == "error":
                message = delta.finish.error or "Generation failed."
                status = 400 if delta.finish.no_token_left else 500
                report = self.report(delta.choice)
                raise ApiError(status, message, code="generation_failed", rejection=None, extra=report)

    def write_batch(self, batch: list[Delta]) -> bytes:
        events: list[Json] = []
        for delta in batch:
            self.record(delta)
            events += self.events(delta)
        return encode_events(events) + (self.end_of_stream if self.finished else b"")

    def report(self, choice: int = 0) -> Json:
        """What every response tells of a finished choice."""
        finish, prompt = self.finishes[choice], choice // self.settings.n
        details: Json = {
            "seed": self.plan.requests[prompt].seed,
            "stop_reason": finish.reason,
            "shifts": finish.shifts,
            "dropped_tokens": finish.dropped_tokens,
            "truncated_tokens": self.plan.prompts[prompt].truncated_tokens,
            "adjusted": self.plan.adjusted[prompt],
            "ignored": self.plan.ignored,
            "replica": finish.replica,
        }
        if self.settings.return_tokens:
            details["tokens"] = self._tokens[choice]
        timings = {
            "cache_n": finish.cached_tokens,
            **_rates("prompt", finish.prompt_tokens - finish.cached_tokens, finish.prompt_s),
            **_rates("predicted", finish.output_tokens, finish.output_s),
            "queue_ms": round(finish.queue_s * 1000, 3),
        }
        return {"timings": timings, "slotwise": details}

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [self.finishes[choice] for choice in range(0, self.num_choices, self.settings.n)]
        prompt_tokens = sum(finish.prompt_tokens for finish in firsts)
        output_tokens = sum(finish.output_tokens for finish in self.finishes.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(finish.cached_tokens for finish in firsts)},
        }


def finish_reason(finish: Finish | None) -> str | None:
    return None if finish is None else "stop" if finish.reason in ("eos", "stop") else "length"


async def generate(exchange: Exchange, model: str | None, read: Callable[[Draft], Writer]) -> None:
    """Serve one generating request. `read` is the dialect's parser, and runs off the event loop."""
    target, text = await exchange.find_text_model(model)
    await exchange.admit()
    service: ModelService = target.model.service
    window, strict = await service.window(), exchange.server.config.strict_fields
    writer = await exchange.off_loop(
        lambda: read(Draft(exchange.id, exchange.body, exchange.caller, target, text, window, strict))
    )
    async with aclosing(_batches(service, writer)) as batches:
        await (_stream if writer.stream else _collect)(exchange, writer, batches)
    if not writer.finished:
        raise Unavailable("The model stopped before it had answered.")


async def _stream(exchange: Exchange, writer: Writer, batches: Batches) -> None:
    has_logprobs = writer.settings.top_logprobs is not None
    async for deltas in batches:
        batch, failure = _without_failure(deltas)
        if has_logprobs and sum(len(d.logprobs) + len(d.prompt_logprobs) for d in batch) > _INLINE_LOGPROBS:
            events = await exchange.off_loop(partial(writer.write_batch, batch))
        else:
            events = writer.write_batch(batch)
        if events or not failure:  # a failure before any output can still have its own status
            await exchange.stream(events, last=writer.finished)
        if failure:
            writer.record(failure)  # raises
        if writer.finished:
            await _drain(batches)


def _without_failure(batch: list[Delta]) -> tuple[list[Delta], Delta | None]:
    """A batch's output, that of a failed choice included, and the bare ending of the first that failed."""
    output: list[Delta] = []
    failure: Delta | None = None
    for delta in batch:
        if delta.finish and delta.finish.reason == "error":
            failure = failure or Delta(delta.choice, finish=delta.finish)
            if delta.text or delta.tokens:
                output.append(replace(delta, finish=None))
        else:
            output.append(delta)
    return output, failure


async def _collect(exchange: Exchange, writer: Writer, batches: Batches) -> None:
    choices: list[list[Delta]] = [[] for _ in range(writer.num_choices)]
    async for batch in batches:
        for delta in batch:
            writer.record(delta)
            choices[delta.choice].append(delta)
    if not writer.finished:
        return

    def whole() -> Any:
        return writer.whole([_joined(deltas) for deltas in choices])

    if writer.num_choices == 1 and writer.settings.top_logprobs is None:
        await exchange.respond(encode_json(whole()))
    else:
        await exchange.respond(await exchange.off_loop(lambda: encode_large(whole())))


async def _drain(batches: Batches) -> None:
    """Let the service reach its own end: closing it earlier would count as a cancellation."""
    async for _ in batches:
        pass


def _batches(service: ModelService, writer: Writer) -> Batches:
    streams = [service.generate(request, stream=writer.stream) for request in writer.plan.requests]
    if writer.plan.requests[0].prompt_logprobs:
        streams = [_sharing_prompt_logprobs(stream) for stream in streams]
    return streams[0] if len(streams) == 1 else _merged(streams, writer.settings.n)


async def _sharing_prompt_logprobs(stream: Batches) -> Batches:
    """They come with choice 0 alone, and every choice begins with them."""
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


async def _merged(streams: list[Batches], n: int) -> Batches:
    """Yields nothing until every prompt has been accepted, so that a refusal still gets its status."""
    news: asyncio.Queue[tuple[int, list[Delta] | Exception | None]] = asyncio.Queue(len(streams))

    async def forward(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                async for batch in stream:
                    await news.put((index, [replace(d, choice=index * n + d.choice) for d in batch]))
        except Exception as error:
            await news.put((index, error))
        else:
            await news.put((index, None))

    tasks = [asyncio.create_task(forward(index)) for index in range(len(streams))]
    unheard, running = set(range(len(streams))), len(streams)
    deltas: list[Delta] = []
    try:
        while running:
            index, item = await news.get()
            if isinstance(item, Exception):
                if deltas and not unheard:
                    yield deltas
                raise item
            unheard.discard(index)
            running -= item is None
            deltas += item or ()
            if not unheard and news.empty():
                yield deltas
                deltas = []
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _joined(deltas: list[Delta]) -> Delta:
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        tokens=tuple(chain.from_iterable(delta.tokens for delta in deltas)),
        logprobs=tuple(chain.from_iterable(delta.logprobs for delta in deltas)),
        prompt_logprobs=deltas[0].prompt_logprobs,
    )


def _rates(name: str, num_tokens: int, seconds: float) -> Json:
    measured = num_tokens > 0 and seconds > 0
    return {
        f"{name}_n": num_tokens,
        f"{name}_ms": round(seconds * 1000, 3),
        f"{name}_per_token_ms": round(seconds * 1000 / num_tokens, 3) if measured else 0.0,
        f"{name}_per_second": round(num_tokens / seconds, 3) if measured else 0.0,
    }
