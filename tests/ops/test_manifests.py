"""What must agree between the manifests, the config that they carry, and Ray."""

import re
from importlib.metadata import version
from pathlib import PurePosixPath

import pytest
import yaml
from packaging.version import Version
from sqlalchemy import make_url

from serve_app.config.sources import load_config
from tests.local_server import eventually
from tests.ops.manifests import COMPONENTS, OVERLAYS, Manifests, container, environment, render, write_overlay
from tests.ops.prometheus import prometheus
from tests.resources import ROOT

each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def config_of(overlay):
    return load_config(file=ROOT / "k8s/overlays" / overlay / "config.yaml", environ={}).config


def volume_holding(pod, path) -> dict:
    (mount,) = (
        m for m in container(pod)["volumeMounts"] if PurePosixPath(path).is_relative_to(m["mountPath"])
    )
    assert "subPath" not in mount, "such a file is never updated"
    (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])
    return volume


def selects(selector, labels) -> bool:
    return selector["matchLabels"].items() <= labels.items()


@each_overlay
def test_every_wait_outlasts_the_longest_request(overlay):
    manifests = render(overlay)
    longest_s = max(model.request_timeout for model in config_of(overlay).models)

    assert manifests.service["rayClusterDeletionDelaySeconds"] > longest_s
    for pod in manifests.pods:
        drain_s = float(environment(pod)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert pod["spec"]["terminationGracePeriodSeconds"] > drain_s
        assert drain_s <= 30 if pod is manifests.head["template"] else drain_s > longest_s
        assert float(environment(pod)["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]) > longest_s


@each_overlay
def test_the_workers_fit_the_replicas(overlay):
    manifests, (model,) = render(overlay), config_of(overlay).models
    workers, limits = manifests.workers, container(manifests.workers["template"])["resources"]["limits"]

    assert manifests.cluster["enableInTreeAutoscaling"]
    assert (workers["minReplicas"], workers["maxReplicas"]) == (model.replicas.min, model.replicas.max)
    assert (
        model.threads <= int(workers["rayStartParams"].get("num-cpus", limits["cpu"])) <= int(limits["cpu"])
    )
    ingress = config_of(overlay).ingress_replicas  # one a pod, so that the head never holds them all
    assert 2 <= ingress.min <= 1 + workers["minReplicas"]
    assert ingress.max <= 1 + workers["maxReplicas"]
    assert int(limits.get("nvidia.com/gpu", 0)) == model.gpus * (model.kernels == "gpu")


@each_overlay
def test_each_pod_finds_the_config_and_a_tenants_file_that_is_not_shipped(overlay):
    manifests = render(overlay, COMPONENTS)
    (application,) = yaml.safe_load(manifests.service["serveConfigV2"])["applications"]
    path = PurePosixPath(application["args"]["config"])

    assert path.name in manifests.config_map["data"]
    assert "Secret" not in {item["kind"] for item in manifests.objects}
    for pod in manifests.pods:
        assert volume_holding(pod, path)["configMap"] == {"name": manifests.config_map["metadata"]["name"]}
        assert volume_holding(pod, config_of(overlay).tenants)["secret"] == {"secretName": "slotwise-tenants"}
        assert volume_holding(pod, "/dev/shm")["emptyDir"]["medium"] == "Memory"
        assert "persistentVolumeClaim" in volume_holding(pod, "/cache/huggingface")
        assert pod["spec"]["enableServiceLinks"] is False


@each_overlay
def test_each_pod_finds_the_database_and_has_its_password(overlay):
    manifests = render(overlay, ("database",))
    server, service = manifests.one("StatefulSet")["spec"]["template"], manifests.one("Service")
    (rule,) = manifests.one("NetworkPolicy", "slotwise-postgres")["spec"]["ingress"]

    def source(pod, name):
        (variable,) = (variable for variable in container(pod)["env"] if variable["name"] == name)
        return variable["valueFrom"]

    assert service["spec"]["selector"] == server["metadata"]["labels"]
    for pod in manifests.pods:
        file = ROOT / "k8s/overlays" / overlay / "config.yaml"
        url = make_url(load_config(file=file, environ=environment(pod)).config.database)
        assert url.host == service["metadata"]["name"]
        assert url.username == url.database == environment(server)["POSTGRES_USER"]
        assert source(pod, "PGPASSWORD") == source(server, "POSTGRES_PASSWORD")
        assert selects(rule["from"][0]["podSelector"], pod["metadata"]["labels"])


def test_a_change_of_config_starts_no_second_cluster(tmp_path):
    generator = {"name": "slotwise-config", "behavior": "replace", "literals": ["config.yaml=slots: 4"]}
    changed = Manifests(write_overlay(tmp_path, "cpu", configMapGenerator=[generator]))

    assert changed.service["upgradeStrategy"] == {"type": "NewCluster"}
    assert changed.service == render("cpu").service
    assert changed.config_map["data"] != render("cpu").config_map["data"]


@each_overlay
def test_versions_are_those_installed(overlay):
    manifests = render(overlay)
    flavour = "cpu" if overlay == "cpu" else "cuda"

    assert Version(manifests.cluster["rayVersion"]).release[:2] == Version(version("ray")).release[:2]
    assert {container(pod)["image"] for pod in manifests.pods} == {
        f"slotwise:{version('slotwise')}-{flavour}"
    }


def test_only_the_api_is_open_to_all():
    manifests = render("cpu")
    policy = manifests.one("NetworkPolicy")["spec"]

    assert manifests.cluster["authOptions"] == {"mode": "token"}
    assert all(selects(policy["podSelector"], pod["metadata"]["labels"]) for pod in manifests.pods)
    assert [rule for rule in policy["ingress"] if "from" not in rule] == [{"ports": [{"port": 8000}]}]


def test_the_disruption_budget_covers_the_workers_alone():
    manifests = render("cpu")
    selector = manifests.one("PodDisruptionBudget")["spec"]["selector"]
    head, worker = (
        pod["metadata"]["labels"] | {"ray.io/node-type": kind}  # KubeRay adds this label
        for pod, kind in zip(manifests.pods, ("head", "worker"), strict=True)
    )

    assert selects(selector, worker)
    assert not selects(selector, head)


def test_prometheus_makes_one_target_of_all_the_pods(tmp_path):
    manifests = render("cpu", COMPONENTS)
    monitor, service = manifests.one("ServiceMonitor")["spec"], manifests.service["serveService"]
    (endpoint,) = monitor["endpoints"]
    assert selects(monitor["selector"], service["metadata"]["labels"])
    assert {"name": endpoint["port"], "port": 8000} in service["spec"]["ports"]

    # What discovery and the Prometheus Operator's own rules hand to ours.
    found = {
        "__meta_kubernetes_service_name": service["metadata"]["name"],
        "__meta_kubernetes_namespace": "ns",
    }
    pods = [
        {"targets": [f"127.0.0.{n}:8000"], "labels": found | {"pod": f"pod-{n}", "container": f"ray-{n}"}}
        for n in (1, 2, 3)
    ]
    rules = [
        {re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key): value for key, value in rule.items()}
        for rule in endpoint["relabelings"]
    ]
    # The Service's name resolves only in a cluster: note it, and scrape Prometheus' own port.
    rules += [
        {"source_labels": ["__address__"], "target_label": "instance"},
        {"target_label": "__address__", "replacement": "OWN_ADDRESS"},
    ]
    job = {"job_name": "slotwise", "static_configs": pods, "relabel_configs": rules}

    with prometheus(tmp_path, {"scrape_configs": [job]}) as server:
        targets = eventually(lambda: server.get("targets")["activeTargets"])

    assert [target["labels"] for target in targets] == [
        {"job": "slotwise", "instance": "slotwise.ns.svc:8000"}
    ]
