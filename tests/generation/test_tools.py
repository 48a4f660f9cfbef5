"""Tool calls, thoughts and structured output."""

import json
import re

import jsonschema
import pytest

from tests.api_support import (
    CLOCK,
    MARKER_IDS,
    ROUTES,
    WEATHER,
    answer_of,
    ask,
    error_of,
    post,
    user,
)

SCHEMA = WEATHER["function"]["parameters"]
THINK, END_THINK, CALL, _ = MARKER_IDS.values()
ARGUMENTS = '{"city": "}\\" {", "unit": "°C"}'
WEATHER_CALL = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
CLOCK_CALL = '{"name": "get_time", "arguments": {}}'


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def chat(client, **fields):
    return answer_of(post(client, "chat", **{"seed": 1, "max_tokens": 1500} | fields))["choices"]


def check_calls(choice):
    assert choice["finish_reason"] == "tool_calls"
    for call in choice["message"]["tool_calls"]:
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(
            arguments, {"get_weather": SCHEMA, "get_time": {"const": {}}}[call["function"]["name"]]
        )
    return [call["function"]["name"] for call in choice["message"]["tool_calls"]]


@pytest.mark.parametrize("model", ["tiny", "thinker"])
def test_even_a_random_model_makes_valid_calls(client, model):
    fields = {"model": model, "tools": [WEATHER, CLOCK], "n": 8, "logit_bias": {END_THINK: 4}}
    # Or it would always pick the same tool, and always one more call.
    fields |= {"temperature": 3, "frequency_penalty": 0.5}
    required = [check_calls(choice) for choice in chat(client, tool_choice="required", **fields)]
    assert {name for names in required for name in names} == {"get_weather", "get_time"}
    assert max(map(len, required)) > 1

    for choice in chat(client, tool_choice="required", parallel_tool_calls=False, **fields):
        assert len(check_calls(choice)) == 1
    named = {"type": "function", "function": {"name": "get_weather"}}
    for choice in chat(client, tool_choice=named, **fields):
        assert (check_calls(choice), choice["message"]["content"]) == (["get_weather"], None)
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for choice in chat(client, tool_choice=subset, **fields):
        assert set(check_calls(choice)) == {"get_time"}


def test_an_automatic_call_is_held_to_its_schema_once_it_begins(client):
    choices = chat(client, model="thinker", tools=[WEATHER], n=12, logit_bias={CALL: 3, 2: 3, THINK: -100})
    calling = [choice for choice in choices if "tool_calls" in choice["message"]]
    assert 0 < len(calling) < len(choices)
    assert all(map(check_calls, calling))
    assert any(choice["message"]["content"] for choice in calling)


def test_a_thought_comes_before_structured_output(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
    (choice,) = chat(
        client, model="thinker", response_format=response_format, logit_bias={THINK: 30, END_THINK: 2}
    )
    assert choice["message"]["reasoning_content"]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


def test_a_regex_closes_a_thought_that_the_template_opened(client):
    (choice,) = chat(client, model="thinker", regex="yes|no", chat_template_kwargs={"open_thought": True})
    assert choice["message"]["content"] in ("yes", "no")


@pytest.mark.parametrize(
    ("text", "fields", "reasoning", "content"),
    [
        ("<think>\nHm.\n</think>\n\nYes. ", {}, "Hm.", "Yes. "),
        ("Hm.\n</think>\n\nYes.", {"chat_template_kwargs": {"open_thought": True}}, "Hm.", "Yes."),
        ("<think>Cut sh", {}, "Cut sh", ""),
        (" The tag <think> is text here.", {}, None, " The tag <think> is text here."),
        ("<think>Hm.</think>Yes.", {"reasoning_format": "none"}, None, "<think>Hm.</think>Yes."),
        (tagged(CLOCK_CALL), {"tools": [CLOCK], "tool_choice": "none"}, None, tagged(CLOCK_CALL)),
    ],
)
def test_reasoning_is_set_apart(client, scripted, text, fields, reasoning, content):
    scripted.text = text
    (choice,) = chat(client, model="scripted", **fields)
    assert (choice["message"].get("reasoning_content"), choice["message"]["content"]) == (reasoning, content)


@pytest.mark.parametrize("model", ["tiny", "thinker"])
def test_tools_calls_and_results_reach_the_prompt_whether_or_not_the_template_knows_them(client, model):
    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Sunny"}]
    body = {"model": model, "messages": messages, "tools": [WEATHER]}
    prompt = answer_of(client.post("/apply-template", json=body))["prompt"]
    assert prompt.index("The weather in a city.") < prompt.index(tagged(WEATHER_CALL)) < prompt.index("Sunny")


def tool_with(parameters, **options):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **options}}


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(client):
    tags = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}
    parameters = {"properties": {"tags": tags, "one": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}}
    assert chat(client, tools=[tool_with(parameters)], max_tokens=1)
    assert error_of(post(client, "chat", tools=[tool_with(parameters, strict=True)]))["param"] == "tools"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [CLOCK, CLOCK]}, "tools[1].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [tool_with({}, name='f"')]}, "tools[0].function.name"),
        ({"tools": [tool_with({"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [tool_with({"properties": {"a": {"$ref": "#/nowhere"}}}, strict=True)]}, "tools"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "regex": "a"}, "regex"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        ({"json_schema": "{"}, "json_schema"),
        ({"regex": "("}, "regex"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused_never_free_text(client, submitted, fields, param):
    assert error_of(post(client, "chat", True, **fields))["param"] == param
    assert not submitted


@pytest.mark.parametrize("route", ROUTES)
def test_each_kind_of_constraint_holds_on_every_route(client, route):
    def text(**fields):
        return ask(client, route, seed=3, max_tokens=400, **fields).texts[0]

    for fields in (
        {"json_schema": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ):
        jsonschema.validate(json.loads(text(**fields)), SCHEMA)
    closing = [["}", 9], ['"', 6]]
    assert isinstance(json.loads(text(response_format={"type": "json_object"}, logit_bias=closing)), dict)
    assert re.fullmatch("[0-9]{3}-é", text(regex="[0-9]{3}-é"))
    assert re.fullmatch("(ab){2,4}", text(grammar='root ::= pair{2,4}\npair ::= "a" "b"'))
