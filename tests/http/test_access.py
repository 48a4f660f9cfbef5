"""Keys, hidden models, adapters, embeddings, and the guard of a server that has no keys."""

import base64
import contextlib
import json
import re
import shutil
import struct

import httpx
import pytest

from benchmarks.tenant_load import write_tenants
from serve_app.config.server import ModelConfig
from serve_app.generation import catalog
from serve_app.tenants.keys import hash_key
from tests.accounting.parts import bearer
from tests.api_fixtures import model_config, serving
from tests.api_support import ROUTES, ScriptedEngine, answer_of, ask, error_of, openai_schema, post
from tests.local_server import eventually
from tests.tiny_models import edit_json, write_tiny_adapter

TENANTS = {
    "acme": {"models": ["tiny", "embedder"], "max_output_tokens": 5},
    "globex": {},
    "frugal": {"requests_per_minute": 1},
    "ops": {"admin": True},
    "scraper": {"metrics_only": True},
}
OPEN_PATHS = re.compile(r"/v2/health/.*|/|/health|/livez|/static/[\w.]+")


@pytest.fixture(scope="module")
def fleet(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    tenants = {name: limits | {"keys": [hash_key(f"{name}-key")]} for name, limits in TENANTS.items()}
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
    write_tiny_adapter(folder / "adapter", tiny_folder)
    adapters = {"tuned": {"source": str(folder / "adapter"), "tenants": ["acme"]}}
    models = (
        ModelConfig(model="sentence-transformers/all-MiniLM-L6-v2", aliases=("embedder",)),
        model_config(tiny_folder, "tiny", adapters=adapters, max_output_tokens=10**7),
        model_config(tiny_folder, "org/secret"),
    )
    with (
        serving(*models, engines={"org/secret": ScriptedEngine()}, tenants=folder / "tenants.yaml") as server,
        contextlib.ExitStack() as clients,
    ):
        for name in TENANTS:
            client = httpx.Client(
                base_url=server.url, headers={"Authorization": f"Bearer {name}-key"}, timeout=120
            )
            setattr(server, name, clients.enter_context(client))
        yield server


def walk(app):
    """Each method and path of the route table, with a model's name filled in."""
    for route in app.routes:
        yield min(route.methods), re.sub(r"\{.*\}", "tiny", route.path)


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "Basic acme-key", "acme-key"])
def test_every_route_but_the_open_ones_needs_a_key(fleet, header):
    headers = {"Authorization": header.strip()} if header else {}
    guarded = 0
    for method, path in walk(fleet.app):
        response = fleet.client.request(method, path, headers=headers, content=b"not even JSON")
        assert response.headers["x-request-id"]
        if OPEN_PATHS.fullmatch(path):
            assert response.status_code == 200, path
        else:
            assert (response.status_code, "API key" in response.text) == (401, True), path
            guarded += 1
    assert guarded >= 16


def test_metrics_are_for_admins_and_scrapers_and_a_scraper_gets_nothing_else(fleet):
    assert [client.get("/metrics").status_code for client in (fleet.ops, fleet.scraper, fleet.acme)] == [
        200,
        200,
        403,
    ]
    for method, path in walk(fleet.app):
        if path != "/metrics" and not OPEN_PATHS.fullmatch(path):
            assert fleet.scraper.request(method, path, json={}).status_code == 403, path


def test_a_hidden_model_looks_like_one_that_does_not_exist(fleet):
    def answers(client, name):
        responses = [post(client, route, model=name) for route in ROUTES]
        responses += [client.post(path, json={"model": name}) for path in ("/v1/embeddings", "/tokenize")]
        responses += [client.get(f"/v1/models/{name}"), client.get("/props", params={"model": name})]
        return [(response.status_code, response.text.replace(name, "NAME")) for response in responses]

    missing = answers(fleet.acme, "org/absent")
    assert {status for status, _ in missing} == {404}
    assert answers(fleet.acme, "org/secret") == answers(fleet.globex, "tuned") == missing
    answer_of(post(fleet.globex, "triton", model="org/secret"))

    def listed(client):
        return [model["id"] for model in answer_of(client.get("/v1/models"))["data"]]

    assert listed(fleet.acme) == ["embedder", "tiny", "tuned"]
    assert listed(fleet.globex) == ["embedder", "tiny", "org/secret"]
    assert "secret" not in fleet.acme.get("/slots").text + fleet.acme.get("/status").text


