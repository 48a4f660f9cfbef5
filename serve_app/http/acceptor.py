"""Accepts connections as fast as they come, and hands them to the HTTP server tenant by tenant.

An event loop accepts one connection in each of its rounds. If one tenant connects faster than that, the
kernel's queue fills, and everybody waits in it. Accepting takes a tenth of the time that setting up a
connection does, so here the queue is emptied at once, and each tenant gets a queue of its own.
"""

import asyncio
import contextlib
import re
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from serve_app.generation.host_time import KEYLESS, MAX_PAUSE_S
from serve_app.http.connections import MAX_HEAD_BYTES, Connections
from serve_app.http.context import AppState
from serve_app.http.encoding import encode_json
from serve_app.http.errors import too_many_open_requests
from serve_app.tenants.access import RequestDenied

_BACKLOG = 2048
_AT_ONCE = 64  # accepted in one round, and allowed to wait beyond the cap
_RETRY_S = 0.02
_KEY_HEADERS = re.compile(r"\r\n(authorization|x-api-key|api-key):([^\r]*)(?=\r\n)", re.IGNORECASE)
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_REFUSAL_BODY = encode_json(too_many_open_requests().payload)
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"retry-after: 1\r\ncontent-length: %d\r\n\r\n%b" % (len(_REFUSAL_BODY), _REFUSAL_BODY)
)


class _Accepted(NamedTuple):
    socket: socket.socket
    at: float


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        app: AppState,
        connections: Connections,
        protocol: Callable[[], asyncio.Protocol],
    ) -> None:
        self._listener, self._app, self._connections, self._protocol = listener, app, connections, protocol
        self._loop = asyncio.get_running_loop()
        self._queues: dict[str, deque[_Accepted]] = {}  # by tenant, in the order of their turns
        self._num_queued = 0
        self._starting: set[asyncio.Task[None]] = set()
        self._next_turn: asyncio.Handle | None = None
        self._resuming: asyncio.Handle | None = None
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Linux: hold a connection back until its key has come
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        listener.listen(_BACKLOG)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for handle in filter(None, (self._next_turn, self._resuming)):
            handle.cancel()
        while self._queues:
            self._take(next(iter(self._queues))).socket.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_AT_ONCE):
            try:
                new, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError:  # out of open files
                self._loop.remove_reader(self._listener.fileno())
                self._resuming = self._loop.call_later(_RETRY_S, self._listen)
                break
            new.setblocking(False)
            self._queues.setdefault(self._tenant_of(new), deque()).append(_Accepted(new, time.monotonic()))
            self._num_queued += 1
            if self._num_queued > self._connections.num_free + _AT_ONCE:
                self._make_room()
        self._give_turn()

    def _tenant_of(self, new: socket.socket) -> str:
        with contextlib.suppress(OSError, RequestDenied):
            head = new.recv(MAX_HEAD_BYTES, socket.MSG_PEEK).partition(b"\r\n\r\n")[0].decode("latin-1")
            headers = {name.lower(): value for name, value in _KEY_HEADERS.findall(f"{head}\r\n")}
            return self._app.access_control.authenticate(headers).tenant
        return KEYLESS

    def _make_room(self) -> None:
        """The largest group gives way: the longest queue, or open connections that serve no request."""
        tenant = max(self._queues, key=lambda tenant: len(self._queues[tenant]))
        if self._connections.drop_unused(if_more_than=len(self._queues[tenant])):
            return
        with self._take(tenant).socket as oldest, contextlib.suppress(OSError):
            if tenant != KEYLESS and not _has_hung_up(oldest):
                self._app.monitor.record_rejection(None, tenant, "tenant_queue")
                oldest.recv(2**17)  # closing with bytes unread would discard the answer
                oldest.send(_REFUSAL)

    def _give_turn(self) -> None:
        """Start one connection in each round of the loop."""
        if self._next_turn:
            self._next_turn.cancel()
        now = time.monotonic()
        tenant = next((tenant for tenant in self._queues if self._is_due(tenant, now)), None)
        if tenant is None:
            self._next_turn = self._loop.call_later(_RETRY_S, self._give_turn) if self._queues else None
            return
        accepted = self._take(tenant)
        if tenant in self._queues:
            self._queues[tenant] = self._queues.pop(tenant)
        # A client that only closed its sending side, and has not had to wait, may still get its answer.
        if now - accepted.at > _RETRY_S and _has_hung_up(accepted.socket):
            accepted.socket.close()
        else:
            task = self._loop.create_task(self._start(accepted.socket))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
        self._next_turn = self._loop.call_soon(self._give_turn) if self._queues else None

    def _is_due(self, tenant: str, now: float) -> bool:
        """A tenant that is over its share of the ingress waits. Health probes, which have no key, do not."""
        waited_s = now - self._queues[tenant][0].at
        return tenant == KEYLESS or waited_s >= MAX_PAUSE_S or not self._app.workers.host_time.wait_s(tenant)

    def _take(self, tenant: str) -> _Accepted:
        accepted = self._queues[tenant].popleft()
        self._num_queued -= 1
        if not self._queues[tenant]:
            del self._queues[tenant]
        return accepted

    async def _start(self, new: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, new)
        except OSError:  # reset meanwhile
            new.close()


def _has_hung_up(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, _HUNG_UP)
    return bool(poll.poll(0))
