"""`GenerationService` used directly, as a transport other than HTTP would use it."""

import asyncio

import pytest

from model_runtime.models.kind import ModelKind
from model_runtime.request import Delta, Finish
from serve_app.generation.catalog import Catalog
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.tools import Tool, ToolUse
from serve_app.generation.errors import GenerationFailed, NoTokenLeft
from serve_app.generation.events import Reasoning, Text, ToolArguments, ToolCall, Usage
from serve_app.generation.prompts import PlainPrompts
from serve_app.generation.request import Request
from serve_app.generation.service import GenerationService
from serve_app.generation.workers import Workers
from serve_app.replica.service import Unavailable
from serve_app.tenants.access import Caller
from serve_app.tenants.file import Tenant
from slotwise_kernels.sampling import NO_TOKEN_LEFT
from tests.api_fixtures import model_config
from tests.api_support import CLOCK, user

both_ways = pytest.mark.parametrize("stream", [False, True])


class ScriptedModel:
    def __init__(self, deltas):
        self.deltas = deltas

    async def window(self):
        return 1024

    async def generate(self, request, *, stream):
        for delta in self.deltas:
            yield [delta]


def generate(folder, given, deltas, stream):
    async def run():
        caller = Caller("default", None, Tenant())
        catalog = Catalog([model_config(folder, "m")], {"m": ScriptedModel(deltas)})
        target = await catalog.find("m", caller, ModelKind.GENERATING)
        request = Request(id="r", caller=caller, target=target, input=given)
        generation = await GenerationService(Workers(), gate=None).prepare(request)
        if stream:
            return [update async for updates in generation.stream() for update in updates]
        return await generation.collect()

    return asyncio.run(run())


@both_ways
def test_a_chat_gives_reasoning_text_a_tool_call_an_end_and_usage(thinking_folder, stream):
    tools = (Tool("get_time", {"type": "object"}, False, CLOCK),)
    call = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    deltas = [
        Delta(0, "<think>Hm.</think>"),
        Delta(0, "Look."),
        Delta(0, call, finish=Finish(reason="eos", prompt_tokens=9, cached_tokens=2, output_tokens=4)),
    ]
    chat = Chat(messages=[user("When?")], tools=ToolUse(tools, tools))
    updates = generate(thinking_folder, chat, deltas, stream)
    events = [event for update in updates for event in update.content]
    assert events == [Reasoning("Hm."), Text("Look."), ToolCall(0, "get_time"), ToolArguments(0, "{}")]
    assert updates[-1].end.ends_with_tool_call
    assert updates[-1].usage == Usage(prompt_tokens=9, cached_tokens=2, output_tokens=4)
    assert not any(update.end or update.usage for update in updates[:-1])


@both_ways
@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (Finish(reason="error", error="anything", no_token_left=True), NoTokenLeft),
        (Finish(reason="error", error=NO_TOKEN_LEFT), GenerationFailed),
        (None, Unavailable),
    ],
)
def test_a_failure_has_a_type_that_does_not_depend_on_its_message(tiny_folder, stream, finish, expected):
    with pytest.raises(expected) as caught:
        generate(tiny_folder, PlainPrompts(["a"], "prompt"), [Delta(0, "b", finish=finish)], stream)
    assert caught.type is expected
