"""Replies in each model's own format. The oracles are the template's own writing, and jsonschema."""

import json
import os
import random
from dataclasses import replace

import jsonschema
import pytest

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat.model_files import tool_format
from tests.api_support import WEATHER
from tests.generation.templates import FORMATS, INVENTED, PUBLISHED, TAUGHT, model, pieces
from tests.resources import shared


def tool(name, properties, required=(), strict=False, **others):
    parameters = {"type": "object", "properties": properties, "required": list(required), **others}
    function = {"name": name, "description": "A tool.", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
READ = tool(
    "read",
    {
        "path": STRING,
        "start": INTEGER,
        "count": INTEGER,
        "version": STRING,
        "ratio": {"type": "number"},
        "follow": {"type": "boolean"},
        "label": {"type": ["string", "null"]},
        "limit": {"anyOf": [INTEGER, {"type": "null"}]},
        "mode": {"enum": ["r", "rb", 7]},
        "ranges": {"type": "array", "items": {"$ref": "#/$defs/range"}},
    },
    ["path"],
    **{"$defs": {"range": {"type": "object", "properties": {"to": INTEGER, "of": STRING}}}},
)
NOW = tool("read.now", {})
HARD = {
    "path": ' a "b" \\n {é🙂} <c>\n  d, e: f\n',
    "count": 3,
    "start": -10,
    "version": "1.0",
    "ratio": 2.5,
    "follow": True,
    "label": None,
    "limit": None,
    "mode": "rb",
    "ranges": [{"of": "[1]", "to": 2}, {}],
}
NATIVE = [name for name, form in FORMATS.items() if form != TAUGHT and name != "granite"]
ONE_CALL = ("llama", "gpt-oss")


def written(subject, calls, prompt, **fields):
    """What the template itself, through transformers, writes for an assistant's turn after `prompt`."""
    as_text = subject.template.capabilities.tools.arguments_as_text
    functions = [
        {"name": name, "arguments": json.dumps(given, ensure_ascii=False) if as_text else given}
        for name, given in calls
    ]
    turn = {"role": "assistant", "content": "", **fields}
    turn["tool_calls"] = [{"id": "a1b2c3d4e", "type": "function", "function": f} for f in functions]
    whole = subject.pretrained.apply_chat_template(
        [{"role": "user", "content": "Go."}, turn], tools=[WEATHER], tokenize=False
    )
    reply, prompt = whole.partition("Go.")[2], prompt.partition("Go.")[2]
    shared_text = os.path.commonprefix([reply, prompt])  # noqa: RUF071
    if shared_text != prompt:  # the prompt has an empty thought that the finished turn lacks
        shared_text = shared_text[: shared_text.rindex("<")]
    reply = reply.removeprefix(shared_text)
    for token in subject.eos_ids:
        reply = reply.partition(subject.codec.decode([token]))[0]
    return reply.rstrip()


def check(expected, text, parsed):
    assert expected.parse(text) == parsed, text
    assert expected.parse(*text, "") == parsed
    assert all(expected.parse(text[:cut], text[cut:]) == parsed for cut in range(len(text)))
    assert expected.accepts(text), text


def test_every_published_template_is_covered():
    files = {path.stem for path in shared("data/templates").iterdir()}
    assert files == {file for file, _ in PUBLISHED.values()}


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_named_from_a_folder_without_weights(name, tmp_path):
    model(name).pretrained.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"vocab_size": 512}')
    assert tool_format(tmp_path) == FORMATS[name]
    assert tool_format(tmp_path, INVENTED["prose"][0]) == FORMATS["prose"]


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", NATIVE)
def test_what_the_template_writes_for_calls_parses_back_at_every_split(name, markers_are_tokens):
    subject = model(name) if markers_are_tokens else model(name, markers_are_tokens=False)
    turns = [[("read", HARD)], [("read.now", {})]]
    if name not in ONE_CALL:
        turns.append([("read", {"path": ""}), ("read.now", {}), ("read", {"mode": 7, "path": "null"})])
    for choice in ("auto", "required"):
        expected = subject.expect(tools=[READ, NOW], tool_choice=choice)
        for calls in turns:
            check(expected, written(subject, calls, expected.prompt), ("", "", calls))


THOUGHT = "So <b> or\n[c]?"
BLOCKS = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "Look."}]


