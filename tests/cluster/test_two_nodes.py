"""`--ray-address` against two nodes, behind Ray's proxy. The tests run in order, on one cluster."""

import itertools
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from serve_app.cluster.silence import SILENT_TICKS, TICK_S
from serve_app.tenants.keys import hash_key
from tests.cluster.levers import LINGERING_SEED, Stream, completion
from tests.cluster.nodes import Cluster
from tests.servers import PATIENCE_S, SLOTWISE, Service, free_port, wait_until

REQUESTS_PER_MINUTE = 3
UPDATED = ("--replicas", 2, "--ingress-replicas", 2, "--step-tokens", 128)  # the last takes new replicas
TENANTS = {
    "ops": {"keys": [hash_key("ops")], "admin": True},
    "small": {"keys": [hash_key("small")], "requests_per_minute": REQUESTS_PER_MINUTE},
    "thrifty": {"keys": [hash_key("thrifty")], "tokens_per_minute": 10},
}


def scattered_prompts():
    """New ones, which their hashes spread over the replicas. An ingress remembers where old ones went."""
    return [random.choices(range(10, 200), k=16) for _ in range(20)]


class Deployment(Service):
    def __init__(self, cluster, model, folder):
        super().__init__(free_port(), key="ops")
        self.cluster = cluster
        tenants = folder / "tenants.yaml"
        tenants.write_text(yaml.safe_dump({"tenants": TENANTS}))
        self._command = [*SLOTWISE, "serve", model, "--ray-address", cluster.address, "--port", self.port]
        self._command += ["--tenants", tenants, "--threads", 1, "--slots", 4]

    def deploy(self, *flags):
        command = [*map(str, (*self._command, *flags))]
        options = {"env": self.cluster.environment, "timeout": PATIENCE_S}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert (result.returncode, result.stdout.split()[-1:]) == (0, [self.url]), result.stderr
        wait_until(self.healthy, "/health")

    def size(self):
        return self.metric("replicas"), len(self.cluster.replicas("ingress"))

    def complete(self, **fields):
        response = self.client.post("/v1/completions", json=completion(**{"max_tokens": 4} | fields))
        assert response.status_code == 200, response.text
        return response.json()

    def replicas_in_use(self):
        answers = (self.complete(prompt=prompt, max_tokens=1) for prompt in scattered_prompts())
        return {answer["slotwise"]["replica"] for answer in answers}


@pytest.fixture(scope="module")
def service(tiny, levers, tmp_path_factory):
    cluster = Cluster(levers.environment)
    try:
        cluster.add_node()
        cluster.add_node()
        service = Deployment(cluster, tiny, tmp_path_factory.mktemp("two-nodes"))
        scaling = ("--replicas", "1:2", "--ingress-replicas", "1:2", "--ingress-target-requests", 4)
        service.deploy(*scaling, "--upscale-delay", 1, "--downscale-delay", 3)
        yield service
        service.client.close()
    finally:
        cluster.close()


def test_a_burst_takes_replicas_and_ingresses_to_two_and_back_with_no_failure(service, levers):
    assert service.size() == (1, 1)
    # A stream stays open on each replica, since Ray chooses which one leaves.
    with levers.holding("linger"):
        lingering = [Stream(service.client, seed=LINGERING_SEED).begun()]
        with levers.holding():
            burst = [Stream(service.client) for _ in range(6)]  # three of them wait for a slot
            wait_until(lambda: service.size() == (2, 2), "a second replica and ingress")
            assert all(len(service.cluster.replicas("model-", [node])) == 1 for node in service.cluster.nodes)
            wait_until(lambda: all(stream.events for stream in burst), "those to move to the new replica")
            lingering.append(Stream(service.client, seed=LINGERING_SEED, cache_prompt=False).begun())
        assert all(stream.finished().details["stop_reason"] == "max_tokens" for stream in burst)
        wait_until(lambda: len(service.replicas_in_use()) == 1, "a replica to begin to leave", interval_s=2)
        time.sleep(2)  # in which one that did not drain would have gone
        assert len(service.cluster.replicas("model-")) == 2 and all(stream.is_alive() for stream in lingering)
    assert [stream.finished().details["stop_reason"] for stream in lingering] == ["max_tokens"] * 2
    assert len({stream.details["replica"] for stream in lingering}) == 2
    wait_until(lambda: service.complete() and service.size() == (1, 1), "both to scale down")
    assert service.metric("failovers_total") == 0


def test_an_update_drains_without_cutting_a_stream(service, levers):
    old = service.complete()["slotwise"]["replica"]
    before = set(service.cluster.replicas("model-"))
    with ThreadPoolExecutor() as pool:
        with levers.holding():
            stream = Stream(service.client).begun()
            update = pool.submit(service.deploy, *UPDATED)
            wait_until(lambda: set(service.cluster.replicas("model-")) - before, "the update to begin")
            wait_until(lambda: service.complete()["slotwise"]["replica"] != old, "a new replica to answer")
            assert stream.is_alive()
        update.result()
    assert stream.finished().details.items() >= {"replica": old, "stop_reason": "max_tokens"}.items()
    wait_until(lambda: service.size() == (2, 2), "the old processes to go")


def test_a_new_default_replaces_no_process(service):
    def processes():
        return [set(service.cluster.replicas(name)) for name in ("model-", "ingress", "ledger")]

    before = processes()
    service.deploy(*UPDATED, "--top-k", 77)
    assert service.client.get("/props").json()["default_generation_settings"]["params"]["top_k"] == 77
    assert processes() == before


