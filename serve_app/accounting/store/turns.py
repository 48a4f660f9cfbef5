"""Give tenants turns at the database, so that one's flood of requests cannot fill its queue."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection

T = TypeVar("T")


class _Transactions(Protocol):
    async def read(self, work: Callable[[Connection], T]) -> T: ...

    async def write(self, work: Callable[[Connection], T]) -> T: ...


class TenantTurns:
    """Runs one read and one write at a time, which leaves the other threads to budgets and keys.

    Only one event loop may use it.
    """

    def __init__(self, database: _Transactions) -> None:
        self._database, self._reads, self._writes = database, _RoundRobin(), _RoundRobin()

    async def read(self, tenant: str, work: Callable[[Connection], T]) -> T:
        async with self._reads.turn(tenant):
            return await self._database.read(work)

    async def write(self, tenant: str, work: Callable[[Connection], T]) -> T:
        async with self._writes.turn(tenant):
            return await self._database.write(work)


class _RoundRobin:
    """A lock whose queue holds at most one waiter of each tenant."""

    def __init__(self) -> None:
        self._shared = asyncio.Lock()
        self._own: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        async with self._own.setdefault(tenant, asyncio.Lock()), self._shared:
            yield