@pytest.mark.parametrize(
    ("name", "fields", "content"),
    [
        *(
            (name, {"reasoning_content": THOUGHT, "content": "Look."}, "Look.")
            for name in ("qwen3", "qwen3.5", "glm")
        ),
        *((name, {"reasoning": THOUGHT, "content": "Look."}, "Look.") for name in ("attributes", "prose")),
        ("gemma4", {"reasoning": THOUGHT}, ""),
        ("gpt-oss", {"thinking": THOUGHT}, ""),
        ("ministral", {"content": BLOCKS}, "Look."),
    ],
)
def test_what_the_template_writes_for_a_thought_parses_back(name, fields, content):
    subject, calls = model(name), [("read", {"path": "a"})]
    expected = subject.expect(tools=[READ, NOW], chat_template_kwargs={"enable_thinking": True})
    check(expected, written(subject, calls, expected.prompt, **fields), (THOUGHT, content, calls))


CALL = [("read", {"path": "a", "count": 1, "start": 2})]
ARGUMENTS = json.dumps(CALL[0][1])
NEXT = "<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "text", "parsed"),
    [
        ("llama", f'<|python_tag|>{{"type": "function", "name": "read", "parameters": {ARGUMENTS}}}', CALL),
        (
            "llama",
            f'{{"type": "function", "name": "read", "parameters": {ARGUMENTS}}}'.replace(" ", ""),
            CALL,
        ),
        ("llama", json.dumps({"name": "read", "parameters": CALL[0][1]}, indent=4), CALL),
        ("llama", json.dumps({"name": "read", "parameters": CALL[0][1]}, separators=(",", ":")), CALL),
        ("llama", '{"city": "Oslo"}', None),
        ("llama", 'See {"name": "read", "parameters": {}}', None),
        ("nemo", f'[TOOL_CALLS] [{{"name": "read", "arguments": {ARGUMENTS}}}]', CALL),
        ("mistral-small", f"[TOOL_CALLS]read[ARGS]{ARGUMENTS}", CALL),
        ("granite", f'<|tool_call|>[{{"name": "read", "arguments": {ARGUMENTS}}}]', CALL),
        ("smollm3", f'<tool_call>\n{{"name": "read", "arguments": {ARGUMENTS}}}\n</tool_call>', CALL),
        ("qwen3", "a < b <tool", None),
        ("qwen3", "", None),
        ("qwen3", "No thought.", None),
        ("gpt-oss", f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{ARGUMENTS}", CALL),
        ("gpt-oss", f"<|channel|>analysis<|message|>Hm.{NEXT}final<|message|>Yes.", ("Hm.", "Yes.", [])),
        (
            "gpt-oss",
            f"<|channel|>commentary<|message|>Wait.{NEXT}commentary to=functions.read<|message|>{ARGUMENTS}",
            ("", "Wait.", CALL),
        ),
    ],
)
def test_replies_that_models_write_but_their_templates_do_not(name, text, parsed):
    if not isinstance(parsed, tuple):
        parsed = ("", "", parsed) if parsed else ("", text, [])
    check(model(name).expect(tools=[READ, NOW]), text, parsed)


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", NATIVE)
def test_the_grammar_allows_no_call_that_is_wrong(name, markers_are_tokens):
    subject = model(name) if markers_are_tokens else model(name, markers_are_tokens=False)
    expected = subject.expect(tools=[READ, NOW], parallel_tool_calls=False)
    wrong = [("write", {"path": "a"}), ("read", {"start": 1}), ("read", {"path": "a", "start": "x"})]
    turns = [[call] for call in (*wrong, ("read", {"path": "a", "mode": "w"}))]
    for calls in turns + [CALL * 2] * (name not in ONE_CALL):
        assert not expected.accepts(written(subject, calls, expected.prompt)), calls
    right = written(subject, CALL, expected.prompt)
    assert not expected.accepts(right.replace("count", "start"))
    assert not expected.accepts(f"{right} and more text")
    assert not expected.accepts(f"Now {expected.shape.calls.opener} and no call")


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("qwen3", "<think>Hm</think>\n\n"),
        ("llama", ""),
        ("gpt-oss", f"<|channel|>analysis<|message|>Hm{NEXT}final <|constrain|>json<|message|>"),
    ],
)
def test_tools_and_a_response_format_leave_a_choice_between_them(name, thought):
    fields = {"schema": {"type": "object", "required": ["name"]}, "tools": [READ]}
    answer = '{"name": "read"}'
    check(model(name).expect(**fields), thought + answer, ("Hm" * bool(thought), answer, []))
    assert not model(name).expect(**fields).accepts(f"{thought}Prose")
    assert not model(name).expect(tool_choice="required", **fields).accepts(thought + answer)


