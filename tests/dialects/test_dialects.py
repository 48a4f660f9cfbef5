"""The response fields of each dialect."""

import math

import pytest
from scipy.special import log_softmax

from tests.api_fixtures import model_config, serving
from tests.api_support import (
    WEATHER,
    answer_of,
    ask,
    chatml,
    error_of,
    events_of,
    openai_schema,
    post,
)
from tests.dense import load_transformers, transformers_logits
from tests.local_server import eventually
from tests.resources import real_text


def tokenize(client, content, **fields):
    return answer_of(client.post("/tokenize", json={"content": content, **fields}))["tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2, "logprobs": True, "top_logprobs": 3, "stop": "e"},
        {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 300, "parallel_tool_calls": False},
        {"model": "thinker", "chat_template_kwargs": {"open_thought": True}},
        {"max_tokens": 0},
    ],
)
def test_chat_follows_openais_schemas(client, fields):
    response = post(client, "chat", seed=1, **fields)
    openai_schema("CreateChatCompletionResponse").validate(answer_of(response))
    assert response.json()["id"] == response.headers["x-request-id"]

    response = post(client, "chat", True, seed=1, stream_options={"include_usage": True}, **fields)
    *chunks, last = events_of(response)
    for chunk in (*chunks, last):
        openai_schema("CreateChatCompletionStreamResponse").validate(chunk)
    assert response.text.endswith("data: [DONE]\n\n")
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert ["slotwise" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert all(chunk["usage"] is None for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["prompt_tokens"] > 0


def test_other_responses_follow_openais_schemas(client):
    completion = openai_schema("CreateCompletionResponse")
    completion.validate(answer_of(post(client, "completions", n=2, logprobs=2, prompt=["a", "b"])))
    for chunk in events_of(post(client, "completions", True, logprobs=0)):
        chunk["choices"][0]["finish_reason"] = "stop"  # OpenAI sends null here too, against its own schema
        completion.validate(chunk)
    openai_schema("ListModelsResponse").validate(answer_of(client.get("/v1/models")))
    openai_schema("Model").validate(answer_of(client.get("/v1/models/tiny")))
    for response in (post(client, "chat", top_p=2), client.get("/nowhere"), client.put("/health")):
        assert response.status_code in (400, 404, 405)
        openai_schema("ErrorResponse").validate(response.json())


def test_usage_counts_a_prompt_once_and_every_choice(client):
    body = answer_of(
        post(client, "completions", prompt=[[5] * 40, [6] * 3], n=3, max_tokens=4, ignore_eos=True)
    )
    assert [choice["index"] for choice in body["choices"]] == list(range(6))
    assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (43, 24)
    again = answer_of(post(client, "completions", prompt=[5] * 40, max_tokens=1))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == again["timings"]["cache_n"] > 0


@pytest.fixture(scope="module")
def exact_client(tiny_folder):
    with serving(model_config(tiny_folder, "tiny", weights="fp32")) as server:
        yield server.client


def test_echoed_log_probabilities_are_transformers_own_cold_or_cached(exact_client, tiny_folder):
    text = real_text()[:150] + " é🙂"
    tokens = tokenize(exact_client, text)
    scores = log_softmax(transformers_logits(load_transformers(tiny_folder), tokens), axis=-1)
    expected = [float(scores[position, token]) for position, token in enumerate(tokens[1:])]

    for prompt in (text, tokens, text):
        fields = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0, "n": 2}
        for choice in answer_of(post(exact_client, "completions", **fields))["choices"]:
            logprobs = choice["logprobs"]
            assert (choice["text"], choice["finish_reason"]) == (text, "length")
            assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
            assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
            best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
            assert best == pytest.approx(scores[:-1].max(-1).tolist(), abs=1e-3)
            for piece, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
                assert piece.startswith("bytes:\\x") or text.startswith(piece, offset)


def test_an_echo_precedes_each_choice_streamed_or_whole(client):
    fields = {"prompt": ["Once upon", "x"], "echo": True, "logprobs": 1, "n": 2, "max_tokens": 5, "seed": 2}
    whole = ask(client, "completions", **fields)
    assert [text[0] for text in whole.texts] == ["O", "O", "x", "x"]
    assert ask(client, "completions", True, **fields) == whole


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [5, 384]}, "prompt"),
        ({"prompt": [[-1]]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": {"prompt_string": "x"}}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"stream_options": 1}, "stream_options"),
    ],
)
def test_a_malformed_completion_names_the_field(client, fields, param):
    assert error_of(post(client, "completions", True, **fields))["param"] == param


