"""The RayService's Serve config and Ray settings on a real Ray. The tests are the steps of one rollout."""

import httpx
import openai
import pytest
import yaml

from tests.ops.manifests import container, render
from tests.ops.ray_node import APPLICATIONS, ray_node

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}]}
ENDLESS = 10**8


@pytest.fixture(scope="module")
def manifests():
    return render("cpu")


@pytest.fixture(scope="module")
def node(manifests):
    with ray_node(manifests) as running:
        yield running


@pytest.fixture(scope="module")
def deploy(manifests, node, secrets, tiny_model, tmp_path_factory):
    def deploy_with(**changes):
        """Deploys the manifest's config, shrunk to one tiny replica, from where this machine can mount it."""
        config = yaml.safe_load(manifests.config_map["data"]["config.yaml"])
        config |= {"tenants": str(secrets.tenants), "ingress_replicas": "1:2"}
        config["dump_dir"] = str(tmp_path_factory.mktemp("faults"))
        for key in ("usage_log", "log_file"):
            config[key] = config[key].replace("/proc/1/", f"/proc/{node.process.pid}/")
        config["models"][0] |= {"model": str(tiny_model), "replicas": 1, "threads": 1, "kv_tokens": 4096}
        config["models"][0] |= changes
        mount = tmp_path_factory.mktemp("config")
        (mount / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        status = node.deploy(manifests.service["serveConfigV2"].replace("/etc/slotwise/config", str(mount)))
        return status, (mount / "config.yaml").read_text().splitlines()

    return deploy_with


@pytest.fixture(scope="module")
def serving(deploy, node, manifests):
    status, _ = deploy(max_output_tokens=ENDLESS)
    assert status["status"] == "RUNNING", status
    node.wait_for(lambda: node.passes(container(manifests.workers["template"])["readinessProbe"]))
    node.wait_for(lambda: httpx.get(f"{node.url}/health", timeout=60).is_success)
    return node


def test_a_bad_config_fails_with_its_line_and_takes_no_traffic(deploy, node):
    status, lines = deploy(slots="many")

    # KubeRay points the Service at a cluster only when this is RUNNING.
    assert status["status"] == "DEPLOY_FAILED"
    assert f"config.yaml:{lines.index('  slots: many') + 1}: slots" in status["message"]
    assert status["deployments"] == {}
    assert node.wait_for(lambda: httpx.get(f"{node.url}/health", timeout=60)).status_code in (404, 503)


def test_the_manifests_config_answers_a_chat_and_the_pod_logs_its_usage(serving, secrets):
    client = openai.OpenAI(base_url=f"{serving.url}/v1", api_key=secrets.key("app"), max_retries=0)
    request = {**CHAT, "max_tokens": 12, "seed": 1, "extra_body": {"ignore_eos": True}}

    whole = client.chat.completions.create(**request)
    chunks = client.chat.completions.create(**request, stream=True)

    assert whole.usage.completion_tokens == 12
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    serving.wait_for(lambda: f'"request_id":"{whole.id}"' in serving.log.read_text(), timeout_s=60)


def test_the_api_needs_a_key_and_ray_its_token(serving, secrets):
    assert httpx.post(f"{serving.url}/v1/chat/completions", json=CHAT, timeout=60).status_code == 401
    assert httpx.get(serving.dashboard_url + APPLICATIONS, timeout=60).status_code == 401

    metrics = httpx.get(f"{serving.url}/metrics", headers=secrets.headers("prometheus"), timeout=60)
    assert 'slotwise_replicas{model="chat"} 1' in metrics.text


def test_every_probe_passes_and_replicas_drain_within_the_pods_time(serving, manifests):
    probes = [container(pod)[f"{kind}Probe"] for pod in manifests.pods for kind in ("startup", "liveness")]
    deployments = serving.deployments()
    longest_s = max(item["deployment_config"]["graceful_shutdown_timeout_s"] for item in deployments.values())

    assert all(map(serving.passes, probes))
    assert 600 < longest_s < manifests.service["rayClusterDeletionDelaySeconds"]


def test_ingress_replicas_spread_over_pods_and_still_autoscale(serving):
    ingress = serving.deployments()["ingress"]["deployment_config"]

    assert ingress["max_replicas_per_node"] == 1
    assert ingress["autoscaling_config"]["max_replicas"] == 2


def test_after_sigterm_replicas_wait_for_successors_and_a_stream_goes_on(serving, secrets):
    request = {**CHAT, "max_tokens": ENDLESS, "ignore_eos": True, "n_ctx": 64, "stream": True}
    client = httpx.Client(base_url=serving.url, headers=secrets.headers("app"), timeout=300)

    def replica_states():
        return {replica["state"] for replica in serving.deployments()["model-chat"]["replicas"]}

    def output_tokens():
        replicas = client.get("/status").json().get("replicas", [])
        return sum(slot["output_tokens"] for replica in replicas for slot in replica["slots"])

    with client, client.stream("POST", "/v1/chat/completions", json=request):
        serving.process.terminate()

        serving.wait_for(lambda: "PENDING_MIGRATION" in replica_states())
        so_far = serving.wait_for(output_tokens)
        serving.wait_for(lambda: output_tokens() > so_far)
    assert "Draining for up to 720" in serving.log.read_text()
