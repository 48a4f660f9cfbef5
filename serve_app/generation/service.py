"""Generate text for any transport: a `Request` goes in, and `Update`s come out.

generation = await service.prepare(request)
async for updates in generation.stream(): ...     # or: await generation.collect()
"""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from model_runtime.request import Delta, Finish
from model_runtime.text.thought import ThoughtCounter
from serve_app.generation.catalog import Target
from serve_app.generation.chat.reply import ReplyParser, ReplyShape
from serve_app.generation.deltas import joined, submit
from serve_app.generation.errors import GenerationFailed, NoTokenLeft
from serve_app.generation.events import Content, End, Reasoning, Text, ToolArguments, ToolCall, Update, Usage
from serve_app.generation.gated import embed_gated, gated
from serve_app.generation.planning import Plan, make_plan
from serve_app.generation.request import Request
from serve_app.generation.tokenizing import Codec
from serve_app.generation.workers import FREE_S, Workers
from serve_app.replica.service import EmbeddingRequest, Embeddings, ModelService, Unavailable
from serve_app.tenants.caller import Caller
from serve_app.tenants.token_gate import TokenGate

T = TypeVar("T")

_INLINE_TOKENS = 1024  # following a longer thought on the event loop would hold up other streams
_CUT_SHORT = "The model stopped before it had answered."


class GenerationService:
    def __init__(self, workers: Workers, gate: TokenGate) -> None:
        self._workers, self._gate = workers, gate

    async def prepare(self, request: Request) -> "Generation":
        """Check, template and tokenize a request, off the event loop. Nothing runs on the model yet."""
        model = request.target.model
        text, window = await model.text(), await model.service.window()
        plan = await _in_thread(self._workers, request.caller, lambda: make_plan(request, text, window))
        return Generation(request, plan, text.codec, self._workers, await gated(self._gate, request, plan))

    async def embed(self, caller: Caller, target: Target, request: EmbeddingRequest) -> Embeddings:
        """Embed the inputs, no faster than the caller's token quota allows."""
        timeout_s = round(request.deadline - time.time())
        return await embed_gated(self._gate, caller, target.model.service, request, timeout_s)


async def _in_thread(workers: Workers, caller: Caller, work: Callable[[], T]) -> T:
    return await workers.run(caller.tenant, work, weight=caller.limits.weight, free_s=FREE_S)


