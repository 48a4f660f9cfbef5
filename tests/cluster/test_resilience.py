"""One embedded server, whose parts are killed in turn."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
import yaml

from serve_app.tenants.keys import hash_key
from tests.cluster.levers import POISON_SEED, Stream, completion
from tests.servers import Server, Service, is_alive, wait_until

STALL_TIMEOUT_S = 8
QUOTAS = {"requests_per_minute": 10**5, "tokens_per_minute": 10**7, "max_slots": 3}
TENANTS = {
    "ops": {"keys": [hash_key("ops")], "admin": True},
    "limited": {"keys": [hash_key("limited")], **QUOTAS},
}
KINDS = {
    "plain": {},
    "shift": {"n_ctx": 24},
    "grammar": {"regex": "([a-z]{3}-[0-9]{2} ){200}", "ignore_eos": False},
    "mirostat": {"mirostat": 2, "mirostat_tau": 4, "mirostat_eta": 0.5},
    "penalties": {"frequency_penalty": 0.8, "dry_multiplier": 0.8},
    "choices": {"n": 3},
    "scored prompt": {"echo": True, "logprobs": 2},
}


@pytest.fixture(scope="module")
def server(tiny, levers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resilience")
    truncated = shutil.copytree(tiny, folder / "truncated") / "model.safetensors"
    truncated.write_bytes(truncated.read_bytes()[:-1000])
    config = {
        "threads": 1,
        "stall_timeout": STALL_TIMEOUT_S,
        "models": [str(tiny), "./truncated", "./absent"],
        "tenants": str(folder / "tenants.yaml"),
    }
    (folder / "tenants.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with Server("--config", folder / "config.yaml", key="ops", env=levers.environment) as server:
        yield server


def answer(server, **fields):
    response = server.client.post("/v1/completions", json=completion(**fields))
    assert response.status_code == 200, response.text
    return response.json()


def records_of(server, request_id):
    def records():
        return [record for record in server.usage_records() if record["request_id"] == request_id]

    return wait_until(records, "a usage record")


def test_models_that_fail_say_why_and_leave_the_others_serving(server):
    failures = [line for line in server.log.splitlines() if "the other models are served" in line]
    assert len(failures) == 2
    assert any("truncated: " in line and "model.safetensors" in line for line in failures)
    assert "Serving tiny at" in server.log and "Traceback" not in server.log
    assert answer(server, model="tiny")["usage"]["completion_tokens"] == 120
    for model in ("truncated", "absent"):
        refused = server.client.post("/v1/completions", json=completion(model=model))
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)


def test_a_replicas_refusal_keeps_its_status_and_field(server):
    words = [f"{number:0200}" for number in range(100)]  # only the replica adds up their sizes
    refused = server.client.post("/v1/completions", json=completion(bad_words=words, stream=True))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "bad_words")


def test_prompts_of_one_request_run_side_by_side(server):
    prompts = [f"Prompt {number}" for number in range(20)]
    together = answer(server, prompt=prompts, seed=1, max_tokens=8)["choices"]
    assert (
        together[7]["text"] == answer(server, prompt=prompts[7], seed=1, max_tokens=8)["choices"][0]["text"]
    )
    assert len({choice["text"] for choice in together}) > 10


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_the_slot(server, levers, stream):
    connection = HTTPConnection("127.0.0.1", server.port)
    with levers.holding():
        body = json.dumps(completion(stream=stream))
        connection.request("POST", "/v1/completions", body, {"Authorization": "Bearer ops"})
        wait_until(lambda: server.metric("slots", state="decode") == 1, "the request to run")
        cancelled = server.metric("requests_total", stop_reason="cancelled")
        connection.close()
        wait_until(lambda: server.metric("slots", state="decode") == 0, "the slot to be free")
    wait_until(lambda: server.metric("requests_total", stop_reason="cancelled") == cancelled + 1, "its count")


def test_requests_outlive_a_killed_replica_unchanged(server, levers):
    undisturbed = {kind: Stream(server.client, seed=5, **fields).finished() for kind, fields in KINDS.items()}
    assert undisturbed["shift"].details["shifts"] > 10
    before = server.metric("failovers_total")

    with ThreadPoolExecutor() as pool:
        with levers.holding():
            streams = {kind: Stream(server.client, seed=5, **fields) for kind, fields in KINDS.items()}
            whole = pool.submit(answer, server, seed=5)
            wait_until(lambda: server.metric("slots", state="decode") == len(KINDS) + 3, "all to run")
            for stream in streams.values():
                stream.begun()
            server.replicas("model-tiny")[0].kill()
        assert whole.result()["choices"][0]["text"] == undisturbed["plain"].text()

    for kind, stream in streams.items():
        expected = undisturbed[kind]
        assert stream.finished().details["replica"] != expected.details["replica"], kind
        assert [stream.text(i) for i in range(3)] == [expected.text(i) for i in range(3)], kind
        for fact in ("tokens", "shifts", "stop_reason"):
            assert stream.details[fact] == expected.details[fact], (kind, fact)
        (record,) = records_of(server, stream.id)
        assert (record["failovers"], record["tokens"]["output"]) == (1, 120 * KINDS[kind].get("n", 1)), kind
    assert server.metric("failovers_total") == before + len(KINDS) + 1


def test_no_request_fails_while_the_ledger_restarts(server, levers):
    limited, enough, answered = Service(server.port, key="limited"), threading.Event(), []
    (ledger,) = server.replicas("ledger")

    def keep_asking():
        while not enough.wait(0.1):
            answered.append(answer(limited, max_tokens=4)["usage"]["completion_tokens"])

    def ledger_is_back():
        answer(server, max_tokens=4)
        assert server.healthy()
        return server.replicas("ledger") not in ([], [ledger]) and server.metric("replicas") == 1

    with limited.client, ThreadPoolExecutor() as pool:
        with levers.holding():
            streams = [Stream(client).begun() for client in (server.client, limited.client)]
            askers = [pool.submit(keep_asking) for _ in range(QUOTAS["max_slots"])]  # one too many
            try:
                wait_until(lambda: answered or askers[0].done(), "a first answer")
                ledger.kill()
                before = len(answered)
                wait_until(ledger_is_back, "a new ledger")
                meanwhile = len(answered) - before
            finally:
                enough.set()
            for asker in askers:
                asker.result()
        assert meanwhile > len(askers) and set(answered) == {4}
        assert [stream.finished().details["stop_reason"] for stream in streams] == ["max_tokens"] * 2
    wait_until(lambda: server.metric("requests_total", tenant="limited"), "the new ledger to count")
    wait_until(lambda: server.metric("tenant_slots") == server.metric("waiting_requests") == 0, "idle gauges")


def test_a_killed_ingress_has_its_work_cancelled_and_comes_back_on_its_port(server, levers):
    with levers.holding():
        stream = Stream(server.client).begun()
        server.replicas("ingress")[0].kill()
        (record,) = records_of(server, stream.id)
        assert record["stop_reason"] == "cancelled"
        wait_until(server.healthy, "a new ingress")
        assert server.metric("slots", state="decode") == 0
    assert answer(server)["usage"]["completion_tokens"] == 120


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("stall", "has not advanced"), pytest.param("raise", "CUDA error", marks=pytest.mark.slow)],
)
def test_a_replica_that_stops_advancing_is_replaced(server, levers, fault, cause):
    expected = Stream(server.client, seed=9).finished()
    with levers.holding():
        stream = Stream(server.client, seed=9).begun()
        levers.pull(fault)
        wait_until(lambda: cause in server.log.partition("is being replaced")[2], "the replica to give up")
    assert stream.finished().text() == expected.text()
    assert stream.details["replica"] != expected.details["replica"]
    assert [record["failovers"] for record in records_of(server, stream.id)] == [1]


@pytest.mark.slow
def test_a_stream_outlives_a_replica_that_goes_silent_without_closing_its_connections(server, levers):
    expected = Stream(server.client, seed=4).finished().text()
    before = server.metric("failovers_total")
    with levers.holding():
        stream = Stream(server.client, seed=4).begun()
        (frozen,) = server.replicas("model-tiny")
        frozen.suspend()
        wait_until(lambda: server.metric("failovers_total") > before, "the ingress to give the replica up")
        assert is_alive(frozen)  # so it was the silence that told
    assert stream.finished().text() == expected
    wait_until(lambda: not is_alive(frozen), "Ray to end the frozen replica")


@pytest.mark.slow
def test_a_replica_that_is_merely_busy_is_kept(server, levers):
    replica = answer(server)["slotwise"]["replica"]
    with levers.holding():
        streams = [Stream(server.client) for _ in range(40)]
        streams[0].join(2 * STALL_TIMEOUT_S)
        assert server.metric("waiting_requests") > 0
    assert {stream.finished().details["replica"] for stream in streams} == {replica}


@pytest.mark.slow
def test_a_request_that_has_killed_two_replicas_is_failed(server):
    answer(server)
    starts = server.log.count("is ready")
    failed = server.client.post("/v1/completions", json=completion(seed=POISON_SEED))
    assert failed.status_code == 500 and "not tried again" in failed.json()["error"]["message"]
    (record,) = records_of(server, failed.headers["x-request-id"])
    assert (record["stop_reason"], record["failovers"]) == ("error", 1)
    answer(server)
    assert server.log.count("is ready") == starts + 2
