"""`thinking_budget` closes a thought, and `reasoning_tokens` counts it."""

import json
import random

import jsonschema
import openai
import pytest

from model_runtime.request import Resume, ThinkingLimit
from model_runtime.sampling.state import SamplerFactory
from serve_app.generation.chat.thinking import EFFORT_BUDGETS, closing_text, thought_markers
from slotwise_kernels.sampling import Drawn
from tests.api_support import MARKER_IDS, WAYS, WEATHER, answer_of, ask, chatml, events_of, post, user
from tests.engine.rig import make_request
from tests.generation.templates import model

THINK, END_THINK, *_ = MARKER_IDS.values()
LETTER = 70
# It opens a thought and never closes it. The penalty makes it write a letter after each opener.
ENDLESS = {
    "model": "thinker", "logit_bias": {THINK: 90, LETTER: 60, END_THINK: -100}, "temperature": 0,
    "presence_penalty": 40, "repeat_last_n": 1, "max_tokens": 12, "return_tokens": True,
}  # fmt: skip
OPENED = {"model": "thinker", "chat_template_kwargs": {"open_thought": True}, "logit_bias": {LETTER: 100}}


def reasoning_tokens(response):
    return response["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_the_budget_closes_a_thought_on_every_route(client, route, stream, budget):
    free = ask(client, route, stream, thinking_budget=-1, **ENDLESS).report["tokens"]
    report = ask(client, route, stream, thinking_budget=budget, **ENDLESS).report
    assert free[0] == THINK and END_THINK not in free
    assert report["tokens"][: budget + 2] == [*free[: budget + 1], END_THINK]
    assert (report["tokens"].count(END_THINK), len(report["tokens"])) == (1, 12)
    assert "thinking_budget" not in report["ignored"]


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_reasoning_tokens_are_summed_over_choices_whole_and_streamed(client, route):
    fields = ENDLESS | {"n": 2, "thinking_budget": 5}
    assert reasoning_tokens(answer_of(post(client, route, **fields))) == 10
    chunks = events_of(post(client, route, True, stream_options={"include_usage": True}, **fields))
    assert reasoning_tokens(chunks[-1]) == 10
    assert reasoning_tokens(answer_of(post(client, route, **ENDLESS))) == 11  # it was cut short
    assert reasoning_tokens(answer_of(post(client, route, model="thinker", logit_bias={LETTER: 100}))) == 0


def test_each_prompt_of_a_batch_may_have_opened_or_closed_its_thought(client):
    prompts = [chatml("Hi") + end for end in ("<think>\n", "<think>\n\n</think>\n\n")]
    fields = {"model": "thinker", "logit_bias": {LETTER: 100}, "thinking_budget": 2, "max_tokens": 5}
    response = answer_of(post(client, "completions", prompt=prompts, **fields))
    assert ["</think>" in choice["text"] for choice in response["choices"]] == [True, False]
    assert reasoning_tokens(response) == 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_effort": "minimal"}, EFFORT_BUDGETS["minimal"]),
        ({"reasoning_effort": "minimal", "thinking_budget": 3}, 3),
        ({"reasoning_effort": "minimal", "thinking_budget": -1}, 260),
        ({"reasoning_effort": "xhigh"}, 260),
    ],
)
def test_an_effort_stands_for_a_budget_unless_one_is_given(client, fields, expected):
    assert reasoning_tokens(answer_of(post(client, "chat", max_tokens=260, **OPENED | fields))) == expected


def test_a_template_that_reads_the_effort_gets_no_budget_from_it():
    conversation = model("gpt-oss").conversation([user("Hi")], reasoning_effort="low")
    assert conversation.effort_budget is None
    assert "Reasoning: low" in conversation.render(conversation.messages)


@pytest.mark.parametrize("route", ["chat", "llama"])
@pytest.mark.parametrize("fields", [{"model": "tiny"}, {"model": "thinker", "regex": "yes|no"}])
def test_a_budget_is_reported_where_there_can_be_no_thought(client, route, fields):
    assert ask(client, route, thinking_token_budget=3, **fields).report["ignored"] == [
        "thinking_token_budget"
    ]


def test_the_official_client_gets_a_capped_thought_and_then_a_call(server):
    extra = {"thinking_budget": 7, "chat_template_kwargs": {"open_thought": True}}
    options = {"model": "thinker", "tools": [WEATHER], "seed": 1, "max_tokens": 600, "extra_body": extra}
    options |= {"logit_bias": {str(END_THINK): -100}, "tool_choice": "required", "parallel_tool_calls": False}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="no-key", max_retries=0) as api:
        whole = api.chat.completions.create(messages=[user("Weather?")], **options)
        message = whole.choices[0].message
        (call,) = message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
        assert message.reasoning_content and whole.choices[0].finish_reason == "tool_calls"
        assert 7 <= whole.usage.completion_tokens_details.reasoning_tokens <= 10

        deltas = [
            chunk.choices[0].delta
            for chunk in api.chat.completions.create(messages=[user("Weather?")], stream=True, **options)
        ]
        assert "".join(getattr(d, "reasoning_content", "") for d in deltas) == message.reasoning_content
        pieces = [piece.function.arguments for delta in deltas for piece in delta.tool_calls or ()]
        assert "".join(pieces) == call.function.arguments

        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
        after = api.chat.completions.create(messages=[user("Weather?"), message, result], **options)
        assert after.usage.prompt_tokens > whole.usage.prompt_tokens + len(call.function.arguments) / 4


def allowed(draw, size):
    return [t for t in range(size) if draw.mask is None or draw.mask[t >> 3] >> (t & 7) & 1]


@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm", "r1", "gemma4", "ministral", "gpt-oss", "prose"])
def test_each_format_is_closed_after_a_whole_character_also_with_drafts_and_resumed(
    name, markers_are_tokens, with_tools
):
    subject = model(name) if markers_are_tokens else model(name, markers_are_tokens=False)
    tools = (
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False} if with_tools else {}
    )
    expected = subject.expect(chat_template_kwargs={"enable_thinking": True}, **tools)
    codec, form, rng = subject.codec, expected.shape.thought, random.Random(name)
    closing = codec.encode_continuation(closing_text(form, has_grammar=with_tools))
    markers = thought_markers(form, expected.shape.thinking)
    request = make_request(
        [1], 4096, grammar=expected.grammar, thinking_limit=ThinkingLimit(markers, 3, closing)
    )
    shared = SamplerFactory(codec.vocabulary).prepare(request)

    wish = codec.encode(
        f"{markers.opener.decode()}ab🙂 and so on, with no end in sight, on and on and on" * 3
    )
    sampler, output, masks = shared.choice(0), [], []
    length = len(codec.encode(f"{markers.opener.decode()}ab🙂")) + len(closing)
    for token in wish[: length + 1]:
        draw = sampler.next_draw()
        assert shared.choice(0, Resume(0, tuple(output))).next_draw().mask == draw.mask
        choices = allowed(draw, codec.vocabulary.size)
        output.append(token if token in choices else rng.choice(choices))
        masks.append(draw.mask)
        sampler.accept(Drawn(output[-1]))
    drafted = shared.choice(0).draws(output[:-1])
    assert [draw.mask for draw in drafted] == masks[: len(drafted)]
    assert with_tools or (len(drafted), masks[-1]) == (len(masks), None)
    assert tuple(output[-len(closing) - 1 : -1]) == closing
    assert expected.parse(codec.decode(output[:-1]) + "Yes" * (not with_tools))[:2] == (
        "ab🙂",
        "Yes" * (not with_tools),
    )
