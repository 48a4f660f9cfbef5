"""One Ray node, started and driven as KubeRay does it, from what the manifests say."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.ops.manifests import Manifests, container, environment

APPLICATIONS = "/api/serve/applications/"
# A pod has its cores to itself. This node may not, and Ray would take its slowness for failure.
PATIENCE = {
    "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "300",
    "RAY_raylet_start_wait_time_s": "90",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_niceness": "0",
}


class RayNode:
    def __init__(self, manifests: Manifests, process: subprocess.Popen, token: str, log: Path):
        self.process, self.log = process, log
        self._ports = {port["name"]: port["containerPort"] for port in container(manifests.pods[0])["ports"]}
        self.url = f"http://127.0.0.1:{self._ports['serve']}"
        self.dashboard_url = f"http://127.0.0.1:{self._ports['dashboard']}"
        self._headers = {"Authorization": f"Bearer {token}"}

    def wait_for(self, condition, timeout_s=600):
        deadline = time.monotonic() + timeout_s
        while True:
            with contextlib.suppress(httpx.TransportError):
                if value := condition():
                    return value
            assert self.process.poll() is None and time.monotonic() < deadline, self._logs()
            time.sleep(0.5)

    def _logs(self) -> str:
        files = [self.log, *self.log.parent.glob("session_2*/logs/raylet.err")]
        return "\n".join(file.read_text() for file in files)

    def passes(self, probe: dict) -> bool:
        """What the kubelet would find. It sends no token."""
        port, path = probe["httpGet"]["port"], probe["httpGet"]["path"]
        try:
            return httpx.get(f"http://127.0.0.1:{self._ports.get(port, port)}{path}", timeout=60).is_success
        except httpx.TransportError:
            return False

    def applications(self, method="GET", **options) -> httpx.Response:
        url = self.dashboard_url + APPLICATIONS
        return httpx.request(method, url, headers=self._headers, timeout=300, **options)

    def deployments(self) -> dict:
        return self.applications().json()["applications"]["slotwise"]["deployments"]

    def deploy(self, serve_config: str) -> dict:
        """The application's status, once it has settled."""
        response = self.applications("PUT", json=yaml.safe_load(serve_config))
        assert response.is_success, response.text

        def settled():
            (status,) = self.applications().json()["applications"].values()
            return status if status["status"] in ("RUNNING", "DEPLOY_FAILED") else None

        return self.wait_for(settled)


@contextlib.contextmanager
def ray_node(manifests: Manifests):
    """The head pod's node, given a worker's cores so that it can also hold a model."""
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        pytest.skip("opens the manifest's ports on every interface: run it in a network namespace of its own")
    token = secrets.token_hex(32)
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder, socket.socket() as closed_port:
        # Ray asks cloud metadata services at start. This proxy refuses the requests before they leave.
        closed_port.bind(("127.0.0.1", 0))
        variables = {
            **os.environ,
            **environment(manifests.pods[1]),  # a worker's, since this node also runs the model
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": manifests.cluster["authOptions"]["mode"],
            "RAY_AUTH_TOKEN": token,
            **PATIENCE,
            "http_proxy": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "no_proxy": "127.0.0.1,localhost",
        }
        parameters = manifests.head["rayStartParams"] | {
            "num-cpus": 1,
            "node-ip-address": "127.0.0.1",
            "dashboard-agent-listen-port": 52365,
            "metrics-export-port": 8080,
            "temp-dir": folder,
        }
        flags = " ".join(f"--{name}={value}" for name, value in parameters.items())
        log = Path(folder) / "start.log"
        with log.open("a") as output:
            process = subprocess.Popen(
                ["bash", "-c", "--", f"ulimit -n 65536; ray start --head --block {flags}"],
                env=variables,
                cwd=folder,
                stdout=output,
                stderr=output,
            )
        try:
            node = RayNode(manifests, process, token, log)
            node.wait_for(lambda: node.passes(container(manifests.pods[0])["readinessProbe"]))
            node.wait_for(lambda: node.applications().is_success)
            yield node
        finally:
            _end_tree(process)


def _end_tree(process: subprocess.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
