"""A private, single-node Ray that lives as long as this process.

Ray reads its settings when it is imported, so this module imports it only once they are in place.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from model_runtime.options import StartError
from serve_app.cluster.settings import REPLICA_ENVIRONMENT

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 80 * 1024**2  # about Ray's minimum; requests travel by gRPC, not through the store
_MAX_TEMP_PATH = 24  # Ray's socket paths add 80 bytes, and the limit is 107
# A raylet must have its agents, and dies with them. This one does nothing, and ends with the raylet's pipe.
_IDLE_AGENT = """sh -c 'trap "" INT TERM HUP; exec cat'"""

_ENVIRONMENT = {
    **REPLICA_ENVIRONMENT,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system: bind to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working folder
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60",
}

# One node needs little of the chatter that keeps a cluster in step, and the model needs the cores.
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "debug_dump_period_milliseconds": 0,
    "memory_monitor_refresh_ms": 0,  # it would kill the replica whose pool fills the memory given to it
    "worker_niceness": 0,  # Ray's default of 15 would yield the cores to any other program
    "raylet_report_resources_period_milliseconds": 1000,
    "raylet_check_gc_period_milliseconds": 5000,
    "gcs_pull_resource_loads_period_milliseconds": 10000,
    "report_worker_backlog_interval_ms": 5000,
    "kill_idle_workers_interval_ms": 2000,
    "local_fs_monitor_interval_ms": 10000,
    "object_manager_timer_freq_ms": 1000,
    "health_check_period_ms": 30000,
    "preload_python_modules": ["ray.serve._private.replica", "serve_app.config.server"],
}


class EmbeddedRay:
    def __init__(self, folder: Path, workers: int) -> None:
        """Start Ray with `workers` processes warming up, and connect. Call it on the main thread."""
        os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
        for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_RUNTIME_ENV_HOOK"):
            os.environ.pop(name, None)
        # gRPC would send loopback calls through the user's proxy; downloads still use it.
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = "*" if bypassed == "*" else ",".join(filter(None, (bypassed, _LOOPBACK)))

        import ray

        # Ray starts a worker for each CPU that it is told of; no deployment here reserves any.
        system_config = _SYSTEM_CONFIG | {"worker_maximum_startup_concurrency": workers}
        self._node = start_node(folder, num_cpus=workers, _system_config=system_config)
        serve_import = threading.Thread(target=import_module, args=("ray.serve",), daemon=True)
        serve_import.start()
        ray.init(
            self._node.gcs_address,
            namespace="serve",
            log_to_driver=False,
            logging_level="ERROR",
            _node_ip_address=_LOOPBACK,
            _temp_dir=str(folder),
        )
        serve_import.join()

    def check(self) -> None:
        """Raise StartError if a process of Ray's own has ended, since nothing would restart it."""
        for name, _ in self._node.dead_processes():
            raise StartError(f"Ray's {name} has died; --verbose keeps its logs")


def start_node(folder: Path, *, runtime_environments: bool = False, **parameters: object) -> Any:
    """A node as `ray.init` starts it, less the dashboard, the two monitors and the raylet's agents."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    raylet = import_module("ray._raylet")
    start_process = services.start_ray_process
    idle_agents = ["--dashboard_agent_command"]
    # The raylet waits for its agents' ports; -1 is how a minimal install says that it has none.
    ports = dict.fromkeys(("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"), -1)
    if not runtime_environments:  # their agent delays the first worker, and outlives a killed Ray by a minute
        idle_agents.append("--runtime_env_agent_command")
        ports["RUNTIME_ENV_AGENT"] = -1

    def start_with_idle_agents(command: list[str], *arguments: object, **options: object) -> Any:
        command = [word for word in command if word.split("=")[0] not in idle_agents]
        return start_process(
            [*command, *(f"{flag}={_IDLE_AGENT}" for flag in idle_agents)], *arguments, **options
        )

    class BareNode(Node):  # type: ignore[misc]
        def start_api_server(self, **options: object) -> None:
            """Even with the dashboard and statistics off, this process asks for cloud metadata."""

        def start_raylet(self, *arguments: object, **options: object) -> None:
            for name, port in ports.items():
                raylet.persist_port(
                    self._session_dir, self._node_id, getattr(raylet, f"{name}_PORT_NAME"), port
                )
            with (
                mock.patch.object(services, "start_ray_process", start_with_idle_agents),
                mock.patch("ray._private.utils.get_dashboard_dependency_error"),  # it imports the dashboard
            ):
                super().start_raylet(*arguments, **options)

    settings = RayParams(
        node_ip_address=_LOOPBACK,
        resources={"TPU": 0},  # detecting these asks Google's metadata server
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        no_monitor=True,
        include_log_monitor=False,
        **parameters,
    )
    # `spawn_reaper` has the system end Ray when this process dies, however it dies.
    return BareNode(settings, head=settings.gcs_address is None, shutdown_at_exit=False, spawn_reaper=True)


@contextlib.contextmanager
def private_folder(*, keep: bool) -> Iterator[Path]:
    """For Ray's sockets and logs. On leaving, every descendant of this process is ended first."""
    parent = tempfile.gettempdir()
    too_long = len(parent) + len("/slotwise-12345678") > _MAX_TEMP_PATH
    folder = Path(tempfile.mkdtemp(prefix="slotwise-", dir="/tmp" if too_long else parent))
    try:
        yield folder
    finally:
        _end_descendants()
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


def _end_descendants() -> None:
    """Ray holds nothing that must be saved, and its own orderly shutdown takes far longer."""
    processes: list[psutil.Process] = []
    # Frozen first: a parent would replace the children that die before it, or start one unseen.
    while found := [child for child in psutil.Process().children(recursive=True) if child not in processes]:
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        processes += found
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
