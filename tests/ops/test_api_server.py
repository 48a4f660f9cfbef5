"""The manifests against a real Kubernetes API server, which has no nodes and so runs no pod."""

import os
import subprocess

import yaml

from tests.ops.manifests import COMPONENTS, OVERLAYS, container, render, write_overlay
from tests.ops.programs import SEARCH_PATH, program
from tests.resources import ROOT, shared

APPLY = "kubectl apply --validate=strict --warnings-as-errors"


def with_api_server(script: str, folder) -> subprocess.CompletedProcess:
    for name in ("etcd", "kube-apiserver", "kubectl"):
        program(name)
    for _ in range(3):
        result = subprocess.run(
            [shared("tools/with-kube-api"), "sh", "-ec", script],
            cwd=folder,
            env={**os.environ, "PATH": SEARCH_PATH},
            capture_output=True,
            text=True,
            timeout=600,
        )
        # Before the script starts, `kubectl wait` fails if it meets a CRD that has no status yet.
        if result.stdout or ".status.conditions accessor error" not in result.stderr:
            break
    return result


def as_pods(templates) -> str:
    """Inside a custom resource a pod is only checked for its shape; by itself it gets every check."""
    return yaml.safe_dump_all(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}, "spec": template["spec"]}
        for template in templates
    )


def test_overlays_and_components_apply_and_their_pods_are_admitted(tmp_path):
    plain = [ROOT / "k8s/overlays" / overlay for overlay in OVERLAYS]
    full = [write_overlay(tmp_path / overlay, overlay, COMPONENTS) for overlay in OVERLAYS]
    pods = [pod for overlay in OVERLAYS for pod in render(overlay).pods + render(overlay, COMPONENTS).pods]
    (tmp_path / "pods.yaml").write_text(as_pods(pods))
    (root_pod,) = yaml.safe_load_all(as_pods(pods[:1]))
    container(root_pod)["securityContext"]["runAsUser"] = 0
    (tmp_path / "root.yaml").write_text(as_pods([root_pod]))
    create = "kubectl create --namespace slotwise --dry-run=server --validate=strict --warnings-as-errors"
    script = [
        *(f"{APPLY} -k '{folder}'" for folder in plain + full),
        # From here on a StatefulSet whose pods would be refused draws a warning.
        "kubectl label namespace slotwise pod-security.kubernetes.io/warn=restricted",
        "kubectl delete --namespace slotwise statefulset slotwise-valkey slotwise-postgres",
        f"{APPLY} -k '{full[0]}'",
        "kubectl create --namespace slotwise serviceaccount default",
        f"{create} -f pods.yaml",
        f"! {create} -f root.yaml",
    ]

    result = with_api_server("\n".join(script), tmp_path)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "rayservice.ray.io/slotwise created" in result.stdout
    for kind in ("servicemonitor", "prometheusrule"):
        assert f"{kind}.monitoring.coreos.com/slotwise created" in result.stdout
    assert result.stdout.count("created (server dry run)") == len(pods)
    assert 'violates PodSecurity "restricted' in result.stderr
