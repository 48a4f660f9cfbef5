"""Tenancy through HTTP and the real engine, in one process."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import openai
import pytest

from benchmarks import soak
from benchmarks.tenant_load import Findings, write_tenants
from serve_app.config.server import ModelConfig, ServerConfig
from tests.accounting.parts import Clock, FlakyLedger, bearer, total
from tests.local_server import eventually, local_server
from tests.resources import ROOT
from tests.servers import require_loopback_only
from tests.tiny_models import write_tiny_model

TENANTS = {
    "few": {"requests_per_minute": 2},
    "thrifty": {"tokens_per_minute": 30},
    "batcher": {"tokens_per_minute": 100},
    "capped": {"max_output_tokens": 3},
    "elsewhere": {"models": ["other"]},
    "scraper": {"metrics_only": True},
    "edge": {"acts_for": ["red", "blue"]},
    "careful": {"requests_per_minute": 1000, "tokens_per_minute": 10**6, "max_slots": 2},
    "single": {"max_slots": 1},
    "looper": {},
    "red": {},
    "blue": {},
}
ENDLESS = {"prompt": [5, 6], "max_tokens": 30_000, "ignore_eos": True, "stream": True}


def configure(folder, tenants):
    model = ModelConfig(
        model=str(write_tiny_model(folder / "tiny", tokenizer=True)),
        aliases=["chat"],
        ctx_size=soak.WINDOW,
        slots=soak.SLOTS,
        kv_tokens=soak.KV_TOKENS,
        threads=1,
    )
    return ServerConfig(models=[model], tenants=write_tenants(folder / "tenants.yaml", tenants))


@pytest.fixture(scope="module")
def ledger():
    return FlakyLedger(clock=Clock())  # whose buckets never refill


@pytest.fixture(scope="module")
def server(tmp_path_factory, ledger):
    with local_server(configure(tmp_path_factory.mktemp("served"), TENANTS), ledger=ledger) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        yield client


def complete(client, tenant, headers=(), **body):
    body = {"prompt": [5, 6, 7, 8], "max_tokens": 4, "ignore_eos": True} | body
    return client.post("/v1/completions", json=body, headers=bearer(tenant) | dict(headers))


def metric(client, name, **labels):
    return total(client.get("/metrics", headers=bearer("scraper")).text, name, **labels)


def test_the_official_client_sees_a_rate_limit(server, client):
    hello = [{"role": "user", "content": "Hi"}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-few", max_retries=0) as official:
        create = official.chat.completions.with_streaming_response.create
        for remaining, stream in [("1", False), ("0", True)]:
            with create(model="chat", messages=hello, max_tokens=1, stream=stream) as response:
                assert response.headers["x-ratelimit-remaining-requests"] == remaining
                response.read()
        with pytest.raises(openai.RateLimitError) as error:
            official.chat.completions.create(model="chat", messages=hello, max_tokens=1)
    assert error.value.code == "rate_limit_exceeded"
    assert 1 <= int(error.value.response.headers["retry-after"]) <= 30
    assert metric(client, "rejected_requests_total", model="chat", tenant="few", reason="request_quota") == 1


def test_the_very_next_request_finds_the_tokens_charged(client):
    assert complete(client, "thrifty").headers["x-ratelimit-remaining-tokens"] == "30"
    assert complete(client, "thrifty", max_tokens=40).headers["x-ratelimit-remaining-tokens"] == "22"
    refused = complete(client, "thrifty")
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "tokens")


def test_a_list_of_prompts_cannot_run_up_a_debt(server, client):
    refused = complete(client, "batcher", prompt=[[5, 6]] * 200, max_tokens=16)
    assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "false")
    assert not [each for each in server.usage_records() if each["tenant"] == "batcher"]

    # This many could end in time. Six start, and the others wait, since this bucket never refills.
    body = ENDLESS | {"prompt": [[5, 6]] * 20, "max_tokens": 16}
    with client.stream("POST", "/v1/completions", json=body, headers=bearer("batcher")) as response:
        ends = (line for line in response.iter_lines() if '"finish_reason":"length"' in line)
        assert len(list(islice(ends, 6))) == 6
        assert complete(client, "batcher").status_code == 429
    records = [each for each in server.usage_records() if each["tenant"] == "batcher"]
    assert sum(sum(each["tokens"].values()) for each in records) == 6 * 18


def test_a_tenants_cap_and_models(client):
    assert complete(client, "capped", max_tokens=50).json()["usage"]["completion_tokens"] == 3
    assert complete(client, "elsewhere", model="chat").status_code == 404
    assert complete(client, "scraper").status_code == 403
    assert client.get("/metrics", headers=bearer("red")).status_code == 403


def test_tenants_behind_one_gateway_keep_their_own_caches_and_bills(server, client):
    def cached(tenant):
        answer = complete(client, "edge", {"Slotwise-Tenant": tenant}, prompt=list(range(10, 110))).json()
        (record,) = [each for each in server.usage_records() if each["request_id"] == answer["id"]]
        tokens = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert (record["tenant"], record["key_name"]) == (tenant, "edge/")
        assert record["tokens"] == {"prompt": 100 - tokens, "cached": tokens, "output": 4}
        return tokens

    assert [cached(tenant) > 0 for tenant in ("red", "blue", "red")] == [False, False, True]


def test_slots_show_a_tenant_only_its_own_and_a_hang_up_frees_them(server, client):
    def seen_by(tenant):
        return client.get("/slots", headers=bearer(tenant)).text

    with client.stream("POST", "/v1/completions", json=ENDLESS, headers=bearer("red")) as response:
        request_id = response.headers["x-request-id"]
        eventually(lambda: request_id in seen_by("red"))
        assert request_id in seen_by("ops")
        assert request_id not in seen_by("blue") and '"red"' not in seen_by("blue")
    eventually(lambda: metric(client, "tenant_slots") == metric(client, "kv_blocks", state="used") == 0)
    (record,) = eventually(
        lambda: [each for each in server.usage_records() if each["request_id"] == request_id]
    )
    assert record["stop_reason"] == "cancelled"


def test_bad_input_gets_its_400_while_it_waits_for_a_slot_quota(server, client, monkeypatch):
    bad = {"bad_words": [f"{number:0200}" for number in range(100)]}  # only the replica adds up their sizes
    monkeypatch.setattr("serve_app.accounting.leases.Leases.grant", lambda *_: None)  # all slots are taken
    with client.stream("POST", "/v1/completions", json=ENDLESS | bad, headers=bearer("single")) as refused:
        assert refused.status_code == 400
    assert refused.headers["x-request-id"] not in {each["request_id"] for each in server.usage_records()}


def test_a_first_shift_loop_takes_its_counter_from_zero_to_one(client):
    assert metric(client, "shift_loops_total", tenant="looper") == 0
    answer = complete(client, "looper", n_ctx=16, max_tokens=5000, loop_guard=True, logit_bias={"100": 100})
    details = answer.json()["slotwise"]
    assert details["stop_reason"] == "shift_loop"
    eventually(lambda: metric(client, "shift_loops_total", tenant="looper") == 1)
    assert metric(client, "context_shifts_total", tenant="looper") == details["shifts"]
    assert metric(client, "shifts_per_request_sum", tenant="looper") == details["shifts"]


def test_no_request_fails_while_the_ledger_hangs(client, ledger, impatient):
    eventually(lambda: client.get("/health").status_code == 200)
    ledger.state = "hanging"
    try:
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(lambda _: complete(client, "careful").status_code, range(12))) == {200}
        assert client.get("/health").status_code == 200
    finally:
        ledger.state = "up"
    eventually(lambda: metric(client, "requests_total", tenant="careful") == 12)


def test_a_short_soak(tmp_path):
    findings = Findings()
    with local_server(configure(tmp_path, soak.TENANTS)) as server:
        asyncio.run(soak.soak(server.url, 300, server.usage_records, findings))
    assert findings.missed == []


@pytest.mark.slow
def test_a_crowd_on_ray_is_served_or_refused_and_leaves_nothing_behind():
    require_loopback_only()
    command = [sys.executable, "-m", "benchmarks.tenancy", "--only", "crowd"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=1200)
