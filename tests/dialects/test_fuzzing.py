"""No request gets a 500 or hangs, and another client's streams stay intact meanwhile."""

import contextlib
import copy
import json
import threading

import httpx
import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from model_runtime.settings import DECLARATIONS
from serve_app.config.fields import SPELLINGS
from serve_app.dialects.app import offered_routes
from serve_app.http.body import INERT_FIELDS
from tests.api_fixtures import model_config, serving
from tests.api_support import CHAT, CLOCK, MARKERS, WEATHER, answer_of, ask, events_of, user
from tests.dialects.test_messages import ANTHROPIC_WEATHER, MESSAGES_ROUND
from tests.dialects.test_responses import FLAT_WEATHER, RESPONSES_ROUND
from tests.generation.test_chat import call_and_result
from tests.generation.test_settings import EXAMPLES

CHECKS = (not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance)
WITHOUT_SHRINKING = (Phase.generate,)  # a failing request is shown as it was sent


@pytest.fixture(scope="module")
def target(thinking_folder):
    """The cap keeps a lucky `n` and `max_tokens` short."""
    with serving(model_config(thinking_folder, "tiny", max_output_tokens=12)) as server:
        yield server


@contextlib.contextmanager
def bystander(server):
    """Streams one seeded request over and over, and checks that each is what it was on a quiet server."""
    fields, seen, done = {"seed": 5, "ignore_eos": True, "return_tokens": True}, [], threading.Event()

    def listen():
        with httpx.Client(base_url=server.url, timeout=120) as client:
            while True:
                try:
                    seen.append(ask(client, "completions", True, **fields))
                except Exception as error:
                    seen.append(error)
                if done.wait(0.1):
                    return

    expected = ask(server.client, "completions", True, **fields)
    thread = threading.Thread(target=listen)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert seen == [expected] * len(seen)


def test_the_document_lists_every_route_and_spelling(target):
    document = answer_of(target.client.get("/openapi.json"))
    schemathesis.openapi.from_dict(document).validate()
    api_paths = {route.path_format for route in target.app.routes if route.include_in_schema}
    assert set(document["paths"]) == api_paths
    for name in ("Chat", "Completion", "LlamaCompletion", "Infill", "Triton", "Responses", "Messages"):
        assert set(SPELLINGS) <= set(document["components"]["schemas"][f"{name}Request"]["properties"])