def test_an_empty_prompt_starts_a_document(client, submitted):
    answer_of(post(client, "completions", prompt="", max_tokens=1))
    assert submitted[0].prompt == (1,)


def test_llama_cpps_response_fields(client):
    body = answer_of(
        post(client, "llama", regex="abcdef", stop=["de"], n_probs=2, seed=4, temp=0.5, n_predict=20)
    )
    assert (body["content"], body["stop"], body["stop_type"], body["stopping_word"]) == (
        "abc",
        True,
        "word",
        "de",
    )
    assert (body["model"], body["tokens"], body["truncated"]) == ("tiny", [], False)
    assert body["tokens_evaluated"] == len(tokenize(client, body["prompt"]))
    assert body["tokens_predicted"] == body["timings"]["predicted_n"] == len(body["completion_probabilities"])
    assert {"seed": 4, "temperature": 0.5, "n_predict": 20}.items() <= body["generation_settings"].items()
    first = body["completion_probabilities"][0]
    assert (bytes(first["bytes"]).decode(), len(first["top_logprobs"])) == (first["token"], 2)

    final = answer_of(post(client, "llama", top_k=3, n_probs=5, post_sampling_probs=True, n_predict=1))
    assert sum(top["prob"] for top in final["completion_probabilities"][0]["top_probs"]) == pytest.approx(1)
    assert final["stop_type"] == "limit"
    fields = ["stop_type", "generation_settings/n_ctx", "nothing/here"]
    picked = answer_of(post(client, "llama", response_fields=fields, logit_bias=[["<|im_end|>", 100]]))
    assert picked == {"stop_type": "eos", "generation_settings/n_ctx": 2048}


def test_llama_cpps_stream_ends_with_one_stop_event(client):
    *events, last = events_of(post(client, "llama", True, n_predict=6, ignore_eos=True, return_tokens=True))
    assert not any(event["stop"] for event in events)
    assert (last["stop"], last["content"]) == (True, "")
    assert [token for event in events for token in event["tokens"]] == last["slotwise"]["tokens"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n_ctx": 10, "n_predict": -1, "ignore_eos": True}, "max_tokens"),
        ({"n_ctx": 10, "context_shift": False, "ignore_eos": True}, "context_full"),
        ({"n_ctx": 8, "n_keep": 4092, "max_shifts": 3, "ignore_eos": True}, "max_shifts"),
        ({"n_ctx": 16, "n_predict": 5000, "logit_bias": {"70": 100}}, "shift_loop"),
        ({"n_predict": 0}, "max_tokens"),
    ],
)
def test_whatever_cuts_an_answer_short_is_length_with_finite_timings(client, fields, reason):
    body = answer_of(post(client, "completions", prompt=[5] * 8, **fields))
    assert (body["slotwise"]["stop_reason"], body["choices"][0]["finish_reason"]) == (reason, "length")
    assert all(math.isfinite(value) and value >= 0 for value in body["timings"].values())


def test_tokenize_and_detokenize(client):
    text = chatml("Grüße 🙂")
    tokens = tokenize(client, text)
    as_text = tokenize(client, text, parse_special=False)
    assert (tokens[0], 1 in as_text) == (1, False)
    for either in (tokens, as_text):
        assert answer_of(client.post("/detokenize", json={"tokens": either})) == {
            "content": text,
            "prompt": text,
        }
    assert [entry["piece"] for entry in tokenize(client, "aé", with_pieces=True)] == ["a", [0xC3], [0xA9]]
    assert error_of(client.post("/detokenize", json={"tokens": [384]}))["param"] == "tokens"


def test_props_and_slots(client):
    props = answer_of(client.get("/props"))
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert (props["eos_token"], "im_start" in props["chat_template"]) == ("<|im_end|>", True)
    # The defaults are fields that a request may send back.
    assert ask(client, "llama", **props["default_generation_settings"]["params"]).report["ignored"] == []

    def rows():
        return [row for row in answer_of(client.get("/slots")) if row["model"] == "tiny"]

    eventually(lambda: [row["is_processing"] for row in rows()] == [False] * props["total_slots"])


def test_tritons_response_fields(client):
    body = answer_of(
        post(client, "triton", id="mine", regex="abc", exclude_input_in_output=False, question="Q")
    )
    assert {"id": "mine", "model_name": "tiny", "text_output": chatml("Q") + "abc"}.items() <= body.items()
    scored = answer_of(post(client, "triton", return_log_probs=True, max_tokens=3, ignore_eos=True))
    assert len(scored["output_log_probs"]) == 3
    assert error_of(post(client, "triton", beam_width=4))["param"] == "beam_width"
