"""Each limit lets through what is just below it, and refuses the next step by name."""

import json
import socket
import threading

import pytest
from pydantic import ValidationError

from serve_app.dialects.openai.chat import ChatRequest
from serve_app.generation.chat.template import ChatTemplate
from serve_app.http.body import MAX_BODY_BYTES
from serve_app.http.encoding import encode_json, encode_large
from serve_app.http.parsing import MAX_CONTAINERS
from tests.api_support import answer_of, error_of, post, user
from tests.local_server import eventually


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def padded_schema(num_bytes):
    return {"description": "x" * (num_bytes - len('{"description":""}'))}


@pytest.mark.parametrize(
    ("most", "too_much", "param"),
    [
        ({"x": nested(63)}, {"x": nested(64)}, None),
        ({"x": "[" * 99}, {"x": nested(500)}, None),
        ({"x": '\\"' + "[" * 2 * MAX_CONTAINERS}, {"x": ["\\", *[[]] * MAX_CONTAINERS]}, None),
        ({"prompt": ["a"] * 128, "n": 2}, {"prompt": ["a"] * 129, "n": 2}, "n"),
        ({"prompt": ["a"] * 256}, {"prompt": ["a"] * 257}, "prompt"),
        ({"stop": [f"{n:256}" for n in range(64)]}, {"stop": ["x"] * 65}, "stop"),
        ({"logprobs": 20}, {"logprobs": 21}, "logprobs"),
        (
            {"json_schema": padded_schema(256 * 1024)},
            {"json_schema": padded_schema(256 * 1024 + 1)},
            "json_schema",
        ),
        ({"prompt": [5] * 2048}, {"prompt": [5] * 2049}, "prompt"),
    ],
    ids=["nesting", "recursion", "containers", "choices", "prompts", "stop", "logprobs", "schema", "window"],
)
def test_a_limit_is_exact(client, most, too_much, param):
    answer_of(post(client, "completions", max_tokens=1, **most))
    assert error_of(post(client, "completions", max_tokens=1, **too_much))["param"] == param


def test_a_small_request_cannot_ask_for_a_huge_response(client):
    echoing = {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 256}
    assert error_of(post(client, "completions", **echoing))["param"] == "echo"
    assert error_of(post(client, "triton", True, id="x" * 257))["param"] == "id"
    bulky = {"x" * 100_000: 1, "json_schema": padded_schema(100_000)}
    response = post(client, "llama", n=64, n_predict=0, **bulky)
    assert len(answer_of(response)) == 64
    assert len(response.content) < 200_000


def test_a_large_response_is_encoded_to_the_same_bytes():
    payload = {
        "choices": [{"logprobs": {"top": [{"é": n / 7} for n in range(1000)]}, "none": []}] * 2,
        "n": {},
    }
    assert encode_large(payload) == encode_json(payload)


def test_the_largest_body_is_read(client):
    body = b'{"prompt": "x", "n_predict": 1}'.ljust(MAX_BODY_BYTES)
    answer_of(client.post("/completion", content=body))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_larger_body_is_refused_before_it_has_all_come(server, chunked):
    with socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60) as connection:
        head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\n"
        if chunked:
            head += b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % (2 * MAX_BODY_BYTES) + b" " * (
                MAX_BODY_BYTES + 1
            )
        else:
            head += b"Content-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
        connection.sendall(head)
        answer = connection.makefile("rb").read()  # which ends only if the server closes
    assert answer.startswith(b"HTTP/1.1 413")
    assert b"connection: close" in answer


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"n": 1' + b"0" * 5000 + b"}",
    ],
    ids=["empty", "cut", "list", "null", "not-utf-8", "long-number"],
)
def test_a_body_that_is_no_json_object_is_a_400_that_says_so(client, body):
    assert "JSON" in error_of(client.post("/completion", content=body))["message"]


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_type_and_with_a_byte_order_mark(client, content_type):
    body = b'\xef\xbb\xbf{"prompt": "x", "n_predict": 1}\r\n'
    answer_of(client.post("/completion", content=body, headers={"Content-Type": content_type}))


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(client, route):
    error = error_of(post(client, route, question="word " * 1_500_000))
    assert (error["code"], "far more tokens" in error["message"]) == ("context_length_exceeded", True)


def test_templating_runs_off_the_event_loop(client, scripted, monkeypatch):
    entered, release, render = [], threading.Event(), ChatTemplate.render

    def stuck(self, messages, rendering):
        if messages == [user("slow")]:
            entered.append(True)
            assert release.wait(120)
        return render(self, messages, rendering)

    monkeypatch.setattr(ChatTemplate, "render", stuck)
    slow = threading.Thread(
        target=post, args=(client, "chat"), kwargs={"model": "scripted", "question": "slow"}
    )
    slow.start()
    try:
        eventually(lambda: entered)
        answer_of(post(client, "chat", model="scripted"))
        assert len(scripted.requests) == 1
    finally:
        release.set()
        slow.join()
    assert len(scripted.requests) == 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [1] * 10_000}, "messages[0]"),
        ({"messages": [user([1] * 100_000)]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [1] * 100_000}]}, "messages[0].tool_calls[0]"),
    ],
)
def test_validation_stops_at_the_first_wrong_item_of_a_list(client, fields, param):
    with pytest.raises(ValidationError) as caught:
        ChatRequest.model_validate(fields)
    assert caught.value.error_count() == 1
    assert error_of(post(client, "chat", **fields))["param"] == param
