"""No conversation, schema or reply costs the square of its size."""

import json

import pytest

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat import loop_limit, truncation
from serve_app.generation.chat.reader import LOOKAHEAD
from serve_app.generation.chat.reply import ReplyParser
from tests.api_support import assistant, error_of, post, user
from tests.generation.templates import Model, model, pieces, source_of
from tests.generation.test_formats import NOW, READ, tool
from tests.generation.test_histories import calling, result


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])  # each looks through all messages for each message
def test_a_template_is_stopped_after_too_many_iterations(name, monkeypatch):
    monkeypatch.setattr(loop_limit, "MAX_ITERATIONS", 2000)
    subject, one_round = Model(source_of(name)), [calling("", (1, "f", "{}")), result(1, "x")]
    assert subject.render([user("Go."), *one_round * 20])
    with pytest.raises(InvalidRequest, match="over 2,000 iterations") as refusal:
        subject.render([user("Go."), *one_round * 100])
    assert refusal.value.param == "messages"


def test_a_template_is_stopped_after_too_much_time(monkeypatch):
    source = source_of("deepseek")  # it copies the system prompt so far for each system message
    messages = [{"role": "system", "content": "Be brief."}] * 64 + [user("Go.")]
    assert Model(source).render(messages).count("Be brief.") == 64
    monkeypatch.setattr(loop_limit, "RENDER_LIMIT_S", -1)
    with pytest.raises(InvalidRequest, match="s to render"):
        Model(source).render(messages)


@pytest.mark.parametrize("start", ["", "\n", "  "])
@pytest.mark.parametrize("end", ["{% endfor %}", "{%- endfor -%}", "{%+ endfor +%}", "{%endfor%}"])
def test_counting_iterations_changes_nothing_that_a_template_writes(start, end):
    subject = Model(start + "{% for m in messages %}\n {{ m.content }} \n  " + end + "\n .")
    messages = [user("One"), assistant("Two"), user("Three")]
    assert loop_limit.with_loop_limit(end) != end
    assert subject.render(messages) == subject.pretrained.apply_chat_template(messages, tokenize=False)


def test_the_search_for_a_cut_has_a_time_limit(client, monkeypatch):
    monkeypatch.setattr(truncation, "TRUNCATION_LIMIT_S", -1)
    messages = [user("One two three."), assistant("Four five six.")] * 40 + [user("Go.")]
    error = error_of(post(client, "chat", messages=messages, truncation="auto", n_ctx=256))
    assert error["message"].startswith("Shortening")


def test_a_name_that_templates_repeat_is_bounded(client):
    messages = [user("Go."), calling("", (1, "f" * 1025, "{}")), result(1, "x")]
    error = error_of(post(client, "chat", messages=messages))
    assert error["param"] == "messages[1].tool_calls[0].function.name"


UNION = {"anyOf": [{"const": number} for number in range(3000)]}
REFERENCE = {"$ref": "#/$defs/a"}


@pytest.mark.parametrize(
    ("name", "parameter"), [("qwen3.5", REFERENCE), ("qwen3", {"allOf": [REFERENCE, {}]})]
)
def test_many_references_to_one_large_schema_are_refused(name, parameter):
    properties = {f"p{number}": dict(parameter) for number in range(300)}
    definitions = {"a": UNION if name == "qwen3.5" else {"description": "x" * 40_000}}
    with pytest.raises(InvalidRequest, match="too large once their references are followed"):
        model(name).expect(tools=[tool("f", properties, **{"$defs": definitions})])


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_references_are_written_out_for_a_template_that_hides_them_but_only_so_far(name):
    leaf = {"type": "string", "enum": ["KELVIN" + "x" * 5000]}
    node = {"type": "object", "properties": {"next": REFERENCE, "unit": {"$ref": "#/$defs/leaf"}}}
    properties = {f"p{number}": {"anyOf": [REFERENCE, {"type": "null"}]} for number in range(200)}
    tools = [tool("f", properties, **{"$defs": {"a": node, "leaf": leaf}})]
    prompt = model(name).render([user("Go.")], tools=tools)
    assert "KELVIN" in prompt
    assert len(prompt) < 2 * len(json.dumps(tools)) + 20_000


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("qwen3", "", " \n"),
        ("qwen3", "<think>a", " \n"),
        ("llama", "{", " \n"),
        ("gpt-oss", "<|channel|>", "ab"),
        ("qwen3.5", "</think><tool_call>\n<function=read>\n<parameter=", "ab"),
        ("gemma4", "<|tool_call>call:read{start:", "12"),
    ],
)
def test_the_parser_never_looks_again_at_more_than_its_lookahead(name, start, filler):
    shape = model(name).expect(tools=[READ, NOW]).shape
    parser, texts = ReplyParser(shape), [start, *[filler * 50] * 50, "end"]
    for text in texts:
        parser.feed(text, ended=False)
        assert len(parser._reader.pending) < LOOKAHEAD
    found, _ = pieces(shape, texts)
    assert pieces(shape, ["".join(texts)])[0] == found
    assert found[-1][1].endswith(filler * 2500 + "end")
