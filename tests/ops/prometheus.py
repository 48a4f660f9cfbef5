"""A real Prometheus on loopback."""

import contextlib
import subprocess

import httpx
import yaml

from tests.local_server import eventually
from tests.ops.programs import program
from tests.resources import ROOT
from tests.servers import free_port

RULES = ROOT / "deploy/prometheus/rules.yaml"
DASHBOARDS = sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))


class Prometheus:
    def __init__(self, url: str):
        self._client = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def ready(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self._client.get("/-/ready").is_success
        return False

    def get(self, path: str, **parameters):
        answer = self._client.get(f"/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def values(self, query: str) -> list[float]:
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(folder, config: dict):
    """OWN_ADDRESS in the config stands for the address that this Prometheus listens on."""
    address = f"127.0.0.1:{free_port()}"
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config).replace("OWN_ADDRESS", address))
    log = folder / "prometheus.log"
    with log.open("w") as output:
        command = [program("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address={address}"]
        process = subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder, stderr=output)
    try:
        server = Prometheus(f"http://{address}")
        eventually(lambda: process.poll() is not None or server.ready())
        assert process.poll() is None, log.read_text()
        yield server
    finally:
        process.kill()
        process.wait()
