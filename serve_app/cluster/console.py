"""Log lines and progress, from the deployments to the terminal.

Embedded Ray runs no log monitor, which polls files ten times a second. Deployments write JSON lines
to a Unix socket of the CLI instead. On a cluster they write to stderr, which Ray collects.
"""

import contextlib
import json
import logging
import os
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from serve_app.config.server import ServerConfig
from serve_app.observability.logs import configure_logging

logger = logging.getLogger(__name__)

READY = "ready"  # the activity that ends a model's progress
_PROGRESS_INTERVAL_S = 0.1
_MAX_BACKLOG_BYTES = 8 * 1024**2


class Display(Protocol):
    def line(self, text: str) -> None: ...

    def progress(self, model: str, activity: str, done: int, total: int) -> None: ...


class Console:
    """The sender, in a deployment. It never blocks, so a stuck terminal cannot stop the model."""

    def __init__(self, address: Path | None, config: ServerConfig) -> None:
        """Send this process's log to the socket at `address`, or else to the real stderr."""
        self._socket = socket.socket(socket.AF_UNIX) if address else None
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._last_progress = ("", 0.0)
        if self._socket:
            self._socket.connect(str(address))
            self._socket.setblocking(False)
            self._send("process", os.getpid())
        # Ray Serve may have turned `sys.stderr` into a buffered log of its own.
        stream = self if address else sys.__stderr__
        level, handler = logging.DEBUG if config.verbose else logging.INFO, logging.StreamHandler(stream)
        configure_logging(level, handler, as_json=config.log_format == "json", file=config.log_file)

    def write(self, text: str) -> int:
        self._send("line", text.rstrip("\n"))
        return len(text)

    def progress(self, model: str, activity: str, done: int, total: int) -> None:
        last_activity, last_time = self._last_progress
        too_soon = time.monotonic() - last_time < _PROGRESS_INTERVAL_S
        if too_soon and activity == last_activity and done != total:
            return
        self._last_progress = (activity, time.monotonic())
        if self._socket:
            self._send("progress", model, activity, done, total)
        elif activity not in (last_activity, READY):
            logger.info("%s: %s", model, activity)

    def _send(self, *event: object) -> None:
        assert self._socket
        with self._lock, contextlib.suppress(OSError):  # the socket is full, or the CLI has gone
            if len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += json.dumps(event).encode() + b"\n"
            del self._backlog[: self._socket.send(self._backlog)]


@contextlib.contextmanager
def listen(address: Path, display: Display, senders: set[int]) -> Iterator[None]:
    """In the CLI: show on `display` what the deployments send to `address`.

    `senders` is kept filled with the ids of the processes that are connected.
    """

    class Reader(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with contextlib.ExitStack() as connected:
                for line in self.rfile:
                    if not line.endswith(b"\n"):  # its writer died
                        break
                    kind, *values = json.loads(line)
                    if kind == "process":
                        senders.add(values[0])
                        connected.callback(senders.discard, values[0])
                    else:
                        (display.line if kind == "line" else display.progress)(*values)

    with socketserver.ThreadingUnixStreamServer(str(address), Reader) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
        yield
