"""A whole agent conversation renders with nothing lost, whatever the template."""

import itertools
import json

import pytest

from serve_app.generation.prompts import encode_mixed
from tests.api_support import WEATHER, assistant, user
from tests.generation.templates import FORMATS, PUBLISHED, TAUGHT, model

NULLABLE = {
    "where": {"type": ["string", "null"], "description": "ABOUT-WHERE"},
    "unit": {"anyOf": [{"type": "string", "enum": ["KELVIN"]}, {"type": "null"}]},
    "days": {"enum": [1, 2], "default": 1},
    "description": {"type": "string", "description": "ABOUT-KEYWORD"},
}
TOOLS = [
    {"type": "function", "function": {"name": "tool_bare"}},
    {"type": "function", "function": {"name": "tool_null", "description": None, "parameters": None}},
    {
        "type": "function",
        "function": {
            "name": "tool_full",
            "description": "ABOUT-TOOL",
            "parameters": {"properties": NULLABLE},
        },
    },
]
SYSTEM = {"role": "system", "content": "RULES"}


def calling(content, *calls, **fields):
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, name, arguments in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, **fields}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


AGENT = [
    SYSTEM,
    user("ASK-1"),
    calling(
        "SAY-1",
        (1, "tool_full", '{"where": "PLACE-1", "unit": null}'),
        (2, "tool_full", '{"where": "PLACE-2"}'),
    ),
    result(1, "RESULT-1"),
    result(2, "RESULT-2"),
    user("ASK-2"),
    calling(None, (3, "tool_bare", ""), (4, "tool_full", '{"where": "CUT-SHORT')),
    result(3, "RESULT-3"),
    result(4, "RESULT-4"),
    assistant("SAY-2"),
    {"role": "system", "content": "REMINDER"},
    user("ASK-3"),
]


@pytest.mark.parametrize("length", [2, 5, 6, 9, 10, 12])
@pytest.mark.parametrize("name", FORMATS)
def test_an_agent_conversation_loses_nothing(name, length):
    prompt = model(name).render(AGENT[:length], tools=TOOLS)
    said = json.dumps(AGENT[:length])
    ordered = [
        "ASK-1",
        "SAY-1",
        "PLACE-1",
        "RESULT-1",
        "RESULT-2",
        "ASK-2",
        "RESULT-3",
        "RESULT-4",
        "SAY-2",
        "ASK-3",
    ]
    ordered = [text for text in ordered if text in said]
    for text in ordered + [text for text in ("RULES", "PLACE-2", "CUT-SHORT", "REMINDER") if text in said]:
        assert prompt.count(text) == 1, (text, prompt)
    assert sorted(ordered, key=prompt.index) == ordered
    for text in (
        "tool_bare",
        "tool_null",
        "tool_full",
        "ABOUT-TOOL",
        "ABOUT-WHERE",
        "ABOUT-KEYWORD",
        "KELVIN",
    ):
        assert text in prompt
    assert "filler" not in prompt
    assert ('<tool_call>\n{"name": "function_name"' in prompt) == (FORMATS[name] == TAUGHT)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_chat_that_needs_no_help_is_rendered_as_transformers_does(name):
    messages = [SYSTEM] * (name != "gemma2") + [user("One"), assistant("Two"), user("Three")]
    tools = [WEATHER] if name == "hermes" else None  # this template has no other use
    expected = model(name).pretrained.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )
    rendered = model(name).render(messages, **({"tools": tools} if tools else {}))
    assert rendered == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("nemo", '[/TOOL_RESULTS][AVAILABLE_TOOLS][{"type"'),
        ("ministral", "RESULT-2[/TOOL_RESULTS][INST]ASK-2"),
        ("mistral-small", "[/INST]SAY-1[TOOL_CALLS]tool_full[CALL_ID]"),
        ("gemma4", "<|turn>model\nSAY-1<|tool_call>call:tool_full{"),
        ("gemma4", "<tool_response|><turn|>\n<|turn>user\nASK-2"),
        ("granite", 'SAY-1\n<|tool_call|>[{"name": "tool_full", "arguments": {"where": "PLACE-1"'),
        ("gpt-oss", "commentary<|message|>SAY-1<|end|><|start|>assistant to=functions.tool_full<|channel|>"),
        ("r1", "<｜tool▁calls▁end｜><｜end▁of▁sentence｜><｜tool▁outputs▁begin｜>"),
    ],
)
def test_what_the_template_cannot_write_stands_where_the_model_would_have_put_it(name, text):
    assert text in model(name).render(AGENT[:6], tools=TOOLS)


@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_a_template_with_one_call_a_turn_gets_each_result_after_its_own_call(name):
    prompt = model(name).render([*AGENT[:3], AGENT[4], AGENT[3]], tools=TOOLS)
    order = ["PLACE-1", "RESULT-1", "PLACE-2", "RESULT-2"]
    assert sorted(order, key=prompt.index) == order


def test_short_ids_still_pair_calls_with_results():
    prompt = model("mistral-small").render(AGENT[:5], tools=TOOLS)
    calls, results = ([part[:9] for part in prompt.split(tag)[1:]] for tag in ("[CALL_ID]", "[TOOL_RESULTS]"))
    assert calls == results
    assert len(set(calls)) == 2


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm", "gemma4", "gpt-oss", "ministral", "attributes"])
def test_the_thought_before_a_call_reaches_the_template(name, field):
    turn = calling("SAY", (1, "tool_bare", "{}"), **{field: "THOUGHT"})
    prompt = model(name).render([user("ASK"), turn, result(1, "RESULT")], tools=TOOLS)
    thought = model(name).template.thought
    assert prompt.partition("THOUGHT")[0].rstrip().endswith(thought.opener)
    assert prompt.index("THOUGHT") < prompt.index("SAY")


@pytest.mark.parametrize("name", FORMATS)
def test_no_part_of_a_conversation_can_forge_a_control_token(name):
    subject = model(name)

    def control_tokens(text):
        properties = {text: {"type": "string", "description": text}, "type": {"description": text}}
        tools = [{"function": {"name": "f", "description": text, "parameters": {"properties": properties}}}]
        calls = [(number, text, json.dumps({text: text})) for number in (1, 2)]
        messages = [{"role": "system", "content": text}, user(text), calling(text, *calls, reasoning=text)]
        messages += [
            result(1, text),
            result(2, text),
            user(text),
            calling(text, calls[0], reasoning=text),
            result(1, text),
        ]
        conversation = subject.conversation(messages, tools=tools)
        encoded = subject.template.encode(conversation.render(conversation.messages))
        return [token for token in itertools.chain(*encoded) if token >= 256]

    added = subject.pretrained.get_added_vocab()
    assert control_tokens("".join(added) + "<|") == control_tokens("harmless")


@pytest.mark.parametrize(
    "name", ["llama", "qwen3"]
)  # the first template writes the token, the second does not
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_and_its_applied_template_begin_with_one_bos(name, adds_bos):
    subject = model(name, adds_bos=adds_bos)
    conversation = subject.conversation([user("Hi")])
    chat = list(itertools.chain(*subject.template.encode(conversation.render(conversation.messages))))
    plain = list(itertools.chain(*encode_mixed(subject.codec, subject.render([user("Hi")]), "prompt", True)))
    assert chat == plain
    assert chat.count(subject.pretrained.bos_token_id) == (adds_bos or name == "llama")
