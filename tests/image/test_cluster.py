"""The cpu image as a head and two workers. The tests are the steps of one cluster's life."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml

from tests.databases import Postgres
from tests.image.pods import HOST, Cluster
from tests.ops.manifests import render
from tests.servers import replace_file, require_loopback_only, wait_until
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.image

KEY = "sw-" + "k" * 40
CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def database(folder):
    require_loopback_only()
    (folder / "postgres").mkdir()
    postgres = Postgres(folder / "postgres", "listen_addresses=*")
    with (folder / "postgres/data/pg_hba.conf").open("a") as rules:
        rules.write(f"host all all {HOST}/24 trust\n")
    postgres.start()
    postgres._execute("CREATE DATABASE slotwise")
    yield postgres._url("slotwise")
    postgres.stop()


def write_config(folder, manifests, **changes):
    """The overlay's config, with one tiny replica so that the other worker has room for its successor."""
    config = yaml.safe_load(manifests.config_map["data"]["config.yaml"]) | {"ingress_replicas": "3:3"}
    config["models"][0] |= {"model": "/models/tiny", "replicas": 1, "threads": 1, "kv_tokens": 4096}
    config["models"][0] |= {"max_output_tokens": 10**8, **changes}
    replace_file(folder / "config/config.yaml", yaml.safe_dump(config))


@pytest.fixture(scope="module")
def manifests():
    return render("cpu", ("database",))


@pytest.fixture(scope="module")
def cluster(folder, database, manifests):
    for name in ("config", "tenants"):
        (folder / name).mkdir()
    write_config(folder, manifests)
    (folder / "tenants/tenants.yaml").write_text(
        json.dumps(
            {"tenants": {"app": {"keys": [f"sha256:{sha256(KEY.encode()).hexdigest()}"], "admin": True}}}
        )
    )
    for file in write_tiny_model(folder / "models/tiny", tokenizer=True).iterdir():
        file.chmod(0o644)
    (folder / "models/tiny").chmod(0o755)
    (folder / "model-cache").mkdir()  # shared, so that the kernels are compiled once
    (folder / "model-cache").chmod(0o777)
    volumes = {name: folder / name for name in ("config", "tenants", "model-cache")}
    with Cluster(
        "localhost/slotwise:cpu", manifests, folder, volumes, {"/models": folder / "models"}
    ) as cluster:
        try:
            head = cluster.start(manifests.head)
            until(cluster, lambda: head.passes("readiness"), "the head")
            workers = [cluster.start(manifests.workers) for _ in range(2)]
            until(cluster, lambda: all(worker.passes("startup") for worker in workers), "the workers")
            applications(cluster, "PUT", json=yaml.safe_load(manifests.service["serveConfigV2"]))
            until(
                cluster,
                lambda: application(cluster)["status"] in ("RUNNING", "DEPLOY_FAILED"),
                "the application",
            )
            state = application(cluster)
            assert state["status"] == "RUNNING", str(
                [each["message"] for each in state["deployments"].values()]
            )
            yield cluster
        finally:
            for pod in cluster.pods:
                print(pod.log.read_text()[-3000:])


def until(cluster, condition, what):
    def check():
        assert cluster.pods[0].process.poll() is None, cluster.pods[0].log.read_text()
        return condition()

    return wait_until(check, what, 300, 1)


def applications(cluster, method="GET", **options):
    url, headers = (
        f"http://{cluster.pods[0].address}:8265/api/serve/applications/",
        {"Authorization": f"Bearer {cluster.token}"},
    )
    return httpx.request(
        method, url, headers=headers, timeout=120, trust_env=False, **options
    ).raise_for_status()


def application(cluster):
    return applications(cluster).json()["applications"]["slotwise"]


def replicas(cluster, deployment):
    found = application(cluster)["deployments"][deployment]["replicas"]
    return {each["replica_id"]: each["node_ip"] for each in found if each["state"] == "RUNNING"}


def client_of(pod):
    return httpx.Client(
        base_url=pod.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300, trust_env=False
    )


def chat(pod, **fields):
    with client_of(pod) as client:
        return client.post("/v1/chat/completions", json=CHAT | {"max_tokens": 8} | fields)


def test_every_probe_passes_and_each_pod_has_an_ingress_that_answers(cluster):
    until(cluster, lambda: all(pod.passes("readiness") for pod in cluster.pods), "readiness")
    assert all(pod.passes(kind) for pod in cluster.pods for kind in ("startup", "liveness"))
    assert sorted(replicas(cluster, "ingress").values()) == [pod.address for pod in cluster.pods]
    with ThreadPoolExecutor(9) as pool:
        answers = [each.raise_for_status().json() for each in pool.map(chat, cluster.pods * 3)]
    assert len({answer["choices"][0]["message"]["content"] for answer in answers}) == 1


def test_an_edit_of_the_config_replaces_no_replica_and_a_broken_one_reaches_a_pods_log(
    cluster, folder, manifests
):
    before = [replicas(cluster, name) for name in ("ingress", "model-chat", "ledger")]
    write_config(folder, manifests, alias=["chat", "second"], price={"prompt": 1, "output": 2})
    for pod in cluster.pods:
        with client_of(pod) as client:
            until(cluster, lambda: "second" in client.get("/v1/models").text, "the alias")
    until(cluster, lambda: application(cluster)["status"] == "RUNNING", "the end of the change")
    assert [replicas(cluster, name) for name in ("ingress", "model-chat", "ledger")] == before

    write_config(folder, manifests, slots="many")
    until(
        cluster,
        lambda: any("slots" in pod.log.read_text().partition("is not in force")[2] for pod in cluster.pods),
        "the warning",
    )
    assert chat(cluster.pods[0], model="second").is_success
    write_config(folder, manifests, alias=["chat", "second"], price={"prompt": 1, "output": 2})


def test_a_worker_drains_under_an_open_stream_and_its_usage_is_in_postgresql(cluster, database):
    (address,) = replicas(cluster, "model-chat").values()
    (worker,) = (pod for pod in cluster.pods if pod.address == address)
    body = CHAT | {"max_tokens": 10**8, "n_ctx": 64, "stream": True, "user": "drained"}
    with (
        client_of(cluster.pods[0]) as client,
        client.stream("POST", "/v1/chat/completions", json=body) as stream,
    ):
        events = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {"))
        request_id = next(events)["id"]
        worker.terminate()

        def goes_on_until_replaced():
            assert all("error" not in next(events) for _ in range(10))
            return set(replicas(cluster, "model-chat").values()) - {address}

        wait_until(goes_on_until_replaced, "a successor", 300, 0)
        assert chat(cluster.pods[0]).is_success
        assert all("error" not in next(events) for _ in range(50))
    worker.process.wait(200)  # it ends by itself once it is idle, long before its drain of 720 s

    with psycopg.connect(database, autocommit=True) as connection:
        query = "SELECT output_tokens, failovers, cost_micros FROM usage_records WHERE request_id = %s"
        tokens, failovers, cost = until(
            cluster, lambda: connection.execute(query, [request_id]).fetchone(), "the record"
        )
    assert (tokens > 60, failovers, cost > 0) == (True, 0, True)
