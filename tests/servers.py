"""Start and stop a real `slotwise serve`."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

SLOTWISE = (sys.executable, "-m", "serve_app.cli")
PATIENCE_S = 600  # only a fault takes this long, however slow the machine
# A server binds its port only after Ray has started. The kernel's ephemeral range would not do, since Ray
# takes ports from it meanwhile. Shuffled, so that two test runs on one machine choose different ones.
_ports = iter(random.SystemRandom().sample(range(20000, 30000), 1000))


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, what, timeout_s=PATIENCE_S, interval_s=0.25):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout_s} s for {what}")
        time.sleep(interval_s)
    return value


def replace_file(path, content):
    """Edit a watched file in one step. Written in place, it can be read while it is still empty."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.replace(path)


def under_pytest():
    """Benchmarks use this module too."""
    return "PYTEST_CURRENT_TEST" in os.environ


def require_loopback_only():
    """Tests start Ray only where nothing can reach it, and it can reach nothing."""
    if under_pytest() and [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.skip("starts Ray, so it needs a network namespace with only loopback, as `make test` gives")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def replica_processes(root, deployment):
    """The live replicas under the process `root` of a deployment: `ingress`, `ledger` or `model-NAME`."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = "".join(process.cmdline()[:1]).split()
            if title and title[0].startswith("ray::ServeReplica:") and f":{deployment}" in title[0]:
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


class Service:
    """A client of a running service. `key` is sent with every request of `client`."""

    def __init__(self, port, key=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_S, trust_env=False)

    def healthy(self):
        try:
            return self.client.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def metric(self, name, **labels):
        """The sum of the matching series, or None while /metrics does not answer."""
        response = self.client.get("/metrics")
        if response.status_code != 200:
            return None
        return sum(
            sample.value
            for family in text_string_to_metric_families(response.text)
            for sample in family.samples
            if sample.name == f"slotwise_{name}" and labels.items() <= sample.labels.items()
        )


class Server(Service):
    """`with Server(model, "--slots", 4) as server:` has waited until every model is up or has failed."""

    def __init__(self, *arguments, key=None, env=None, port=None, command=SLOTWISE, cwd=None):
        require_loopback_only()
        super().__init__(port or free_port(), key)
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, (*command, "serve", *arguments, "--port", self.port))],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"SLOTWISE_STATE_DIR": f"{self._folder.name}/state"} | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_until(
                lambda: "Serving " in self.log or self.process.poll() is not None, "the server to start"
            )
            assert self.process.poll() is None, self.log
            wait_until(self.healthy, "/health")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception):
        self.close()

    @property
    def log(self):
        """All that the command has written, to stdout and stderr."""
        return self._log.read_text(errors="replace")

    def usage_records(self):
        return [json.loads(line) for line in self.log.splitlines() if line.startswith('{"version"')]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self, deployment):
        return replica_processes(self.process.pid, deployment)

    def stop(self, number=signal.SIGINT):
        """Signal the process group, as a terminal does, and return the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)
        return self.process.wait(60)

    def close(self):
        self.client.close()
        try:
            self.stop()
        finally:
            self.process.kill()
            if under_pytest():
                print(self.log[-4000:])  # shown for a failed test
            self._folder.cleanup()