SHORT = {"type": "string", "maxLength": 4}
TREE = {
    "type": "object",
    "properties": {"leaf": SHORT, "next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}},
    "required": ["leaf"],
    "additionalProperties": False,
}
STRICT = tool(
    "f",
    {
        "a": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
        "ab": {"type": "integer", "minimum": 3, "maximum": 40},
        "c": {"type": ["string", "null"], "minLength": 1, "maxLength": 5},
        "d": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        "e": {"$ref": "#/$defs/tree"},
        "f": {"enum": ["x", "xy", 1, None, [1, "z"]]},
    },
    ["ab", "e", "c"],
    strict=True,
    additionalProperties=False,
    **{"$defs": {"tree": TREE}},
)


def random_reply(expected, rng):
    matcher, tokens = expected.matcher(), []
    for _ in range(3000):
        mask = matcher.compute_logit_bias()[: expected.model.codec.vocabulary.size]
        assert not matcher.is_error(), (matcher.get_error(), expected.model.codec.decode(tokens))
        allowed = [token for token, bias in enumerate(mask) if bias]
        controls = [token for token in allowed if token >= 256]
        token = rng.choice(controls if controls and rng.random() < 0.4 else allowed)
        if token in expected.model.eos_ids:
            return expected.model.codec.decode(tokens)
        tokens.append(token)
        matcher.consume_token(token)
    raise AssertionError(f"no end to {expected.model.codec.decode(tokens)!r}")


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("attributes", "prose")])
def test_whatever_the_grammar_allows_parses_to_valid_calls_in_any_order(name):
    expected = model(name).expect(tools=[STRICT], tool_choice="required", parallel_tool_calls=False)
    rng, orders = random.Random(name), set()
    for _ in range(8):
        text = random_reply(expected, rng)
        _, content, calls = expected.parse(text)
        assert calls and not content, text
        assert expected.parse(*text, "")[2] == calls
        for _, arguments in calls:
            jsonschema.validate(arguments, STRICT["function"]["parameters"])
            orders.add(tuple(key for key in arguments if key in ("ab", "c", "e")))
    assert len(orders) > 1


@pytest.mark.parametrize("name", FORMATS)
def test_the_parser_does_not_depend_on_where_any_text_is_cut(name):
    subject, rng = model(name), random.Random(name)
    expected = subject.expect(tools=[READ, NOW], chat_template_kwargs={"enable_thinking": True})
    form, thought = expected.shape.calls, expected.shape.thought
    fragments = [*form.texts, form.opening + "read" + form.after_name, thought.opener, thought.closer]
    fragments += [*'<{}[]":,\\ \né1', "read", "path", "analysis", " to=functions.read"]
    start = written(subject, [("read", HARD)], expected.prompt) if name in NATIVE else ""
    for _ in range(150):
        text = start[: rng.choice([0, rng.randint(0, len(start))])] + "".join(rng.choices(fragments, k=10))
        other = replace(
            expected.shape,
            thinking=rng.choice(["never", "may", "begun"]),
            calls=rng.choice([form, None]),
            text_before_calls=rng.random() < 0.5,
        )
        for shape in (expected.shape, other):
            assert pieces(shape, [*text, ""]) == pieces(shape, [text]), (shape, text)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "qwen3"])
def test_a_long_string_argument_streams_before_it_ends(name):
    expected = model(name).expect(tools=[READ, NOW])
    text = written(model(name), [("read", {"path": "one two three"})], expected.prompt)
    found, complete = pieces(expected.shape, [text.partition(" three")[0]])
    assert (found, complete) == ([("call", "read"), ("arguments", '{"path": "one two')], False)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "qwen3"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name):
    properties = {
        "tags": {"type": "array", "items": {"$ref": "#/properties/one"}, "uniqueItems": True},
        "one": {"oneOf": [STRING, {"maxLength": 3}]},
        "any": {},
    }
    expected = model(name).expect(tools=[tool("read", properties)])
    calls = [("read", {"tags": ["a", "a"], "any": {"k": [1]}, "one": "b", "other": 5})]
    check(expected, written(model(name), calls, expected.prompt), ("", "", calls))
    with pytest.raises((InvalidRequest, AssertionError), match=r"uniqueItems|oneOf"):
        model(name).expect(tools=[tool("read", properties, strict=True)]).matcher()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "qwen3"])
def test_an_unknown_argument_may_come_only_after_the_required_ones(name):
    expected = model(name).expect(tools=[tool("read", {"m": INTEGER}, ["m"])])
    assert expected.accepts(written(model(name), [("read", {"m": 1, "z": 2})], expected.prompt))
    assert not expected.accepts(written(model(name), [("read", {"a": 2, "m": 1})], expected.prompt))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "qwen3"])
def test_a_tool_may_have_more_parameters_than_a_rule_has_bits(name):
    expected = model(name).expect(tools=[tool("read", {f"p{i}": INTEGER for i in range(80)}, ["p79"])])
    calls = [("read", {"p70": 1, "p79": 2, "p3": 3})]
    assert expected.accepts(written(model(name), calls, expected.prompt))
    assert not expected.accepts(written(model(name), [("read", {"p70": 1})], expected.prompt))