@pytest.mark.parametrize("examples", [4, pytest.param(25, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_fault(target, examples):
    schema = schemathesis.openapi.from_url(f"{target.url}/openapi.json")
    with bystander(target):
        for route in offered_routes(has_keys=False):
            operation = schema[route.template][route.method]
            if route.same_as:
                continue
            has_input = route.method == "POST" or "{" in route.path
            for mode in list(GenerationMode) if route.method == "POST" else [GenerationMode.POSITIVE]:

                @settings(max_examples=examples if has_input else 1, phases=WITHOUT_SHRINKING)
                @given(operation.as_strategy(generation_mode=mode))
                def send(case):
                    case.call_and_validate(checks=CHECKS, timeout=120)

                send()


MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Rules"}]},
    user("Hi"),
    *call_and_result(1, "Sunny"),
    {"role": "assistant", "content": "So", "reasoning_content": "Hm", "name": "bot"},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER["function"]["parameters"]}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
VALID = [
    (CHAT, {"messages": MESSAGES, "tools": [WEATHER, CLOCK], "tool_choice": ALLOWED, "stream": True}),
    (
        CHAT,
        {"messages": MESSAGES[:2], "response_format": FORMAT, "chat_template_kwargs": {"open_thought": True}},
    ),
    (CHAT, {"messages": MESSAGES[:4] * 3 + [user("x")], "n_ctx": 64, "truncation": "auto", "logprobs": True}),
    ("/apply-template", {"messages": MESSAGES, "tools": [WEATHER], "continue_final_message": True}),
    ("/v1/completions", {"prompt": ["a", [5, "b"]], "echo": True, "logprobs": 2, "n": 2, "stream": True}),
    ("/completion", {"prompt": [5] * 30, "n_ctx": 16, "truncation": "auto", "response_fields": ["a/b"]}),
    ("/v2/models/tiny/generate", {"text_input": "a", "parameters": {"logit_bias": [["a", 1]]}, "n": 2}),
    ("/v2/models/tiny/generate_stream", {"text_input": "a", "return_log_probs": True, "id": "mine"}),
    ("/tokenize", {"content": ["a", 5], "with_pieces": True, "add_special": True, "parse_special": True}),
    ("/detokenize", {"tokens": [5, 200]}),
    ("/v1/responses", {"input": RESPONSES_ROUND, "tools": [FLAT_WEATHER], "text": {"format": FORMAT}}),
    ("/v1/responses", {"input": "a", "instructions": "b", "reasoning": {"effort": "low"}, "stream": True}),
    (
        "/v1/messages",
        {"messages": MESSAGES_ROUND, "tools": [ANTHROPIC_WEATHER], "tool_choice": {"type": "any"}},
    ),
    (
        "/v1/messages",
        {"messages": [user("a")], "system": "b", "thinking": {"type": "adaptive"}, "stream": True},
    ),
    (
        "/v2/models/tiny/infer",
        {
            "inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}],
            "parameters": {"n": 2},
        },
    ),
]
NAMES = sorted(
    {*SPELLINGS, *INERT_FIELDS, *(name for _, body in VALID for name in body), "type", "$ref", "model"}
)
scalars = st.sampled_from(
    [
        None,
        True,
        False,
        0,
        -1,
        1,
        2,
        8,
        255,
        2**31,
        2**64,
        -(10**30),
        10**400,
        0.5,
        1e-40,
        1e308,
        float("nan"),
    ]
) | st.sampled_from(
    ["", " ", "\0", "\ud800", "é🙂", "(", "#", "%json", "auto", "tool", "<|im_end|>", *MARKERS]
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2),
)


def places(value):
    """Each container within a JSON value, with one of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def damaged_requests(draw):
    """A valid request with valid settings, then values replaced or removed, and at times bytes too."""
    path, body = copy.deepcopy(draw(st.sampled_from(VALID)))
    for name in draw(st.lists(st.sampled_from(list(DECLARATIONS)), max_size=4)):
        body[name] = draw(st.just(copy.deepcopy(EXAMPLES[name][0])) | scalars)
    for _ in range(draw(st.integers(0, 2))):
        container, key = draw(st.sampled_from(list(places(body)) or [(body, "prompt")]))
        container[key] = draw(values)
        if draw(st.integers(0, 4)) == 4:
            del container[key]
    content = json.dumps(body).encode()
    if draw(st.integers(0, 15)) == 15:
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(st.binary(max_size=2)) + content[at + 1 :]
    return path, content


@pytest.mark.parametrize("examples", [400, pytest.param(8000, marks=pytest.mark.slow)])
def test_damaged_requests_get_an_answer_or_a_clear_refusal(target, examples):
    statuses = []

    @settings(max_examples=examples, phases=WITHOUT_SHRINKING)
    @given(damaged_requests())
    def send(request):
        response = target.client.post(request[0], content=request[1])
        statuses.append(response.status_code)
        assert response.status_code in (200, 400), response.text
        is_stream = "event-stream" in response.headers["content-type"]
        for part in events_of(response) if is_stream else [response.json()]:
            error = (part.get("response", part).get("error") or {}) if isinstance(part, dict) else {}
            assert isinstance(error, str) or not {"server_error", "api_error"} & set(error.values()), part

    with bystander(target):
        send()
    assert min(statuses.count(200), statuses.count(400)) > examples // 8, "the fuzzer is one-sided"