def test_the_key_alone_decides_the_tenant_and_its_cap(fleet):
    response = post(fleet.acme, "chat", tenant="ops", user="ops", max_tokens=50, ignore_eos=True)
    body = answer_of(response)
    assert (body["usage"]["completion_tokens"], body["slotwise"]["adjusted"]) == (5, {"max_tokens": 5})
    assert body["slotwise"]["ignored"] == ["tenant"]
    (record,) = eventually(lambda: [r for r in fleet.usage_records() if r["request_id"] == body["id"]])
    assert (record["tenant"], record["user"]) == ("acme", "ops")


def test_a_quota_shows_in_headers_and_then_refuses(fleet):
    assert post(fleet.frugal, "chat", True, max_tokens=1).headers["x-ratelimit-remaining-requests"] == "0"
    response = fleet.frugal.post("/v1/embeddings", json={"input": "x"})
    assert error_of(response, 429)["code"] == "rate_limit_exceeded"
    assert int(response.headers["retry-after"]) >= 1
    assert re.search(
        r'rejected_requests_total{[^}]*request_quota[^}]*frugal"} 1', fleet.ops.get("/metrics").text
    )


def test_slots_shows_a_tenant_only_its_own(fleet):
    def running(client):
        return [row["tenant"] for row in answer_of(client.get("/slots")) if row["is_processing"]]

    body = {"prompt": "private words", "n_predict": 10**7, "ignore_eos": True, "n_ctx": 64, "stream": True}
    with fleet.globex.stream("POST", "/completion", json=body):
        eventually(lambda: running(fleet.globex) == running(fleet.ops) == ["globex"])
        assert running(fleet.acme) == []
        assert "globex" not in fleet.acme.get("/status").text
        assert "private" not in fleet.ops.get("/slots").text
    eventually(lambda: running(fleet.ops) == [])


def test_an_adapter_is_chosen_by_its_name_on_every_route(fleet):
    fields = {"seed": 1, "logprobs": True}
    tuned = [ask(fleet.acme, route, model="tuned", **fields).logprobs for route in ROUTES]
    assert all(logprobs == tuned[0] for logprobs in tuned)
    assert tuned[0] != ask(fleet.acme, "chat", **fields).logprobs
    assert answer_of(post(fleet.acme, "chat", model="tuned"))["model"] == "tuned"


def test_embeddings_as_floats_and_as_base64(fleet):
    texts = ["A cat sits on the mat.", "A kitten lies on the rug.", "Interest rates rose again."]
    body = answer_of(fleet.acme.post("/v1/embeddings", json={"model": "embedder", "input": texts}))
    openai_schema("CreateEmbeddingResponse").validate(body)
    cat, kitten, rates = (entry["embedding"] for entry in body["data"])
    near, far = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in (kitten, rates))
    assert near > far + 0.3

    single = answer_of(
        fleet.acme.post("/v1/embeddings", json={"input": texts[0], "encoding_format": "base64"})
    )
    assert struct.unpack("<384f", base64.b64decode(single["data"][0]["embedding"])) == pytest.approx(
        cat, abs=1e-5
    )
    short = answer_of(fleet.acme.post("/v1/embeddings", json={"input": [101, 4937, 102], "dimensions": 8}))
    assert (len(short["data"][0]["embedding"]), short["usage"]["prompt_tokens"]) == (8, 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": ""},
        {"input": []},
        {"input": ["a", [1]]},
        {"input": [10**6]},
        {"input": ["a"] * 2049},
        {"input": "word " * 1000},
        {"input": "x" * 300_000},
        {"dimensions": 0},
        {"dimensions": 385},
        {"encoding_format": "hex"},
        {"model": "tiny"},
    ],
)
def test_a_malformed_embedding_request_names_the_field(fleet, fields):
    assert [error_of(fleet.acme.post("/v1/embeddings", json={"input": "x"} | fields))["param"]] == list(
        fields
    )


def test_an_embedding_model_does_not_generate(fleet):
    assert "only gives embeddings" in error_of(post(fleet.acme, "chat", model="embedder"))["message"]
    assert answer_of(post(fleet.acme, "chat", model=None))["model"] == "tiny"


