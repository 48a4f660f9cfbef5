"""The HTTP server of embedded mode: uvicorn, with our own acceptor and limits on connections."""

import contextlib
import socket
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette

from serve_app.config.server import ServerConfig
from serve_app.http.acceptor import Acceptor
from serve_app.http.connections import KEEP_ALIVE_S, Connection, Connections
from serve_app.http.context import AppState


class HttpServer(uvicorn.Server):
    def __init__(self, app: Starlette, config: ServerConfig, **options: Any) -> None:
        """`options` are uvicorn's."""
        self.connections = Connections(config.max_connections, config.client_timeout)
        self._shared: AppState = app.state.shared
        self._acceptors: list[Acceptor] = []
        super().__init__(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                access_log=False,
                log_config=None,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_S,
                **options,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        protocol = partial(
            Connection,
            self.connections,
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        self._acceptors = [Acceptor(each, self._shared, self.connections, protocol) for each in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        await super().shutdown([])

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self.connections.drop_overdue(time.monotonic())
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # leave the signal handlers of Ray's worker process in place