class Generation:
    """A prepared request. Run it once, by `stream` or `collect`; cancelling either cancels the request.

    Both raise a replica's refusal before any update, and GenerationFailed if a choice fails later.
    """

    def __init__(
        self, request: Request, plan: Plan, codec: Codec, workers: Workers, model: ModelService
    ) -> None:
        self.request, self.plan, self.codec = request, plan, codec
        self.ends: dict[int, End] = {}  # by choice, as they come
        self.failure: GenerationFailed | None = None
        self.cached_tokens = 0  # of the latest update's prompt, for dialects that tell this before the end
        self._workers, self._model = workers, model
        self._pace = partial(workers.host_time.pace, request.caller.tenant, request.caller.limits.weight)
        choices = range(plan.num_choices)
        self._parsers = (
            [] if plan.reply_shape == ReplyShape() else [ReplyParser(plan.reply_shape) for _ in choices]
        )
        self._thoughts = {
            choice: ThoughtCounter(markers, codec.vocabulary.token_bytes)
            for choice in choices
            if (markers := plan.thoughts[choice // plan.settings.n])
        }
        self._num_calls = [0 for _ in choices]
        self._tokens: list[list[int]] = [[] for _ in choices if plan.settings.return_tokens]

    @property
    def finished(self) -> bool:
        return len(self.ends) == len(self._num_calls)

    async def stream(self) -> AsyncGenerator[list[Update], None]:
        """Yield updates in batches. The first comes once the request is accepted, and may be empty.

        Output that arrives with a failure is still yielded, with `failure` already set.
        Read to the end even once `finished`, since closing earlier counts as a cancellation.
        """
        async with aclosing(submit(self._model, self.plan.requests, self._pace, stream=True)) as batches:
            async for deltas in batches:
                if self.finished:
                    continue
                updates = []
                for delta in deltas:
                    if not (delta.finish and delta.finish.reason == "error"):
                        updates.append(self._update(delta))
                        continue
                    if delta.text or delta.tokens:
                        updates.append(self._update(replace(delta, finish=None)))
                    self.failure = self.failure or self._failed(delta.choice, delta.finish)
                yield updates
                if self.failure:
                    raise self.failure
        if not self.finished:
            raise Unavailable(_CUT_SHORT)

    async def collect(self) -> list[Update]:
        """One update for each choice, which holds all that `stream` would have given for it."""
        choices: list[list[Delta]] = [[] for _ in range(self.plan.num_choices)]
        async with aclosing(submit(self._model, self.plan.requests, self._pace, stream=False)) as batches:
            async for batch in batches:
                for delta in batch:
                    choices[delta.choice].append(delta)
                    if delta.finish and delta.finish.reason == "error":
                        self._update(replace(joined(choices[delta.choice]), finish=None))
                        raise self._failed(delta.choice, delta.finish)
        if not all(deltas and deltas[-1].finish for deltas in choices):
            raise Unavailable(_CUT_SHORT)

        def join() -> list[Update]:
            return [self._update(joined(deltas)) for deltas in choices]

        is_short = not self._thoughts or sum(len(delta.tokens) for delta in choices[0]) <= _INLINE_TOKENS
        if len(choices) == 1 and is_short:
            return join()
        return await _in_thread(self._workers, self.request.caller, join)

    def _update(self, delta: Delta) -> Update:
        choice, text, self.cached_tokens = delta.choice, delta.text, delta.cached_tokens
        if self._tokens:
            self._tokens[choice] += delta.tokens
        if choice in self._thoughts:
            self._thoughts[choice].push(delta.tokens)
        content: list[Content] = self._parse(delta) if self._parsers else [Text(text)] if text else []
        update = Update(choice, content, text, delta.tokens, delta.logprobs, delta.prompt_logprobs)
        if delta.finish:
            update.end = self.ends[choice] = self._end(choice, delta.finish)
            update.usage = self.usage() if self.finished else None
        return update

    def _parse(self, delta: Delta) -> list[Content]:
        content: list[Content] = []
        for kind, text in self._parsers[delta.choice].feed(delta.text, ended=delta.finish is not None):
            if kind == "content":
                content.append(Text(text))
            elif kind == "reasoning_content":
                content.append(Reasoning(text))
            elif kind == "call":
                content.append(ToolCall(self._num_calls[delta.choice], text))
                self._num_calls[delta.choice] += 1
            else:
                content.append(ToolArguments(self._num_calls[delta.choice] - 1, text))
        return content

    def _end(self, choice: int, finish: Finish) -> End:
        prompt = choice // self.plan.settings.n
        return End(
            finish=finish,
            seed=self.plan.requests[prompt].seed,
            truncated_tokens=self.plan.prompts[prompt].truncated_tokens,
            truncated_messages=self.plan.prompts[prompt].truncated_messages,
            adjusted=self.plan.adjusted[prompt],
            tokens=self._tokens[choice] if self._tokens else None,
            num_tool_calls=self._num_calls[choice],
            ends_with_tool_call=bool(self._parsers) and self._parsers[choice].ends_with_call,
        )

    def _failed(self, choice: int, finish: Finish) -> GenerationFailed:
        return (NoTokenLeft if finish.no_token_left else GenerationFailed)(self._end(choice, finish))

    def usage(self) -> Usage:
        """Only once `finished`."""
        firsts = [self.ends[choice].finish for choice in range(0, len(self.ends), self.plan.settings.n)]
        return Usage(
            prompt_tokens=sum(finish.prompt_tokens for finish in firsts),
            cached_tokens=sum(finish.cached_tokens for finish in firsts),
            output_tokens=sum(end.finish.output_tokens for end in self.ends.values()),
            reasoning_tokens=sum(thought.num_tokens for thought in self._thoughts.values()),
        )
