"""A response while it is being written, and the events that tell of each change to it."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from serve_app.dialects.items import Item, Items
from serve_app.dialects.logprobs import ChatLogprob
from serve_app.dialects.openai.responses.request import ResponsesRequest
from serve_app.dialects.openai.responses.schemas import ItemStatus
from serve_app.dialects.report import finish_reason
from serve_app.generation.events import Content, End, Usage
from serve_app.generation.planning import Plan
from serve_app.http.errors import ApiError

Event = dict[str, Any]

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class OpenResponse:
    def __init__(self, body: ResponsesRequest, response_id: str, model: str, *, store: bool) -> None:
        self.fields: dict[str, Any] = _initial_fields(body) | {
            "id": response_id,
            "model": model,
            "store": store,
        }
        self.has_begun = False
        self._items, self._numbers = Items(), count()
        self._unsent_logprobs: list[ChatLogprob] = []
        self._logprobs: dict[int, list[ChatLogprob]] = {}  # by item
        self._last_status: ItemStatus = "in_progress"  # the items before the last are complete

    def note_plan(self, plan: Plan) -> None:
        self.fields |= {
            "max_output_tokens": plan.requests[0].max_tokens,
            "temperature": plan.settings.temperature,
            "top_p": plan.settings.top_p,
            "truncation": "disabled" if plan.settings.truncation == "disabled" else "auto",
        }

    def begin(self) -> list[Event]:
        self.has_begun = True
        return [self._event(name, response=self.snapshot()) for name in ("created", "in_progress")]

    def add(self, content: list[Content], logprobs: list[ChatLogprob]) -> Iterator[Event]:
        """Only text has a place for log probabilities, so those of other tokens go with the next text."""
        self._unsent_logprobs += logprobs
        for change, item in self._items.extend_with(content):
            if change == "open":
                yield from self._opening(item)
            elif change == "close":
                yield from self._closing(item, "completed")
            else:
                scores = {"logprobs": self._take_logprobs(item)} if item.kind == "text" else {}
                yield self._item_event(f"{_STREAMS[item.kind]}.delta", item, delta=item.pieces[-1], **scores)

    def finish(self, end: End, usage: Usage) -> list[Event]:
        """All the last events but `last_event`."""
        is_complete = finish_reason(end) != "length"
        events = [] if self._items else list(self._opening(self._items.open("text")))  # an empty answer
        if texts := [item for item in self._items if item.kind == "text"]:
            self._take_logprobs(texts[-1])
        is_cut_call = self._items[-1].kind == "call" and not end.ends_with_tool_call
        self._last_status = "completed" if is_complete and not is_cut_call else "incomplete"
        self.fields |= {
            "status": "completed" if is_complete else "incomplete",
            "completed_at": int(time.time()) if is_complete else None,
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }
        return [*events, *self._closing(self._items[-1], self._last_status)]

    def fail(self, error: ApiError) -> list[Event]:
        events = [] if self.has_begun else self.begin()
        code = error.code if error.code == "context_length_exceeded" else _FAILURE_CODES.get(error.status)
        self._last_status = "incomplete"
        self.fields |= {
            "status": "failed",
            "store": False,
            "error": {"code": code or "server_error", "message": str(error)},
        }
        return [*events, self.last_event()]

    def last_event(self) -> Event:
        return self._event(self.fields["status"], response=self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        last = len(self._items) - 1
        output = [
            self._written(i, self._last_status if i.index == last else "completed") for i in self._items
        ]
        return self.fields | {"output": output}

    def _take_logprobs(self, item: Item) -> list[ChatLogprob]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        self._logprobs.setdefault(item.index, []).extend(taken)
        return taken

    def _opening(self, item: Item) -> Iterator[Event]:
        empty = self._written(item, "in_progress")
        if item.kind != "call":
            empty["content"] = []
        yield self._event("output_item.added", output_index=item.index, item=empty)
        if item.kind != "call":
            yield self._item_event("content_part.added", item, part=self._part(item))

    def _closing(self, item: Item, status: ItemStatus) -> Iterator[Event]:
        done = f"{_STREAMS[item.kind]}.done"
        if item.kind == "call":
            yield self._item_event(done, item, name=item.name, arguments=item.text)
        else:
            part = self._part(item)
            yield self._item_event(
                done, item, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield self._item_event("content_part.done", item, part=part)
        yield self._event("output_item.done", output_index=item.index, item=self._written(item, status))

    def _part(self, item: Item) -> dict[str, Any]:
        if item.kind == "reasoning":
            return {"type": "reasoning_text", "text": item.text}
        logprobs = list(self._logprobs.get(item.index, ()))
        return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": logprobs}

    def _written(self, item: Item, status: ItemStatus) -> dict[str, Any]:
        common = {"id": self._id(_ID_PREFIXES[item.kind], item), "status": status}
        if item.kind == "call":
            call = {"call_id": self._id("call", item), "name": item.name, "arguments": item.text}
            return {"type": "function_call", **common, **call}
        if item.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": [self._part(item)]}
        return {"type": "message", **common, "role": "assistant", "content": [self._part(item)]}

    def _id(self, prefix: str, item: Item) -> str:
        """It holds the response's id, so that an `item_reference` can be looked up."""
        return f"{prefix}_{self.fields['id'].removeprefix('resp_')}{item.index:x}"

    def _item_event(self, name: str, item: Item, /, **fields: Any) -> Event:
        place = {"item_id": self._id(_ID_PREFIXES[item.kind], item), "output_index": item.index}
        return self._event(name, **place, **({} if item.kind == "call" else {"content_index": 0}), **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _initial_fields(body: ResponsesRequest) -> dict[str, Any]:
    functions = (tool.definition["function"] for tool in body.tools if tool)
    choice = body.tool_choice
    return {
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        **dict.fromkeys(
            ("completed_at", "error", "incomplete_details", "max_output_tokens", "temperature", "top_p")
        ),
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "metadata": body.metadata,
        "tools": [{"type": "function", "parameters": None, "strict": False} | each for each in functions],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": (body.text and body.text.format) or {"type": "text"}},
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "truncation": "disabled",
        "service_tier": "flex" if body.flex else "default",
        "output": [],
        # After all that repeats the request, since a batch looks for the last key of this name.
        "usage": None,
    }
