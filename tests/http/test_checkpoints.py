"""Work that grows with a request's input stops at a checkpoint once the request has ended."""

import asyncio
import json
import threading

import pytest

from model_runtime.errors import InvalidRequest
from model_runtime.request import TokenLogprobs
from serve_app.config import constraints, fields
from serve_app.dialects import logprobs
from serve_app.dialects.llama.tokens import TemplateRequest
from serve_app.generation import workers
from serve_app.generation.catalog import load_text
from serve_app.http import parsing
from tests.api_fixtures import model_config

MANY = 10_000
SCORES = [TokenLogprobs(token=0, logprob=-1.0, top=())] * MANY
FUNCTION = {"function": {"name": "f"}}


def read_chat(*messages, **more):
    return TemplateRequest.read({"messages": [*messages, {"role": "user", "content": ""}], **more}, False)


WORK = {
    "encode": lambda text: text.codec.encode("word " * 500_000),
    "decode": lambda text: text.codec.decode([99] * MANY),
    "token-ids": lambda text: text.codec.check_ids([99] * MANY, "prompt"),
    "escape": lambda text: text.template.controls.escape({"x": [0] * MANY}),
    "messages": lambda _: read_chat(*[{"role": "user", "content": ""}] * MANY),
    "parts": lambda _: read_chat({"role": "user", "content": ["a"] * MANY}),
    "calls": lambda _: read_chat({"role": "assistant", "tool_calls": [FUNCTION] * MANY}),
    "allowed-tools": lambda _: read_chat(
        tools=[FUNCTION], tool_choice={"type": "allowed_tools", "allowed_tools": {"tools": [FUNCTION] * MANY}}
    ),
    "chat-scores": lambda _: logprobs.chat_logprobs([b"a"], SCORES),
    "llama-scores": lambda _: logprobs.llama_logprobs([b"a"], SCORES, False),
    "completion-scores": lambda _: logprobs.CompletionLogprobsBuilder([b"a"]).add(SCORES),
}


@pytest.fixture(scope="module")
def text(tiny_folder):
    return load_text(model_config(tiny_folder, "tiny"))


@pytest.mark.parametrize("name", WORK)
def test_long_work_ends_midway_when_its_request_does(text, name, monkeypatch):
    turns = []

    def end_at_the_fifth(job):
        turns.append(job)
        if len(turns) == 5:
            raise asyncio.CancelledError

    monkeypatch.setattr(workers._Job, "wait_for_turn", end_at_the_fifth)
    with pytest.raises(asyncio.CancelledError):
        workers._Job(workers.HostTime(1), "a", 1, 0, threading.Lock()).run(lambda: WORK[name](text))


def test_a_schema_with_too_many_values_is_refused_before_it_is_written_out(monkeypatch):
    largest = {"enum": [0] * (constraints.MAX_GRAMMAR_BYTES // 2 - 5)}
    assert json.loads(constraints.schema_grammar(largest).source) == largest
    monkeypatch.setattr(constraints, "json", None)
    with pytest.raises(InvalidRequest, match="`json_schema` is over the limit of 256 KiB"):
        fields.parse_settings({"json_schema": {"a": [{"enum": [0] * 50_000}] * 3}})


def test_signs_are_counted_across_slices():
    assert parsing.object_bytes(b'{"a":[0,' * 100_000) == 100_000 * (2 * 64 + 2 * 96)
