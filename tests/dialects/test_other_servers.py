"""Requests as they are written for vLLM, SGLang and llama.cpp, and the same answer in every dialect."""

import json
import re

import pytest

from model_runtime.settings import DECLARATIONS
from tests.api_fixtures import model_config, serving
from tests.api_support import (
    CHAT,
    QUESTION,
    ROUTES,
    ScriptedEngine,
    answer_of,
    ask,
    assistant,
    chatml,
    error_of,
    events_of,
    post,
    user,
)
from tests.generation.test_settings import BASE, EXAMPLES

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "name", [name for name in DECLARATIONS if name not in ("n", "truncation", "thinking_budget")]
)
def test_a_setting_gives_the_text_of_a_chat_in_responses_messages_and_tensors(client, submitted, name):
    value, others = EXAMPLES[name]
    fields = BASE | ({"n_keep": 4} if "n_ctx" in {name, *others} else {}) | others | {name: value}
    (expected,) = ask(client, "chat", **fields).texts
    whole = answer_of(client.post("/v1/responses", json={"model": "tiny", "input": QUESTION} | fields))
    events = events_of(
        client.post(
            "/v1/messages", json={"model": "tiny", "messages": [user(QUESTION)], "stream": True} | fields
        )
    )
    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [chatml(QUESTION)]}]
    inferred = answer_of(client.post("/v2/models/tiny/infer", json={"inputs": inputs, "parameters": fields}))
    assert whole["output"][0]["content"][0]["text"] == expected
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == expected
    assert inferred["outputs"][0]["data"] == [expected]
    assert len({request.settings for request in submitted}) == 1


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["a.b", "a.b|c", "é/\n"]}, r"a\.b|a\.b\|c|é/\n"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_json": {"enum": [17]}}, "17"),
        ({"guided_json": '{"enum": [17]}'}, "17"),
        ({"guided_grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"guided_grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"ebnf": 'root ::= "yes" | "no"'}, "yes|no"),
        (
            {"structured_outputs": {"choice": ["yes", "no"], "json_object": None, "disable_fallback": True}},
            "yes|no",
        ),
        ({"structured_outputs": {"json": {"enum": [17]}}}, "17"),
        ({"structured_outputs": {"regex": "x+"}}, "x+"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*"),
        ({"regex": "abcd", "stop": "c", "no_stop_trim": True}, "abc"),
        ({"logit_bias": {"z": 100}, "temperature": -1, "max_new_tokens": 3}, "zzz"),
    ],
)
def test_a_constraint_is_obeyed_on_every_route(client, fields, pattern):
    for seed, route in enumerate(ROUTES):
        answer = ask(client, route, seed=seed, **fields)
        assert re.fullmatch(pattern, answer.texts[0]) and not answer.report["ignored"]


def test_a_stop_token_ends_the_output_once_min_tokens_are_out(client):
    (z,) = answer_of(client.post("/tokenize", json={"content": "z"}))["tokens"]
    fields = {"logit_bias": {"z": 100}, "stop_token_ids": [z], "min_tokens": 2}
    answer = ask(client, "chat", **fields)
    assert (answer.texts, answer.report["stop_reason"]) == (["zz"], "stop")
    assert ask(client, "llama", True, include_stop_str_in_output=True, **fields).texts == ["zzz"]


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [5]}, {"stop_regex": "a"}, {"structural_tag": "{}"}, {"use_beam_search": True},
        {"guided_whitespace_pattern": " "}, {"logits_processors": ["a.b"]}, {"custom_logit_processor": "a"},
        {"structured_outputs": {"structural_tag": "{}"}}, {"guided_choice": []}, {"stop_token_ids": [99999]},
        {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}},
    ],
)  # fmt: skip
def test_a_constraint_that_cannot_be_obeyed_is_refused(client, fields):
    assert {error_of(post(client, route, **fields))["param"] for route in ROUTES} == set(fields)


@pytest.mark.parametrize("model", ["tiny", "thinker"])
@pytest.mark.parametrize("before", ["", "\n", "Here it is:\n"])
def test_a_schema_goes_on_from_the_prefill(client, model, before):
    for seed, begun in enumerate(['{"city":"Li', "{", '{"city": "Lima", "big": true}', ""]):
        messages = [user("Where?"), assistant(before + begun or "So:")]
        answer = ask(
            client, "chat", model=model, messages=messages, json_schema=CITY, seed=seed, max_tokens=150
        )
        assert set(json.loads(begun + answer.texts[0])) == {"city", "big"}