def test_a_response_has_one_request_id_and_it_is_the_usage_records(service):
    headers = {"x-request-id": "the-clients-own"}
    response = service.client.post("/v1/completions", json=completion(max_tokens=1), headers=headers)
    (request_id,) = response.headers.get_list("x-request-id")
    assert request_id == response.json()["id"]
    assert any(re.search(f'"request_id": ?"{request_id}"', log) for log in service.cluster.worker_logs())
    assert len(service.client.get("/no-such-route").headers.get_list("x-request-id")) == 1


def test_one_quota_holds_across_both_ingresses(service):
    started = time.monotonic()
    small = {"json": completion(max_tokens=1), "headers": {"Authorization": "Bearer small"}}
    statuses = [service.client.post("/v1/completions", **small).status_code for _ in range(40)]
    refilled = (time.monotonic() - started) / 60 * REQUESTS_PER_MINUTE
    assert set(statuses) == {200, 429}
    assert REQUESTS_PER_MINUTE <= statuses.count(200) <= REQUESTS_PER_MINUTE + refilled
    assert sum("(request_quota)" in log for log in service.cluster.worker_logs()) == 2


def test_tokens_spent_through_one_ingress_are_owed_at_both(service):
    thrifty = {"json": completion(), "headers": {"Authorization": "Bearer thrifty"}}
    statuses = [service.client.post("/v1/completions", **thrifty).status_code for _ in range(40)]
    assert statuses == [200] + [429] * 39  # the first leaves a debt of over ten minutes
    assert sum("(token_quota)" in log for log in service.cluster.worker_logs()) == 2


def test_later_turns_of_chats_hit_the_cache_on_either_of_two_replicas(service):
    def chat(number):
        words = random.Random(number)
        messages, turns = [], []
        for _ in range(5):
            messages.append({"role": "user", "content": " ".join(map(str, words.sample(range(999), 12)))})
            body = {"messages": messages, "max_tokens": 6, "regex": "[a-z]{40}"}
            turns.append(service.client.post("/v1/chat/completions", json=body).json())
            messages.append(turns[-1]["choices"][0]["message"])
        return turns

    with ThreadPoolExecutor(2) as pool:
        chats = list(pool.map(chat, range(16)))
    # A hit covers the whole of the turn before, to the block.
    hits = [
        later["usage"]["prompt_tokens_details"]["cached_tokens"] > earlier["usage"]["prompt_tokens"] - 32
        for turns in chats
        for earlier, later in itertools.pairwise(turns)
    ]
    print(f"{sum(hits)} of {len(hits)} later turns hit the cache")
    assert sum(hits) >= 0.9 * len(hits)
    assert len({turns[0]["slotwise"]["replica"] for turns in chats}) == 2


def test_conversations_over_the_window_stay_on_their_replicas_through_both_ingresses(service):
    def turns(number):
        tokens = random.Random(number).choices(range(3, 300), k=400)
        for length in range(200, 400, 40):
            body = {"prompt": tokens[:length], "max_tokens": 1, "truncation": "shift", "n_ctx": 128}
            # On a new connection, so that either ingress may get it.
            yield service.client.post("/v1/completions", json=body, headers={"Connection": "close"}).json()

    with ThreadPoolExecutor(4) as pool:
        conversations = list(pool.map(lambda number: list(turns(number)), range(16)))
    replicas = [{turn["slotwise"]["replica"] for turn in each} for each in conversations]
    assert set(map(len, replicas)) == {1} and len(set.union(*replicas)) == 2
    for usage in (turn["usage"] for each in conversations for turn in each[1:]):
        assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= 40 + 32


@pytest.mark.slow
def test_requests_that_were_sent_to_a_frozen_replica_move_to_the_other(service):
    if service.size() != (2, 2):  # the tests before it were not selected
        service.deploy(*UPDATED)
        wait_until(lambda: service.size() == (2, 2), "the old processes to go")
    # Ray sends calls without a probe to a replica that has answered lately.
    wait_until(lambda: len(service.replicas_in_use()) == 2, "both replicas to answer")
    frozen, before = service.cluster.replicas("model-")[0], service.metric("failovers_total")
    frozen.suspend()
    try:
        streams = [Stream(service.client, prompt=prompt, max_tokens=4) for prompt in scattered_prompts()]
        wait_until(
            lambda: not any(stream.is_alive() for stream in streams), "the answers", 3 * SILENT_TICKS * TICK_S
        )
        assert len({stream.finished().details["replica"] for stream in streams}) == 1
        wait_until(lambda: service.metric("failovers_total") > before, "the failovers to be counted", 10)
    finally:
        frozen.kill()
    wait_until(lambda: len(service.replicas_in_use()) == 2, "its replacement")


def test_streams_of_a_killed_replica_continue_on_the_other_node(service, levers):
    expected = Stream(service.client, seed=2, n_ctx=24).finished().text()
    with levers.holding():
        streams = [
            Stream(service.client, seed=2, n_ctx=24).begun() for _ in range(6)
        ]  # more than one's slots
        service.cluster.replicas("model-")[1].kill()
    assert [stream.finished().text() for stream in streams] == [expected] * 6
    wait_until(lambda: service.metric("failovers_total"), "the failovers to be counted")
