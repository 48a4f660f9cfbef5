"""A private, single-node Ray that lives as long as this process."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import psutil

from model_runtime.errors import StartError
from serve_app.cluster.embedded.ray_internals import LOOPBACK, EmbeddedNode
from serve_app.cluster.settings import REPLICA_ENVIRONMENT

_MAX_TEMP_PATH = 24  # Ray's socket paths add 80 bytes, and the limit is 107

EMBEDDED_ENVIRONMENT = {
    **REPLICA_ENVIRONMENT,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system: bind to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working folder
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.05",  # until the server is up; `deploy_embedded` then slows it
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60",
}


class EmbeddedRay:
    def __init__(self, folder: Path, workers: int) -> None:
        """Start Ray with `workers` processes warming up, and connect. Call it on the main thread."""
        os.environ.update(EMBEDDED_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
        for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_RUNTIME_ENV_HOOK"):
            os.environ.pop(name, None)
        # gRPC would send loopback calls through the user's proxy; downloads still use it.
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = "*" if bypassed == "*" else ",".join(filter(None, (bypassed, LOOPBACK)))

        self._node = EmbeddedNode(folder, workers)
        self._node.connect()
        # Connecting starts the workers, so the other cores have work during this import.
        import_module("serve_app.cluster.embedded.preload")

    def check(self) -> None:
        """Raise StartError if a process of Ray's own has ended, since nothing would restart it."""
        for name in self._node.dead_processes():
            raise StartError(f"Ray's {name} has died; --verbose keeps its logs")


@contextlib.contextmanager
def private_folder(workers: set[int], *, keep: bool) -> Iterator[Path]:
    """A folder for Ray's sockets and logs. Leaving the context kills every descendant of this process.

    It also kills the processes whose ids are in `workers` by then: a dead raylet's are no descendants.
    """
    parent = tempfile.gettempdir()
    too_long = len(parent) + len("/slotwise-12345678") > _MAX_TEMP_PATH
    folder = Path(tempfile.mkdtemp(prefix="slotwise-", dir="/tmp" if too_long else parent))
    try:
        yield folder
    finally:
        _end_processes(workers)
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _end_processes(workers: set[int]) -> None:
    """Kill Ray outright: it holds nothing that must be saved, and its orderly shutdown takes far longer."""
    processes: list[psutil.Process] = []
    # Suspend them all first, or a parent could start a new child while the others are being killed.
    while found := [child for child in psutil.Process().children(recursive=True) if child not in processes]:
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        processes += found
    for pid in workers - {process.pid for process in processes}:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