def test_a_regex_goes_on_from_the_prefill_and_a_prefill_against_the_schema_is_refused(client):
    assert ask(client, "chat", messages=[user("?"), assistant("ab")], regex="abcd").texts == ["cd"]
    error = error_of(post(client, "chat", messages=[user("?"), assistant('{"town":')], json_schema=CITY))
    assert error["param"] == "messages"


SLOPPY = [
    ({"type": "string", "pattern": "^(?!tmp)[a-z]+$"}, ".pattern"),
    ({"$ref": "#/$defs/Gone"}, ".$ref"),
    ({"$ref": "https://example.com/schema.json"}, ".$ref"),
    ({"type": "str"}, ".type"),
    ({"type": "string", "required": True, "pattern": r"(a)\1"}, ".pattern"),
    ({"enum": []}, ".enum"),
    ({"type": "integer", "minimum": 5, "maximum": 1}, ".maximum"),
    ({"type": "string", "pattern": "(("}, ""),
    ({"type": "integer", "enum": ["a"]}, ""),
    ("string", ""),
]


@pytest.mark.parametrize(("schema", "keyword"), SLOPPY)
def test_what_a_loose_tool_gets_wrong_is_left_free_and_reported(client, schema, keyword):
    properties = {"mode": {"enum": ["fast"]}, "path": schema}
    parameters = {"type": "object", "properties": properties, "required": ["mode", "path"]}
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    tools[1]["function"]["parameters"] = parameters
    fields = {"tools": tools, "tool_choice": "required", "model": "thinker", "max_tokens": 1}
    assert f"tools.b.properties.path{keyword}" in ask(client, "chat", **fields).report["ignored"]
    tools[1]["function"]["strict"] = True
    assert error_of(post(client, "chat", **fields))["param"] == "tools"


def test_the_rest_of_a_loose_tool_is_still_enforced(client):
    properties = {
        "mode": {"enum": ["fast"]},
        "path": {"type": "string", "maxLength": 3, "pattern": "^(?!tmp)"},
    }
    parameters = {"properties": properties, "required": ["mode", "path"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    answer = answer_of(post(client, "chat", tools=[tool], tool_choice=tool, seed=1, max_tokens=200))
    arguments = json.loads(answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    assert (arguments["mode"], len(arguments["path"]) <= 3) == ("fast", True)


@pytest.mark.parametrize("padding", [0, 2**20])  # a large body is parsed in another process
def test_half_a_surrogate_pair_is_read_as_a_replacement_character(client, padding):
    sent = (
        r'{"messages": [{"role": "user", "content": "a\ud83d \uDE00\ud83d\ude00\\ud83d"}]'
        + " " * padding
        + "}"
    )
    assert "a\ufffd \ufffd😀\\ud83d" in answer_of(client.post("/apply-template", content=sent))["prompt"]


def test_a_key_is_taken_from_three_headers_and_the_bearer_wins(tiny_folder):
    with serving(
        model_config(tiny_folder, "m"), engines={"m": ScriptedEngine()}, api_keys=("right",)
    ) as server:
        for headers, status in [
            ({"x-api-key": "right"}, 200),
            ({"api-key": "right", "authorization": "Basic x"}, 200),
            ({"x-api-key": "wrong"}, 401),
            ({"x-api-key": "wrong", "authorization": "Bearer right"}, 200),
            ({"x-api-key": "right", "authorization": "Bearer wrong"}, 401),
        ]:
            assert server.client.get("/v1/models", headers=headers).status_code == status, headers


@pytest.mark.parametrize(
    ("path", "meant"),
    [("/chat/completions", CHAT), ("/v1/v1/messages", "/v1/messages"), ("/v1/completion", "/completion")],
)
def test_a_wrong_base_url_is_told_the_right_path(client, path, meant):
    assert f'The path is "{meant}"' in error_of(client.post(path, json={}), 404)["message"]
    assert "The path is" not in error_of(client.post(f"{path}/other", json={}), 404)["message"]


def test_tokenize_takes_a_prompt_or_messages(client, submitted):
    answer_of(post(client, "chat", max_tokens=1))
    for fields in ({"prompt": chatml(QUESTION)}, {"messages": [user(QUESTION)]}):
        answer = answer_of(client.post("/tokenize", json=fields))
        assert (tuple(answer["tokens"]), answer["count"]) == (submitted[0].prompt, len(submitted[0].prompt))
    listed = answer_of(client.get("/v1/models/tiny"))
    assert answer["max_model_len"] == listed["max_model_len"] == submitted[0].context.n_ctx
