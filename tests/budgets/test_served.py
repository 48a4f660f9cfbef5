"""Budgets through HTTP and the real engine, in one process, on both databases."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import httpx
import openai
import pytest

from benchmarks.tenant_load import write_tenants
from serve_app.config.server import ModelConfig
from serve_app.replica import budget
from serve_app.tenants.keys import hash_key
from tests.accounting.parts import bearer
from tests.api_fixtures import model_config, serving
from tests.api_support import WAYS, answer_of, ask, error_of, events_of, post
from tests.local_server import eventually
from tests.resources import MINILM

TENANTS = {
    **{f"{route}-{stream}": {"tokens_per_day": 70} for route, stream in WAYS},
    "free": {},
    "client": {"tokens_per_month": 30},
    "crowd": {"tokens_per_day": 1500},
    "brief": {"tokens_per_day": 600},
    "spender": {"spend_per_month": "0.0005"},
    "reader": {"tokens_per_day": 150},
    "lister": {"tokens_per_day": 25},
    "embedder": {"tokens_per_day": 10},
    "steady": {"tokens_per_day": 10**6},
    "team": {
        "tokens_per_day": 100,
        "keys": [hash_key("key-team"), {"hash": hash_key("key-intern"), "tokens_per_day": 20}],
    },
}
_firsts = itertools.cycle(range(10, 300))


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("budgets")
    url = f"sqlite:///{folder}/db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    models = (
        model_config(
            tiny_folder, "tiny", kernels="reference", slots=4, price="prompt=1.5,cached=0.25,output=4"
        ),
        ModelConfig(model=MINILM),
    )
    with serving(*models, tenants=write_tenants(folder / "tenants.yaml", TENANTS), database=url) as running:
        yield running


def complete(server, key, prompt=5, **fields):
    prompt = [next(_firsts)] * prompt if isinstance(prompt, int) else prompt
    body = {"prompt": prompt, "max_tokens": 5000, "ignore_eos": True} | fields
    return server.client.post("/v1/completions", json=body, headers=bearer(key))


def charged(response):
    usage = answer_of(response)["usage"]
    return usage["total_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def stop_reason(response):
    return answer_of(response)["slotwise"]["stop_reason"]


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_an_answer_ends_at_the_last_token_of_the_budget_and_the_next_is_refused(server, route, stream):
    with httpx.Client(base_url=server.url, headers=bearer(f"{route}-{stream}"), timeout=120) as client:
        fields = {"max_tokens": 500, "ignore_eos": True, "seed": 3}
        answer = ask(client, route, stream, **fields)
        assert answer.report["stop_reason"] == "budget"
        assert answer.timings["prompt_n"] + answer.timings["predicted_n"] == 70
        error = error_of(post(client, route, stream), 429)
        assert error["code"] == error["type"] == "insufficient_quota"

        client.headers = bearer("free")
        unlimited = ask(client, route, stream, **fields | {"max_tokens": answer.timings["predicted_n"]})
        assert answer.texts == unlimited.texts


def test_the_official_client_learns_when_the_budget_renews_and_does_not_retry(server):
    assert answer_of(complete(server, "client"))["choices"][0]["finish_reason"] == "length"
    sent = []
    http = httpx.Client(event_hooks={"request": [sent.append]})
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-client", http_client=http)
    with client, pytest.raises(openai.RateLimitError) as refusal:
        client.completions.create(model="tiny", prompt="Hello")
    now = datetime.now(UTC)
    renews = datetime(now.year + now.month // 12, now.month % 12 + 1, 1, tzinfo=UTC)
    assert "tokens_per_month: 30" in refusal.value.message
    assert f"renews at {renews:%Y-%m-%d}T00:00:00Z" in refusal.value.message
    wait = timedelta(seconds=int(refusal.value.response.headers["retry-after"]))
    assert abs(now + wait - renews) < timedelta(minutes=1) and len(sent) == 1


def test_many_requests_at_once_use_the_budget_exactly(server):
    def until_refused(index):
        total = 0
        while (response := complete(server, "crowd", n=1 + index % 3, max_tokens=10 + index * 7)).is_success:
            total += charged(response)
        assert error_of(response, 429)["code"] == "insufficient_quota"
        return total

    with ThreadPoolExecutor(12) as pool:
        total = sum(pool.map(until_refused, range(12)))
    assert 1500 - 5 <= total <= 1500
    recorded = [record["tokens"] for record in server.usage_records() if record["tenant"] == "crowd"]
    assert sum(tokens["prompt"] + tokens["output"] for tokens in recorded) == total


def test_a_large_max_tokens_neither_blocks_nor_cuts_short_answers(server, monkeypatch):
    monkeypatch.setattr(budget, "WAIT_FOR_OTHERS_S", 60)
    with ThreadPoolExecutor(20) as pool:
        fields = {"grammar": 'root ::= "yes"', "ignore_eos": False}
        responses = list(pool.map(lambda _: complete(server, "brief", **fields), range(20)))
    assert [answer_of(response)["choices"][0]["text"] for response in responses] == ["yes"] * 20


def test_money_is_spent_to_less_than_one_token(server):
    assert stop_reason(complete(server, "spender", 11)) == "budget"
    (record,) = [record for record in server.usage_records() if record["tenant"] == "spender"]
    assert (record["tokens"]["output"], Decimal(record["cost"])) == (120, Decimal("0.0004965"))


def test_a_cached_prompt_may_be_longer_than_what_is_left(server):
    prompt = list(range(10, 110))
    assert charged(complete(server, "reader", prompt, max_tokens=1)) == 101
    assert error_of(complete(server, "reader", prompt[::-1]), 429)["code"] == "insufficient_quota"
    assert error_of(complete(server, "reader", prompt, cache_prompt=False, stream=True), 429)
    assert charged(complete(server, "reader", prompt)) == 49


def test_prompts_that_find_no_budget_do_not_cost_the_others_their_answers(server):
    answer = answer_of(response := complete(server, "lister", [[7] * 20, [8] * 20], max_tokens=3))
    assert charged(response) == 23
    assert sorted(bool(choice["text"]) for choice in answer["choices"]) == [False, True]
    assert error_of(complete(server, "lister", [[9] * 20, [10] * 20]), 429)


def test_a_key_has_its_own_budget_within_its_tenants(server):
    assert charged(complete(server, "intern")) == 20
    assert "The key's budget" in error_of(complete(server, "intern"), 429)["message"]
    assert charged(complete(server, "team")) == 80
    assert "The tenant's budget" in error_of(complete(server, "team"), 429)["message"]


def test_embeddings_are_answered_whole_or_refused(server):
    def embed(*lengths):
        body = {"input": [[5] * length for length in lengths]}
        return server.client.post("/v1/embeddings", json=body, headers=bearer("embedder"))

    assert [embed(*lengths).status_code for lengths in ([4, 3], [2, 2], [3], [1])] == [200, 429, 200, 429]


@pytest.mark.parametrize("server", ["postgresql"], indirect=True)
def test_without_the_database_only_tenants_with_a_budget_are_refused(server, postgres, monkeypatch):
    monkeypatch.setattr(budget, "WAIT_FOR_DATABASE_S", 0.2)
    body = {"prompt": [5], "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with (
        server.client.stream("POST", "/v1/completions", json=body, headers=bearer("steady")) as running,
        postgres.down(),
    ):
        running.read()
        assert events_of(running)[-1]["slotwise"]["stop_reason"] == "budget"
        assert error_of(complete(server, "steady"), 503)["code"] == "budget_unavailable"
        assert stop_reason(complete(server, "free", max_tokens=2)) == "max_tokens"
    eventually(lambda: complete(server, "steady", max_tokens=1).is_success)
