"""A whole response is its stream, collected; and what happens when either side gives up."""

import asyncio
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_runtime.errors import InvalidRequest, Overloaded
from model_runtime.request import Delta, Finish
from serve_app.generation.deltas import merged
from serve_app.replica.service import Unavailable
from tests.api_support import (
    CHAT,
    CLOCK,
    MARKER_IDS,
    ROUTES,
    WAYS,
    WEATHER,
    answer_of,
    ask,
    error_of,
    events_of,
    join_chat,
    post,
    without_call_ids,
)
from tests.local_server import eventually

WIDE = "ab é日本🙂\u2028\n"  # the tiny vocabulary spells all but ASCII byte by byte
seeds = st.integers(0, 2**32)
stops = st.lists(st.text(WIDE, min_size=1, max_size=3), max_size=3)


@settings(max_examples=60)
@given(
    st.sampled_from(ROUTES), seeds, stops, st.integers(0, 40), st.booleans(), st.integers(1, 3), st.booleans()
)
def test_joined_deltas_equal_the_whole_text(client, route, seed, stop, cap, wide, n, logprobs):
    fields = {
        "seed": seed,
        "stop": stop,
        "max_tokens": cap,
        "n": n,
        "logprobs": logprobs,
        "return_tokens": True,
    }
    if wide:
        fields["regex"] = f"[{WIDE}]{{12}}"
    whole = ask(client, route, **fields)
    assert ask(client, route, True, **fields) == whole
    assert len(whole.texts) == n
    assert not any(word in text for word in stop for text in whole.texts)


@settings(max_examples=50)
@given(
    st.sampled_from(["tiny", "thinker"]),
    st.sampled_from(["auto", "required", CLOCK, WEATHER]),
    seeds,
    st.sampled_from([5, 20, 45, 70, 160]),
    st.sampled_from([[], ["°"], ["}"], ["<tool"]]),
    st.booleans(),
)
def test_joined_deltas_equal_the_whole_message(client, model, tool_choice, seed, cap, stop, logprobs):
    eager = dict(zip(MARKER_IDS.values(), (7, 5, 5, 0), strict=True))  # to think, stop thinking and call
    fields = {"model": model, "tools": [WEATHER, CLOCK], "tool_choice": tool_choice, "seed": seed, "n": 2}
    fields |= {"max_tokens": cap, "stop": stop, "logprobs": logprobs, "logit_bias": eager}
    whole = answer_of(post(client, "chat", **fields))
    chunks = events_of(post(client, "chat", True, stream_options={"include_usage": True}, **fields))
    assert without_call_ids(join_chat(chunks)) == without_call_ids(whole["choices"])
    assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_a_batch_of_prompts_streams_what_each_would_get_alone(client):
    prompts, fields = ["one", [5, 6, 7], ["mixed ", 9]], {"seed": 1, "n": 2, "max_tokens": 8}
    alone = [text for prompt in prompts for text in ask(client, "completions", prompt=prompt, **fields).texts]
    for route, stream in WAYS[2:]:
        batch = {"text_input" if route == "triton" else "prompt": prompts}
        assert ask(client, route, stream, **batch, **fields).texts == alone


def open_request(server, path, body):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["one", ["one", "two", "three"]])
def test_a_hang_up_cancels_the_request(server, scripted, stream, prompt):
    scripted.finish = None
    expected = len(prompt) if isinstance(prompt, list) else 1
    with open_request(server, "/v1/completions", {"model": "scripted", "prompt": prompt, "stream": stream}):
        eventually(lambda: len(scripted.open) == expected)
        assert not scripted.cancelled
    eventually(lambda: len(scripted.cancelled) == expected)


