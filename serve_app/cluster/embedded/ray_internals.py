"""Every private name and undocumented behaviour of Ray that Slotwise relies on.

tests/cluster/test_ray_internals.py checks each assumption; run it first when upgrading Ray.
Ray reads its settings when it is imported, so this module imports it only inside functions.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 80 * 1024**2  # about Ray's minimum; requests travel by gRPC, not through the store
# A raylet exits if one of its agents does. This stand-in only waits for the raylet's pipe to close.
_IDLE_AGENT = """sh -c 'trap "" INT TERM HUP; exec cat'"""

# Serve says why a deployment has not started only in a message, which these phrases classify.
WAITS_FOR_NODE = "to be scheduled"
REPLICA_FAILED = "failed to start"
PROCESS_DIED = "died"
# A call whose connection breaks before the replica has accepted it can raise a RuntimeError that begins so.
CALL_BROKE = "Unexpected error ("

# A single node needs few of the messages that keep a cluster in step, and the model needs the cores.
SYSTEM_CONFIG = {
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
    "preload_python_modules": ["serve_app.cluster.embedded.preload"],
}


class EmbeddedNode:
    """The head of a single-node cluster, with `workers` processes warming up."""

    def __init__(self, folder: Path, workers: int) -> None:
        # Ray starts a worker for each CPU that it is told of; no deployment here reserves any.
        system_config = SYSTEM_CONFIG | {"worker_maximum_startup_concurrency": workers}
        self._node = start_node(folder, num_cpus=workers, _system_config=system_config)
        self._folder = folder

    def connect(self) -> None:
        import ray

        ray.init(
            self._node.gcs_address,
            namespace="serve",
            log_to_driver=False,
            logging_level="ERROR",
            _node_ip_address=LOOPBACK,
            _temp_dir=str(self._folder),
        )

    def dead_processes(self) -> list[str]:
        return [name for name, _ in self._node.dead_processes()]


def start_node(folder: Path, *, runtime_environments: bool = False, **parameters: object) -> Any:
    """Start a node as `ray.init` does, without the dashboard, the two monitors and the raylet's agents."""
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    raylet = import_module("ray._raylet")
    start_process = services.start_ray_process
    idle_agents = ["--dashboard_agent_command"]
    port_names = ["METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"]
    if not runtime_environments:  # their agent delays the first worker, and outlives a killed Ray by a minute
        idle_agents.append("--runtime_env_agent_command")
        port_names.append("RUNTIME_ENV_AGENT")

    def start_with_idle_agents(command: list[str], *arguments: object, **options: object) -> Any:
        command = [word for word in command if word.split("=")[0] not in idle_agents]
        command += [f"{flag}={_IDLE_AGENT}" for flag in idle_agents]
        return start_process(command, *arguments, **options)

    class BareNode(Node):  # type: ignore[misc]
        def start_api_server(self, **options: object) -> None:
            """Start nothing: even with the dashboard and statistics off, it would ask for cloud metadata."""

        def start_raylet(self, *arguments: object, **options: object) -> None:
            # The raylet waits for each agent to announce its port. A minimal install announces -1.
            for name in port_names:
                raylet.persist_port(
                    self._session_dir, self._node_id, getattr(raylet, f"{name}_PORT_NAME"), -1
                )
            with (
                _replaced(services, "start_ray_process", start_with_idle_agents),
                _replaced(utils, "get_dashboard_dependency_error", ImportError),  # it imports the dashboard
            ):
                super().start_raylet(*arguments, **options)

    settings = RayParams(
        node_ip_address=LOOPBACK,
        resources={"TPU": 0},  # detecting these would ask Google's metadata server
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        no_monitor=True,
        include_log_monitor=False,
        **parameters,
    )
    # `spawn_reaper` has the system end Ray when this process dies, however it dies.
    return BareNode(settings, head=settings.gcs_address is None, shutdown_at_exit=False, spawn_reaper=True)


@contextlib.contextmanager
def _replaced(module: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)


def serve_http_address() -> tuple[str, int] | None:
    """The host and port of the connected cluster's HTTP proxy, or None if Serve is not running there."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def set_control_loop_interval(seconds: float) -> None:
    """Change the pause between the rounds of Serve's controller, which has no setting for it once it runs."""
    from ray.serve.context import _get_global_client

    def set_interval(_: object) -> None:
        for name in "controller", "deployment_state":  # the second paces its health checks by it
            vars(import_module(f"ray.serve._private.{name}"))["CONTROL_LOOP_INTERVAL_S"] = seconds

    _get_global_client()._controller.__ray_call__.remote(set_interval)


@dataclass(frozen=True)
class Running:
    """A deployment as Serve's controller has it."""

    version: str
    user_config: dict[str, str]
    max_replicas_per_node: int | None


def running_deployment(name: str, application: str) -> Running:
    from ray.serve.context import _get_global_client

    info, _ = _get_global_client().get_deployment_info(name, application)
    settings = info.deployment_config.user_config or {}
    return Running(info.version, settings, info.replica_config.max_replicas_per_node or None)


def with_version(deployment: Any, version: str) -> Any:
    """Serve replaces the replicas of a deployment whose version changes. By default each is new."""
    return deployment.options(version=version, _internal=True)


def grpc_method(handle: Any, name: str, *, stream: bool = False) -> Any:
    """A handle that calls by gRPC and plain pickle, at a fraction of the cost of Ray's object store."""
    return handle.options(
        method_name=name,
        stream=stream,
        _by_reference=False,
        request_serialization="pickle",
        response_serialization="pickle",
    )


class RoutingHooks:
    """Tells a `RequestRouter` when a call waits for a replica, when it is sent, and when a probe fails.

    Ray's public hook runs only once the replica has accepted the call, which a frozen replica never does.
    """

    def on_waiting(self) -> None:
        raise NotImplementedError

    def on_sending(self, replica: Any) -> None:
        raise NotImplementedError

    def on_probe_failed(self, replica: Any) -> None:
        raise NotImplementedError

    async def _probe_queue_lens(self, *args: Any, **kwargs: Any) -> Any:
        answers = await super()._probe_queue_lens(*args, **kwargs)  # type: ignore[misc]
        for replica, queue_length in answers:
            if queue_length is None:
                self.on_probe_failed(replica)
        return answers

    async def _choose_replica_for_request(self, *args: Any, **kwargs: Any) -> Any:
        self.on_waiting()
        replica = await super()._choose_replica_for_request(*args, **kwargs)  # type: ignore[misc]
        self.on_sending(replica)
        return replica
