"""Names and settings that the CLI, the driver and the deployments share. It does not import Ray."""

import errno
import re
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from model_runtime.errors import StartError
from serve_app.config.server import ModelConfig

APPLICATION = "slotwise"
INGRESS = "ingress"
LEDGER = "ledger"

# Read by Ray Serve in each of our processes.
REPLICA_ENVIRONMENT = {
    # Our code never blocks the event loop, so a chunk need not cross threads on either side.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Ray skips a replica that answers its probe late. At the default of 0.1 s, chats would leave a busy one.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    # A whole response with log probabilities, or a batch of embeddings, exceeds the default of 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**30),
}

# For Ray's proxies on a cluster. Behind HAProxy it is an ingress's own process that reads it.
PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.cluster.proxy.middleware"}


@dataclass(frozen=True, slots=True)
class DeployTarget:
    """Where the application runs."""

    has_gpus: bool
    console: Path | None = None  # the socket of the CLI that embeds Ray
    watch: Callable[..., None] | None = None  # a `ConfigWatch`, for the ledger's process to run

    @property
    def embedded(self) -> bool:
        return self.console is not None


def deployment_name(model: ModelConfig) -> str:
    """A name that is safe in Ray's file and actor names. A checksum keeps altered names distinct."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "-", model.name)[:80]
    return f"model-{plain}" if plain == model.name else f"model-{plain}-{zlib.crc32(model.name.encode()):08x}"


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Raises StartError."""
    try:
        with socket.socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
        ) as new:
            new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            new.bind((host, port))
            new.listen()
            return new.dup()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(f"port {port} on {host} is in use; choose another with --port") from None
        raise StartError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
