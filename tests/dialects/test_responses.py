"""/v1/responses, with the official client's types as the judge of every event."""

import json
import time

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from model_runtime.request import Finish
from serve_app.accounting.retention import delete_expired_responses
from serve_app.accounting.store import responses
from serve_app.accounting.store.database import DatabaseUnavailable
from tests.accounting.parts import asynchronous
from tests.api_fixtures import model_config, serving, write_tenants
from tests.api_support import WEATHER, ScriptedEngine, answer_of, error_of, events_of, post, user
from tests.databases import database, database_url, postgres  # noqa: F401

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
ARGUMENTS = '{"city": "Oslo", "unit": "°C"}'
CALL = f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
REPLY = f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}"
RESPONSES_ROUND = [
    {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
    {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": ARGUMENTS},
    {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    {"role": "developer", "content": "Be brief."},
]
CHAT_ROUND = [
    user("Weather?"),
    {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "c1", "function": {"name": "get_weather", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
    {"role": "developer", "content": "Be brief."},
]


def stream(client, **fields):
    """The events, once each has passed the client's types."""
    events = events_of(client.post(PATH, json={"model": "scripted", "input": "Hi", "stream": True} | fields))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    return events


def kinds(events):
    return [event["type"].removeprefix("response.") for event in events]


def without_ids(output):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in output]


def test_a_stream_has_each_items_life_cycle_and_adds_up_to_the_whole_response(client, scripted):
    scripted.text, scripted.window = REPLY, 2048
    events = stream(client, tools=[FLAT_WEATHER])
    assert kinds(events) == [
        "created", "in_progress",
        *(
            name
            for text in ("reasoning_text", "output_text")
            for name in (
                "output_item.added", "content_part.added", f"{text}.delta",
                f"{text}.done", "content_part.done", "output_item.done",
            )
        ),
        "output_item.added", "function_call_arguments.delta", "function_call_arguments.done",
        "output_item.done", "completed",
    ]  # fmt: skip
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    whole = answer_of(client.post(PATH, json={"model": "scripted", "input": "Hi", "tools": [FLAT_WEATHER]}))
    assert without_ids(whole["output"]) == without_ids(output)
    thought, message, call = Response.model_validate(whole).output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", json.loads(ARGUMENTS))


def test_items_make_the_prompt_of_the_same_chat(client, scripted):
    scripted.window = 2048
    fields = {"model": "scripted", "instructions": "Rules", "input": RESPONSES_ROUND, "tools": [FLAT_WEATHER]}
    answer_of(client.post(PATH, json=fields))
    messages = [{"role": "system", "content": "Rules"}, *CHAT_ROUND]
    answer_of(post(client, "chat", model="scripted", messages=messages, tools=[WEATHER]))
    ours, chat = scripted.requests
    assert (ours.prompt, ours.settings.grammar) == (chat.prompt, chat.settings.grammar)
    assert answer_of(client.post(f"{PATH}/input_tokens", json=fields))["input_tokens"] == len(chat.prompt)


def test_a_stream_ends_as_incomplete_or_failed(client, scripted):
    scripted.text, scripted.finish = "Some", Finish(reason="max_tokens")
    last = stream(client)[-1]["response"]
    assert (last["status"], last["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert last["output"][0]["status"] == "incomplete"
    scripted.finish = Finish(reason="error", error="NaN logits")
    last = stream(client)[-1]["response"]
    assert (last["status"], last["error"]) == ("failed", {"code": "server_error", "message": "NaN logits"})
    assert last["output"][0]["content"][0]["text"] == "Some"


def test_a_prompt_over_the_window_fails_the_stream_and_refuses_a_whole_request(client, scripted):
    fields = {
        "model": "scripted",
        "input": [user("word " * 20), {"role": "assistant", "content": "Yes"}] * 9 + [user("?")],
    }
    error = error_of(client.post(PATH, json=fields))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    events = events_of(client.post(PATH, json=fields | {"stream": True}))
    assert kinds(events) == ["created", "in_progress", "failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert stream(client, **fields, truncation="auto")[-1]["response"]["slotwise"]["truncated_tokens"] > 0


def test_hosted_tools_and_idle_options_are_passed_over_and_reported(client, scripted):
    last = stream(
        client,
        input=[user("Hi"), {"type": "web_search_call", "id": "ws_1"}],
        tools=[{"type": "web_search"}],
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
        reasoning={"summary": "auto"},
        store=True,
    )[-1]["response"]
    assert last["slotwise"]["ignored"] == [
        "tools[0]", "input[1]", "include.reasoning.encrypted_content", "text.verbosity",
        "reasoning.summary", "store",
    ]  # fmt: skip
    assert (last["tools"], last["store"]) == ([], False)


def test_log_probabilities_come_with_the_text(client):
    fields = {"model": "tiny", "input": "Hi", "regex": "[a-d]{9}", "seed": 1, "top_logprobs": 2}
    events = stream(client, **fields)
    (part,) = events[-1]["response"]["output"][0]["content"]
    assert len(part["logprobs"]) == events[-1]["response"]["usage"]["output_tokens"]
    sent = [entry for event in events if event["type"].endswith("delta") for entry in event["logprobs"]]
    assert "".join(entry["token"] for entry in sent).startswith(part["text"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": [user("a"), {"type": "function_call", "name": "f"}]}, "input[1].call_id"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "text.format"),
        ({"tools": [FLAT_WEATHER, FLAT_WEATHER]}, "tools[1].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"previous_response_id": "resp_" + "0" * 24}, "previous_response_id"),
    ],
)
def test_a_wrong_request_is_refused_by_name(client, scripted, fields, param):
    body = {"model": "scripted", "input": "Hi", "stream": True} | fields
    assert error_of(client.post(PATH, json=body))["param"] == param


@pytest.fixture
def storing(thinking_folder, database_url, tmp_path):  # noqa: F811
    engine = ScriptedEngine()
    engine.text, engine.window = REPLY, 4096
    options = {"database": database_url, "tenants": write_tenants(tmp_path, a={}, b={})}
    with serving(model_config(thinking_folder, "m"), engines={"m": engine}, **options) as server:
        server.api, server.other = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0).responses
            for key in ("key-a", "key-b")
        )
        yield server


def test_a_stored_response_is_continued_read_and_deleted_within_its_tenant(storing, monkeypatch):
    api, requests, options = (
        storing.api,
        storing.engines["m"].requests,
        {"model": "m", "tools": [FLAT_WEATHER]},
    )
    with api.stream(input="Weather\0?", instructions="Old rules", **options) as events:
        first = events.get_final_response()
    assert api.retrieve(first.id).output[2].arguments == first.output[2].arguments
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sunny"}
    items = [item.to_dict() for item in api.retrieve(first.id).output]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    second = api.create(input=[result], previous_response_id=first.id, **options)
    unstored = api.create(input=[user("Weather\0?"), *items, result], store=False, **options)
    api.create(input=[user("Weather\0?"), *references, result], **options)
    assert requests[1].prompt == requests[2].prompt == requests[3].prompt

    for attempt in (
        lambda: storing.other.retrieve(first.id),
        lambda: storing.other.delete(first.id),
        lambda: storing.other.create(input="Hi", previous_response_id=first.id, **options),
        lambda: storing.other.create(input=references, **options),
        lambda: api.retrieve(unstored.id),
    ):
        with pytest.raises(openai.APIStatusError, match="There is no stored response"):
            attempt()
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(first.id)
    api.create(input="More", previous_response_id=second.id, **options)
    assert requests[-1].prompt[: len(requests[1].prompt)] == requests[1].prompt

    def unavailable(*arguments, **options):
        raise DatabaseUnavailable("it is down")

    monkeypatch.setattr(responses, "add", unavailable)
    unsaved = api.create(input="Hi", **options)
    assert (unsaved.output_text, unsaved.store, unsaved.slotwise["ignored"]) == (
        "One moment.",
        False,
        ["store"],
    )


def test_an_operator_can_switch_storing_off(thinking_folder, tmp_path):
    options = {"database": f"sqlite:///{tmp_path}/db", "response_retention_days": 0}
    with serving(model_config(thinking_folder, "m"), engines={"m": ScriptedEngine()}, **options) as server:
        first = answer_of(server.client.post(PATH, json={"input": "Hi"}))
        assert first["store"] is False
        assert "stores none" in error_of(server.client.get(f"{PATH}/{first['id']}"), 404)["message"]
        with server.database.transaction(write=False) as connection:
            assert not connection.execute(responses.responses.select()).all()


@asynchronous
async def test_old_responses_go_by_age_and_by_their_tenants_size(database):  # noqa: F811
    def add(tenant, name, age_days=0):
        row = responses.StoredResponse(name, int(time.time()) - 86400 * age_days, 1, b"r" * 50, b"h" * 50)
        return database.write(lambda connection: responses.add(connection, tenant, row, max_bytes=300))

    await add("b", "b-old", age_days=31)
    await add("b", "b-new", age_days=29)
    for number in range(5):
        await add("a", f"a{number}")
    await delete_expired_responses(database, 30)
    rows = await database.read(lambda connection: connection.execute(responses.responses.select()).all())
    assert sorted(row.id for row in rows) == ["a2", "a3", "a4", "b-new"]
