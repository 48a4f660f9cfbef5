"""A Ray cluster on loopback, one process for each node: `python -m tests.cluster.nodes FOLDER [HEAD]`."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.resources import ROOT
from tests.servers import free_port, is_alive, replica_processes, require_loopback_only, wait_until


class Cluster:
    """Each node has one CPU, so two model replicas lie on different nodes."""

    def __init__(self, environment):
        require_loopback_only()
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # socket paths must be short
        self.environment = os.environ | environment
        self.environment |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
            # The nodes share an address, and the tests use only the head's proxy.
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(free_port()),
            "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
            "RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
        }
        self.nodes = []
        self.address = None

    def add_node(self):
        command = [sys.executable, "-m", __name__, self.folder, *filter(None, [self.address])]
        node = subprocess.Popen(command, env=self.environment, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        self.nodes.append(node)
        with node.stdout:
            self.address = node.stdout.readline().strip()
        assert self.address

    def replicas(self, deployment, nodes=None):
        running = (node for node in nodes or self.nodes if node.poll() is None)
        return [replica for node in running for replica in replica_processes(node.pid, deployment)]

    def worker_logs(self):
        return [path.read_text() for path in (self.folder / "session_latest" / "logs").glob("worker-*.err")]

    def kill(self, node):
        processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
        for process in processes:
            if is_alive(process):
                process.kill()
        node.wait()
        wait_until(lambda: not any(map(is_alive, processes)), "a node to end")

    def close(self):
        for node in reversed(self.nodes):
            if node.poll() is None:
                self.kill(node)
        shutil.rmtree(self.folder, ignore_errors=True)


if __name__ == "__main__":
    from serve_app.cluster.embedded.ray_internals import start_node

    parent = os.getppid()
    head = sys.argv[2] if sys.argv[2:] else None
    node = start_node(Path(sys.argv[1]), runtime_environments=True, num_cpus=1, gcs_address=head)
    print(node.gcs_address, flush=True)
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)
