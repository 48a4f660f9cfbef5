"""`truncation: "shift"` on every route, and what a response tells of the messages that are out of sight."""

import numpy as np
import pytest

from model_runtime.context import ContextPolicy
from model_runtime.request import Share
from serve_app.generation import tokenizing
from tests.api_fixtures import model_config, serving
from tests.api_support import WAYS, WEATHER, answer_of, ask, assistant, error_of, post, user
from tests.decoders import log_softmax
from tests.dense import dense_logits
from tests.generation.templates import model
from tests.local_server import eventually
from tests.resources import real_text

SHIFT = {"truncation": "shift", "n_ctx": 128, "seed": 3, "max_tokens": 12, "ignore_eos": True}
SYSTEM = {"role": "system", "content": "Be brief."}


def turns(count):
    """Each message has a word that no other has."""
    return [(assistant if n % 2 else user)(f"Word{n}x is what I say to you now.") for n in range(count)]


def test_one_message_longer_than_the_window_gives_the_same_answer_on_every_route(client, submitted):
    fields = SHIFT | {"question": real_text()[:900], "n_keep": 8}
    answers = [ask(client, route, stream, **fields) for route, stream in WAYS]
    prompt, policy = submitted[0].prompt, submitted[0].context
    assert len(prompt) > 3 * 128 and all(answer.texts == answers[0].texts for answer in answers)
    assert {answer.report["truncated_tokens"] for answer in answers} == {policy.dropped(len(prompt) - 1)}
    assert answers[-1].timings["prompt_n"] <= 16
    whole = answer_of(
        client.post("/v1/responses", json={"model": "tiny", "input": fields.pop("question")} | fields)
    )
    assert whole["output"][0]["content"][0]["text"] == answers[0].texts[0]


@pytest.mark.parametrize("extend", [{}, {"grp_attn_n": 2, "grp_attn_w": 16}])
def test_log_probabilities_of_a_warm_turn_equal_the_dense_references(tiny_folder, extend):
    with serving(
        model_config(tiny_folder, "tiny", weights="fp32", defaults={"truncation": "shift"})
    ) as server:
        fields = {"n_ctx": 64, "n_keep": 5, "n_discard": 6, "max_tokens": 30, "ignore_eos": True} | extend
        history = list(range(3, 200))
        for _ in range(2):
            prompt = [*history, 7, 8, 9]
            answer = answer_of(
                server.client.post("/completion", json=fields | {"prompt": prompt, "n_probs": 1})
            )
            history = prompt + [entry["id"] for entry in answer["completion_probabilities"]]
    assert answer["timings"]["prompt_n"] <= 3 + 16
    policy = ContextPolicy(
        64, 5, 6, group=extend.get("grp_attn_n", 1), neighbours=extend.get("grp_attn_w", 0)
    )
    dense = log_softmax(dense_logits(tiny_folder, history[:-1], policy, last=30))[range(30), history[-30:]]
    np.testing.assert_allclose(
        [entry["logprob"] for entry in answer["completion_probabilities"]], dense, atol=1e-3
    )


@pytest.mark.parametrize("extra", [{}, {"n": 2}, {"model": "thinker", "tools": [WEATHER], "n_ctx": 512}])
def test_a_chat_keeps_its_system_prompt_and_pays_for_its_new_tokens(client, extra):
    messages, length = [SYSTEM], 0
    for number in range(25):
        messages.append(user(f"Tell me of number {number}."))
        answer = ask(client, "chat", messages=messages, **SHIFT | extra | {"ignore_eos": False})
        messages.append(assistant("Yes, I will."))
        assert answer.timings["cache_n"] >= length - 2 * 16
        length = answer.timings["cache_n"] + answer.timings["prompt_n"]
    assert answer.report["truncated_tokens"] > 0


@pytest.mark.parametrize("mode", ["shift", "auto"])
@pytest.mark.parametrize("count", [3, 15, 21, 27])
def test_the_response_names_the_messages_that_are_out_of_sight(client, submitted, mode, count):
    messages, fields = turns(count), SHIFT | {"truncation": mode}
    report = ask(client, "chat", messages=[SYSTEM, *messages], **fields).report
    prompt, policy = submitted[-1].prompt, submitted[-1].context
    seen = prompt[: policy.n_keep] + prompt[policy.n_keep + policy.dropped(len(prompt) - 1) :]
    text = answer_of(client.post("/detokenize", json={"tokens": seen}))["content"]
    gone = [index for index in range(count) if f"Word{index}x" not in text]
    named = [index - 1 for first, last in report["truncated_messages"] for index in range(first, last + 1)]
    assert named in (gone, gone[:-1])  # the last of them may have its end in sight
    assert bool(named) == (count > 3) == bool(report["truncated_tokens"])

    runs = [[first - 1, last - 1] for first, last in report["truncated_messages"]]
    for path, body in [
        ("/v1/messages", {"system": SYSTEM["content"], "messages": messages}),
        ("/v1/responses", {"instructions": SYSTEM["content"], "input": messages}),
    ]:
        assert answer_of(client.post(path, json=body | fields))["slotwise"]["truncated_messages"] == runs


@pytest.mark.parametrize("name", ["qwen3", "llama", "gemma4"])
def test_only_the_end_of_a_growing_history_is_tokenized(name, monkeypatch):
    subject = model(name)
    template, memo = subject.template, tokenizing.TokenMemo()
    sentences = real_text().split(". ")
    messages = [(assistant if n % 2 else user)(text) for n, text in enumerate(sentences[:301])]

    def encode(count, tenant="a"):
        calls.clear()
        rendered = subject.render(messages[:count])
        tokens = [
            token for piece in template.encode(rendered, memo.scoped(Share(tenant), "")) for token in piece
        ]
        return tokens, len(calls), [token for piece in template.encode(rendered) for token in piece]

    calls = []
    monkeypatch.setattr(
        tokenizing, "checkpoint", lambda: calls.append(None)
    )  # once for each call of the tokenizer
    for count, tenant, is_new in [(299, "a", True), (301, "a", False), (301, "b", True)]:
        tokens, num_calls, plain = encode(count, tenant)
        assert tokens == plain
        assert num_calls > 20 if is_new else num_calls <= 5


def test_a_history_has_a_limit_and_an_admin_can_drop_a_tenants_blocks(tiny_folder, tmp_path):
    config = model_config(tiny_folder, "tiny", max_prompt_tokens=600, ctx_size=128, kv_offload_dir=tmp_path)
    with serving(config) as server:
        client, fields = server.client, SHIFT | {"question": real_text()[:900]}
        error = error_of(post(client, "chat", **fields | {"question": real_text()}))
        assert error["code"] == "context_length_exceeded" and "--max-prompt-tokens" in error["message"]
        assert "context_shift" in error_of(post(client, "chat", **fields, context_shift=False))["message"]
        assert [ask(client, "chat", **fields).timings["cache_n"] > 0 for _ in "ab"] == [False, True]
        eventually(lambda: 'slotwise_cold_reads_total{model="tiny"} 1' in client.get("/metrics").text)
        assert 'hit_blocks_total{model="tiny",tier="disk"} 0' in client.get("/metrics").text
        eventually(lambda: list(tmp_path.glob("v1/*/*/*")))
        assert answer_of(client.delete("/admin/tenants/default/cache")) == {"replicas": ["local"]}
        assert not list(tmp_path.glob("v1/*/*/*"))
        assert ask(client, "chat", **fields).timings["cache_n"] == 0
