"""/v1/messages, through Anthropic's client and its types."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from model_runtime.errors import Overloaded
from model_runtime.request import Finish
from tests.api_support import WEATHER, answer_of, events_of, post, user
from tests.dialects.test_responses import ARGUMENTS, CHAT_ROUND, REPLY

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
ANTHROPIC_WEATHER = {
    "name": "get_weather",
    "description": WEATHER["function"]["description"],
    "input_schema": WEATHER["function"]["parameters"],
}
MESSAGES_ROUND = [
    {
        "role": "user",
        "content": [{"type": "text", "text": "Weather?", "cache_control": {"type": "ephemeral"}}],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "id": "c1", "name": "get_weather", "input": json.loads(ARGUMENTS)},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Sunny"}]},
    {"role": "system", "content": "Be brief."},
]
ASKING = {"model": "scripted", "max_tokens": 99, "messages": [user("Hi")]}


@pytest.fixture
def api(server):
    with anthropic.Anthropic(base_url=server.url, api_key="no-key", max_retries=0) as client:
        yield client


def test_a_stream_adds_up_to_the_whole_message(client, api, scripted):
    scripted.text, scripted.window, fields = REPLY, 2048, ASKING | {"tools": [ANTHROPIC_WEATHER]}
    events = events_of(client.post(PATH, json=fields | {"stream": True}))
    assert [EVENT.validate_python(event).type for event in events][-2:] == ["message_delta", "message_stop"]
    with api.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, Message.model_validate(answer_of(client.post(PATH, json=fields)))):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input) == ("Hm.", "One moment.", json.loads(ARGUMENTS))
        assert thought.signature and message.stop_reason == "tool_use"


def test_blocks_make_the_prompt_of_the_same_chat(client, api, scripted):
    scripted.window = 2048
    fields = {
        "model": "scripted",
        "system": "Rules",
        "messages": MESSAGES_ROUND,
        "tools": [ANTHROPIC_WEATHER],
    }
    api.messages.create(max_tokens=9, **fields)
    messages = [{"role": "system", "content": "Rules"}, *CHAT_ROUND]
    answer_of(post(client, "chat", model="scripted", messages=messages, tools=[WEATHER]))
    ours, chat = scripted.requests
    assert (ours.prompt, ours.settings.grammar) == (chat.prompt, chat.settings.grammar)
    assert api.messages.count_tokens(**fields).input_tokens == len(chat.prompt)


def test_the_billing_header_spoils_no_cache_and_cache_reads_are_not_input_tokens(api):
    def ask(number):
        texts = (f"x-anthropic-billing-header: cc_version=2.1; cch={number};", "You follow rules. " * 8)
        system = [{"type": "text", "text": text} for text in texts]
        with api.messages.stream(model="tiny", max_tokens=2, system=system, messages=[user("Hi")]) as stream:
            at_start = next(iter(stream)).message.usage.model_copy()
            usage = stream.get_final_message().usage
        assert at_start.input_tokens == usage.input_tokens
        return usage

    cold, warm = ask(1), ask(2)
    assert (cold.cache_read_input_tokens, warm.input_tokens <= 16) == (0, True)
    assert warm.input_tokens + warm.cache_read_input_tokens == cold.input_tokens


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (Finish(reason="eos"), "end_turn"),
        (Finish(reason="stop", stop_text="END"), "stop_sequence"),
        (Finish(reason="max_tokens"), "max_tokens"),
        (Finish(reason="context_full"), "model_context_window_exceeded"),
    ],
)
def test_stop_reasons(api, scripted, finish, reason):
    scripted.text, scripted.finish = "Some", finish
    message = api.messages.create(**ASKING, stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == (reason, finish.stop_text)
    assert scripted.requests[0].settings.stop == ("END",)


def test_a_call_that_is_cut_short_keeps_its_complete_arguments(api, scripted):
    scripted.text, scripted.finish, scripted.window = (
        REPLY.partition("°C")[0],
        Finish(reason="max_tokens"),
        2048,
    )
    message = api.messages.create(**ASKING, tools=[ANTHROPIC_WEATHER])
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {"city": "Oslo"})


def test_thinking_metadata_and_a_format_reach_the_engine(api, scripted):
    api.messages.create(
        **ASKING, thinking={"type": "enabled", "budget_tokens": 50}, metadata={"user_id": "u7"}
    )
    api.messages.create(**ASKING, thinking={"type": "disabled"})
    api.messages.create(**ASKING, output_config={"format": {"type": "json_schema", "schema": {"const": 7}}})
    thinking, not_thinking, formatted = scripted.requests
    assert (thinking.thinking_limit.budget, thinking.user) == (50, "u7")
    assert len(not_thinking.prompt) > len(thinking.prompt)  # by the template's empty thought
    assert '"const":7' in formatted.settings.grammar.source


def test_512_tools_are_taken_and_server_tools_passed_over(client, scripted):
    scripted.window = 2**20
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": "A path. " * 100}}}
    tools = [{"name": f"tool_{number}", "input_schema": schema} for number in range(511)]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    assert answer_of(client.post(PATH, json=ASKING | {"tools": tools}))["slotwise"]["ignored"] == [
        "tools[511]"
    ]
    assert "512" in client.post(PATH, json=ASKING | {"tools": [*tools, tools[0]]}).json()["error"]["message"]


def test_errors_have_anthropics_shape(api, scripted):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 256 maximum"
    ) as refusal:
        api.messages.create(**ASKING | {"messages": [user("word " * 200)]}, stream=True)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        api.messages.create(**ASKING | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]"):
        api.messages.create(**ASKING | {"messages": [user([{"type": "container_upload"}])]})
    scripted.text, scripted.finish = "Some", Finish(reason="error", error="NaN logits")
    with pytest.raises(anthropic.APIStatusError, match=r"NaN logits.*api_error"):
        list(api.messages.create(**ASKING, stream=True))
    scripted.refusal = Overloaded("replica")
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        api.messages.create(**ASKING)


def test_the_client_lists_the_models(api):
    assert {model.id: model.max_input_tokens for model in api.models.list()}["scripted"] >= 256