def test_a_client_is_told_why_an_adapter_failed_and_only_the_log_where_it_is(tiny_folder, tmp_path, caplog):
    folder = tmp_path / "lora"
    write_tiny_adapter(folder, tiny_folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    model = model_config(tiny_folder, "tiny", kernels="reference", adapters={"tuned": str(folder)})
    with serving(model) as server:
        for damage, reason in [
            (lambda: weights.write_bytes(b"short"), "adapter_model.safetensors is damaged"),
            (lambda: edit_json(config, corda_config=str(folder)), "corda_config is not supported"),
            (lambda: config.write_text("{"), "adapter_config.json is unreadable or malformed"),
            (config.unlink, "has no adapter_config.json"),
            (lambda: shutil.rmtree(folder), "does not exist"),
        ]:
            damage()
            caplog.clear()
            message = error_of(post(server.client, "chat", model="tuned"), 500)["message"]
            assert "/" not in message and "'tuned'" in message and reason in message
            assert str(folder) in caplog.text


@pytest.mark.parametrize(
    ("files", "passed_over"), [([], False), (["config.json"], False), (["config.json", "modules.json"], True)]
)
def test_a_broken_first_model_is_passed_over_only_if_it_is_of_the_other_kind(
    tiny_folder, tmp_path, files, passed_over
):
    for name in files:
        (tmp_path / name).write_text("{}")
    models = model_config(tmp_path, "broken"), model_config(tiny_folder, "tiny")
    with serving(*models, engines={"broken": ScriptedEngine(), "tiny": ScriptedEngine()}) as server:
        response = post(server.client, "chat", model=None)
    if passed_over:
        assert answer_of(response)["model"] == "tiny"
    else:
        assert re.search("default model, broken,.* name it in `model`", error_of(response, 503)["message"])


def test_a_model_that_cannot_load_harms_no_other_and_is_tried_again(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_RETRY_S", 0)
    models = model_config(tmp_path / "late", "late"), model_config(tiny_folder, "tiny")
    with serving(*models, engines={"late": ScriptedEngine(), "tiny": ScriptedEngine()}) as server:
        response = post(server.client, "chat", model="late")
        assert "is not a folder" in error_of(response, 503)["message"]  # without keys, everyone is an admin
        answer_of(post(server.client, "chat"))
        (tmp_path / "late").symlink_to(tiny_folder)
        eventually(lambda: post(server.client, "chat", model="late").status_code == 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "0.0.0.0:8000"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://127.0.0.1.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_drive_a_server_without_keys(client, headers, status):
    response = client.post("/completion", content='{"prompt": "x", "n_predict": 1}', headers=headers)
    assert response.status_code == client.get("/", headers=headers).status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_server_with_keys_answers_to_any_host(fleet):
    answer_of(fleet.acme.get("/v1/models", headers={"Host": "llm.example"}))


def test_allowed_hosts_and_cors_origins_widen_that(tiny_folder):
    options = {"allowed_hosts": ("LLM.example",), "cors_origins": ("https://app.example",)}
    with serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()}, **options) as server:
        answer_of(server.client.get("/v1/models", headers={"Host": "llm.example:8000"}))
        error_of(server.client.get("/v1/models", headers={"Origin": "https://other.example"}), 403)
        page = {"Origin": "https://app.example"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for response in (
            server.client.options("/v1/chat/completions", headers=page | asking),
            server.client.post("/v1/chat/completions", headers=page, json={}),
        ):
            assert response.headers["access-control-allow-origin"] == "https://app.example"
        assert "x-request-id" in response.headers["access-control-expose-headers"]


def test_a_failed_model_is_shown_as_failed_and_only_an_admin_is_told_why(tiny_folder, tmp_path):
    tenants = write_tenants(tmp_path / "tenants.yaml", {"user": {}, "other": {"models": ["tiny"]}})
    models = model_config(tmp_path / "gone", "broken"), model_config(tiny_folder, "tiny")
    engines = {"broken": ScriptedEngine(), "tiny": ScriptedEngine()}
    with serving(*models, engines=engines, tenants=tenants) as server:
        for tenant in ("user", "ops"):
            server.client.headers.update(bearer(tenant))
            refusal = post(server.client, "chat", model="broken")
            listing, status = server.client.get("/v1/models"), server.client.get("/status")
            assert (refusal.status_code, refusal.headers["x-should-retry"]) == (503, "false")
            assert [entry["status"] for entry in listing.json()["data"]] == ["failed", "available"]
            assert [entry["model"] for entry in status.json()["failed_models"]] == ["broken"]
            assert {str(tmp_path) in each.text for each in (refusal, listing, status)} == {tenant == "ops"}
        assert server.client.get("/status", headers=bearer("other")).json()["failed_models"] == []
