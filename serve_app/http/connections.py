"""Limits on connections: uvicorn has no time-outs but that between two requests."""

import contextlib
import resource
import time
from collections import Counter
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve_app.http.edge import CONNECTION

KEEP_ALIVE_S = 90  # as Ray's proxy; longer than clients and load balancers keep an idle connection
MAX_HEAD_BYTES = 32 * 1024
MAX_HEADERS = 256
MAX_PIPELINED = 16
# The parser calls Python for each chunk of a body, so after this many they must have this mean size.
FREE_CHUNKS, LEAST_CHUNK_BYTES = 4096, 64

_DISCARD_BYTES_PER_S = 64 * 2**20  # of all refused bodies together
_OTHER_FILES = 256  # for Ray, the database, uploads and child processes


def allow_open_files(count: int) -> None:
    """Raise this process's limit to fit that many connections, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(count + _OTHER_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Connections:
    """The open connections. At the cap, a new one replaces the oldest that serves no request with a key."""

    def __init__(self, max_connections: int, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._max_connections = max_connections
        # Dicts as ordered sets, oldest first. Each connection is in one of these three.
        self._keyless: dict[Connection, None] = {}
        self._idle: dict[Connection, None] = {}  # its last request had a key
        self._busy: dict[Connection, str] = {}
        self._busy_by_tenant: Counter[str] = Counter()
        self._discard_turn = 0.0

    @property
    def cap(self) -> int:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if files == resource.RLIM_INFINITY:
            return self._max_connections
        return min(self._max_connections, max(files - _OTHER_FILES, files // 2))

    @property
    def num_free(self) -> int:
        return self.cap - len(self._keyless) - len(self._idle) - len(self._busy)

    def add(self, connection: "Connection") -> None:
        if self.num_free > 0 or self.drop_unused():
            self._keyless[connection] = None
        else:
            connection.drop()

    def drop_unused(self, if_more_than: int = 0) -> bool:
        """Drop the oldest of the larger group, so that neither kind can crowd out the other."""
        larger = max(self._keyless, self._idle, key=len)
        if len(larger) <= if_more_than:
            return False
        next(iter(larger)).drop()
        return True

    def claim(self, connection: "Connection", tenant: str) -> bool:
        """A tenant's requests may take three times as many connections as all requests leave free."""
        if self._busy_by_tenant[tenant] >= 3 * (self.cap - len(self._busy) - 1):
            return False
        if connection in self._keyless or connection in self._idle:  # else it has closed meanwhile
            self.remove(connection)
            self._busy[connection] = tenant
            self._busy_by_tenant[tenant] += 1
        return True

    def rest(self, connection: "Connection") -> None:
        if connection in self._busy:
            self.remove(connection)
            self._idle[connection] = None

    def remove(self, connection: "Connection") -> None:
        self._keyless.pop(connection, None)
        self._idle.pop(connection, None)
        if connection in self._busy:
            self._busy_by_tenant[self._busy.pop(connection)] -= 1

    def discard_wait_s(self, num_bytes: int) -> float:
        """How long a connection must pause after that much of a body which nobody reads."""
        now = time.monotonic()
        self._discard_turn = max(now, self._discard_turn) + num_bytes / _DISCARD_BYTES_PER_S
        return self._discard_turn - now

    def drop_overdue(self, now: float) -> None:
        for connection in (*self._keyless, *self._idle, *self._busy):
            if connection.is_overdue(now):
                connection.drop()


class Connection(HttpToolsProtocol):
    """The parser calls the `on_` methods, and answers 400 if one of them raises."""

    def __init__(self, all_connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = all_connections
        self._head_due: float | None = time.monotonic() + all_connections.timeout_s
        self._head_bytes = self._chunks = self._body_bytes = 0
        self._in_body = False
        self._unsent_bytes, self._sent_at = 0, time.monotonic()

    def claim(self, tenant: str) -> bool:
        """Keep this connection until its response ends. False if the tenant has too many."""
        return self._all.claim(self, tenant)

    def drop(self) -> None:
        self._all.remove(self)
        self.transport.abort()

    def is_overdue(self, now: float) -> bool:
        """Whether the client is late with its next request's headers, or has stopped reading."""
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if not before or self._unsent_bytes < before:
            self._sent_at = now
        if self._unsent_bytes:
            return now - self._sent_at > self._all.timeout_s
        return self._head_due is not None and now > self._head_due

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)  # until the parser finds them to be something else
        # The rest of a refused body is read, since most clients see the refusal only once they have sent it.
        discarding = self._in_body and self.cycle.response_complete
        super().data_received(data)
        if discarding and self._in_body and not self.transport.is_closing():
            self.flow.pause_reading()
            self.loop.call_later(self._all.discard_wait_s(len(data)), self._resume_reading)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES // 1024} KiB.")

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        if self.pipeline or (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            self.drop()  # it would land within another response
        else:
            super().send_400_response(msg)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        super().on_message_begin()
        cast(dict[str, Any], self.scope)[CONNECTION] = self
        self._chunks = self._body_bytes = 0
        if self._head_due is not None:
            self._head_due = min(self._head_due, time.monotonic() + self._all.timeout_s)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEAD_BYTES:
            raise ValueError("the headers are too long")
        self._head_due, self._head_bytes = None, 0
        super().on_headers_complete()
        self._in_body = True

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._chunks += 1
        self._body_bytes += len(body)
        if (self._chunks - FREE_CHUNKS) * LEAST_CHUNK_BYTES > self._body_bytes:
            raise ValueError("too many small chunks")
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._all.rest(self)
        if not self.pipeline:
            self._head_due = time.monotonic() + KEEP_ALIVE_S
        super().on_response_complete()