def test_a_waiting_stream_is_kept_alive_with_comments(client, scripted, monkeypatch):
    monkeypatch.setattr("serve_app.http.response.KEEP_ALIVE_S", 0.02)
    scripted.finish = None
    with client.stream(
        "POST", "/completion", json={"model": "scripted", "prompt": "x", "stream": True}
    ) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines)[0], next(lines)[0]] == [":", ":"]
        scripted.end(response.headers["x-request-id"], Finish(reason="timeout"))
        (last,) = [line for line in lines if not line.startswith(":")]
    assert json.loads(last[6:])["slotwise"]["stop_reason"] == "timeout"


@pytest.mark.parametrize(("route", "stream"), WAYS)
@pytest.mark.parametrize(
    ("refusal", "status"),
    [(Overloaded("tenant"), 429), (Overloaded("replica"), 503), (InvalidRequest("no"), 400)],
)
def test_a_replicas_refusal_gets_its_status_before_any_event(
    client, scripted, route, stream, refusal, status
):
    scripted.refusal = refusal
    response = post(client, route, stream, model="scripted")
    error_of(response, status)
    assert ("retry-after" in response.headers) == (status != 400)


def test_one_refused_prompt_refuses_its_batch_and_cancels_the_rest(client, scripted):
    scripted.text, scripted.finish = "early", None
    scripted.refusal, scripted.refuses_from = Overloaded("tenant"), 2
    error_of(post(client, "completions", True, model="scripted", prompt=["a", "b", "c"]), 429)
    eventually(lambda: len(scripted.cancelled) == 2)


def test_a_later_failure_is_an_event(client, scripted):
    scripted.text, scripted.finish = "So far", None
    body = {"model": "scripted", "messages": [{"role": "user", "content": "x"}], "stream": True}
    with client.stream("POST", CHAT, json=body) as response:
        scripted.end(response.headers["x-request-id"], Finish(reason="error", error="the logits are NaN"))
        response.read()
    *_, before, last = events_of(response)
    assert before["choices"][0]["delta"] == {"content": "So far"}
    assert (last["error"]["message"], last["slotwise"]["stop_reason"]) == ("the logits are NaN", "error")


@pytest.mark.parametrize("route", ROUTES)
def test_text_that_comes_with_a_failure_is_sent_before_it(client, scripted, route):
    scripted.text, scripted.finish = "So far", Finish(reason="error", error="the logits are NaN")
    response = post(client, route, True, model="scripted", return_tokens=True)
    *before, last = events_of(response)
    assert "So far" in json.dumps(before) and not any("slotwise" in event for event in before)
    assert (last["error"]["message"], last["slotwise"]["tokens"]) == ("the logits are NaN", [7])
    assert "[DONE]" not in response.text


def test_a_stream_that_fails_before_any_output_gets_a_status(client, scripted, monkeypatch):
    failure = Delta(0, finish=Finish(reason="error", error="the logits are NaN"))
    monkeypatch.setattr(scripted, "submit", lambda request, sink: sink(failure))
    error_of(post(client, "chat", True, model="scripted"), 500)


def test_one_prompts_failure_loses_no_text_of_another():
    async def stream(text):
        yield [Delta(0, text)]
        await asyncio.sleep(0)
        if text == "b":
            raise Unavailable
        yield [Delta(0, "more")]
        await asyncio.Future()

    async def read():
        texts = []
        with pytest.raises(Unavailable):
            async for batch in merged([stream("a"), stream("b")], 1, asyncio.sleep):
                texts += [delta.text for delta in batch]
        return texts

    assert asyncio.run(read()) == ["a", "b", "more"]


def test_settings_that_leave_no_token_are_the_senders_fault(client):
    assert "no token is left" in error_of(post(client, "chat", regex="a", ignore_eos=True))["message"]


def test_a_fault_of_ours_is_a_500_whose_id_is_in_the_log(client, scripted, caplog):
    scripted.refusal = ZeroDivisionError("internal detail")
    response = post(client, "chat", model="scripted")
    assert "internal detail" not in error_of(response, 500)["message"]
    assert response.headers["x-request-id"] in caplog.text
