"""What the driver and the deployments agree on. It imports nothing of Ray."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from model_runtime.options import StartError
from serve_app.config.yaml_files import FileError

APPLICATION = "slotwise"
INGRESS = "ingress"
LEDGER = "ledger"

# Read by Ray Serve in each of our processes.
REPLICA_ENVIRONMENT = {
    # Our code never blocks the event loop, so a chunk need not cross threads on either side.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Ray skips a replica that answers its probe late. At the default of 0.1 s, busy ones lose their chats.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    # A whole response with log probabilities, or a batch of embeddings, exceeds the default of 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**30),
}


@dataclass(frozen=True, slots=True)
class DeployTarget:
    """Where the application runs."""

    has_gpus: bool
    console: Path | None = None  # the socket of the CLI that embeds Ray

    @property
    def embedded(self) -> bool:
        return self.console is not None


@contextlib.contextmanager
def start_errors_as_one_line() -> Iterator[None]:
    """Ray reports a failed start as the text of a traceback, in which `start_failure` finds this line."""
    try:
        yield
    except (StartError, FileError, OSError) as error:
        raise StartError(str(error).splitlines()[0]) from None
    except MemoryError:
        raise StartError("there is too little memory to load it") from None


def start_failure(status_message: str) -> str:
    """The cause, from Ray Serve's message about a deployment that could not start."""
    lines = [line.strip() for line in status_message.splitlines() if line.strip()]
    marker = f"{StartError.__name__}: "
    if ours := [line.split(marker, 1)[1] for line in lines if marker in line]:
        return ours[-1]
    if "died" in status_message and "Traceback" not in status_message:
        return "its process died while loading, most likely for lack of memory"
    return lines[-1] if lines else "Ray gave no reason"


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. Raises StartError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen()
        except OSError:
            listener.close()
            raise
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(f"port {port} on {host} is in use; choose another with --port") from None
        raise StartError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener
