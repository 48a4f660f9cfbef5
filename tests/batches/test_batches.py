"""Batches through OpenAI's client and real models."""

import json

import openai
import pytest

from benchmarks.tenant_load import write_tenants
from serve_app.batches import lines, requests
from serve_app.config.server import ModelConfig
from tests.accounting.parts import bearer
from tests.api_fixtures import model_config, serving
from tests.api_support import CHAT, answer_of, user
from tests.batches.parts import COMPLETIONS, client_of, codes, finish, ids, line, start
from tests.local_server import eventually
from tests.resources import MINILM

TENANTS = {
    "ann": {},
    "billed": {},
    "poor": {"tokens_per_day": 100},
    "narrow": {"models": [MINILM]},
}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("batches")
    url = f"sqlite:///{folder}/db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    models = (model_config(tiny_folder, "tiny", slots=4), ModelConfig(model=MINILM))
    with serving(*models, tenants=write_tenants(folder / "tenants.yaml", TENANTS), database=url) as running:
        yield running


@pytest.fixture
def client(server):
    return client_of(server, "ann")


@pytest.mark.parametrize(
    ("endpoint", "body", "part"),
    [
        (CHAT, lambda n: {"messages": [user(f"Is {n} odd?")], "seed": n, "max_tokens": 6}, "choices"),
        (COMPLETIONS, lambda n: {"prompt": f"{n} is", "seed": n, "max_tokens": 6, "n": 2}, "choices"),
        ("/v1/embeddings", lambda n: {"model": MINILM, "input": [f"{n} is odd", "or even"]}, "data"),
    ],
    ids=["chat", "completions", "embeddings"],
)
def test_each_line_gets_the_answer_of_its_own_request_in_order(server, client, endpoint, body, part):
    started = start(client, [line(n, endpoint, **body(n)) for n in range(6)], endpoint, metadata={"a": "b"})
    batch, output, _ = finish(client, started)
    assert (batch.status, batch.metadata, batch.error_file_id) == ("completed", {"a": "b"}, None)
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at
    assert ids(output) == [str(n) for n in range(6)]
    direct = [answer_of(server.client.post(endpoint, json=body(n), headers=bearer("ann"))) for n in range(6)]
    for result, expected in zip(output, direct, strict=True):
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        if part == "data":
            vector = result["response"]["body"]["data"][0]["embedding"]
            assert vector == pytest.approx(expected["data"][0]["embedding"], abs=1e-5)
        else:
            assert result["response"]["body"]["choices"] == expected["choices"]
    assert batch.usage.total_tokens == sum(answer["usage"]["total_tokens"] for answer in direct)


def test_lines_run_as_flex_work_and_are_billed_under_their_custom_id(server, monkeypatch):
    engine, seen = server.engines["tiny"], []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, sink: (seen.append(request), submit(request, sink)))
    client = client_of(server, "billed")
    batch, output, _ = finish(client, start(client, [line("a", user="u1", service_tier="priority")]))
    assert [(request.flex, request.deadline > batch.expires_at) for request in seen] == [(True, True)]
    (record,) = eventually(lambda: [r for r in server.usage_records() if r["tenant"] == "billed"])
    assert record["request_id"] == output[0]["response"]["request_id"]
    assert (record["client_request_id"], record["user"]) == ("a", "u1")


def test_a_bad_line_fails_alone_with_its_number(client, monkeypatch):
    for module in (lines, requests):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 2**20)
    bad = [
        ('{"custom_id": "cut', None, "invalid_json_line"),
        ("[1]", None, "invalid_json_line"),
        ('{"custom_id": "\udcff"}', None, "invalid_json_line"),
        (json.dumps({"body": {}}), None, "invalid_request"),
        (line("first"), "first", "duplicate_custom_id"),
        (line("url", CHAT), "url", "mismatched_url"),
        (json.dumps({"custom_id": "get", "method": "GET", "body": {}}), "get", "invalid_request"),
        (json.dumps({"custom_id": "bare"}), "bare", "invalid_request"),
        (line("stream", stream=True), "stream", "invalid_request"),
        (line("nan", temperature=float("nan")), "nan", "invalid_request"),
        (line("model", model="absent"), "model", "model_not_found"),
        (line("range", top_p=7), "range", "invalid_request_error"),
        (line("huge", prompt="x" * 2**20), None, "request_too_large"),
    ]
    content = "\n".join([line("first"), "", *(text for text, _, _ in bad), line("last")])
    batch, output, errors = finish(client, start(client, content.encode(errors="surrogateescape")))
    assert (batch.status, ids(output)) == ("completed", ["first", "last"])
    assert list(zip(ids(errors), codes(errors), strict=True)) == [(name, code) for _, name, code in bad]
    for number, result in enumerate(errors, 3):
        assert result["error"]["line"] == number
        assert result["error"]["message"].startswith(f"Line {number}: ")


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(client):
    texts = [line(n, prompt="Grüße\u2028").replace("\\u2028", "\u2028") for n in range(3)]
    saved = ("\r\n" + "\r\n  \r\n".join(texts)).encode("utf-8-sig")
    clean, windows = (finish(client, start(client, content))[1] for content in (texts, saved))
    assert ids(windows) == ["0", "1", "2"]
    assert [r["response"]["body"]["choices"] for r in windows] == [
        r["response"]["body"]["choices"] for r in clean
    ]


def test_a_batch_has_no_more_rights_than_its_key(server):
    client = client_of(server, "narrow")
    assert codes(finish(client, start(client, [line(1, model="tiny")]))[2]) == ["model_not_found"]


def test_a_batch_stops_at_the_budget_and_keeps_its_answers(server):
    client = client_of(server, "poor")
    content = [line(n, prompt=[10 + n] * 5, max_tokens=5, ignore_eos=True) for n in range(60)]
    batch, output, errors = finish(client, start(client, content))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "insufficient_quota")
    assert set(codes(errors)) == {"insufficient_quota"}
    assert output
    assert 90 <= batch.usage.total_tokens <= 100


def test_results_are_no_input_and_an_ended_batch_cannot_be_cancelled(client):
    batch = finish(client, start(client, [line(1)]))[0]
    with pytest.raises(openai.BadRequestError, match="results"):
        client.batches.create(input_file_id=batch.output_file_id, endpoint=CHAT, completion_window="24h")
    with pytest.raises(openai.ConflictError, match="already ended"):
        client.batches.cancel(batch.id)
