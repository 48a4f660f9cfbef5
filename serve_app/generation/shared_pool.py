"""An amount of something, such as bytes or threads, that tenants share and none can use up."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass

from model_runtime.errors import Overloaded


@dataclass(slots=True)
class Holding:
    """A part of a pool. As a context manager, it is given back at the end."""

    pool: "SharedPool"
    tenant: str
    amount: int

    def resize(self, amount: int) -> None:
        """Never waits: a tenant that grows past its share pays by waiting for its next holding."""
        change, self.amount = amount - self.amount, amount
        self.pool.add(self.tenant, change)

    def release(self) -> None:
        self.resize(0)

    def __enter__(self) -> "Holding":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class SharedPool:
    """A tenant may hold as much as it leaves free. So one gets half, two get a third each, and so on.

    This is the dynamic threshold by which network switches share their buffers. Use it from one event loop.
    """

    def __init__(
        self,
        capacity: int,
        *,
        max_per_tenant: int | None = None,
        max_waiting: int | None = None,
        max_wait_s: float | None = None,
    ) -> None:
        self.capacity = capacity
        self.held: Counter[str] = Counter()
        self._max_per_tenant, self._max_waiting, self._max_wait_s = max_per_tenant, max_waiting, max_wait_s
        self._free = capacity
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[Holding]]]] = {}

    async def take(self, tenant: str, amount: int) -> Holding:
        """Wait until `amount` fits. Raises Overloaded if too many of the tenant's wait, or after too long."""
        if self._fits(tenant, amount):
            return self._grant(tenant, amount)
        if self._max_waiting is not None and len(self._waiting.get(tenant, ())) >= self._max_waiting:
            raise Overloaded("tenant")
        try:
            async with asyncio.timeout(self._max_wait_s):
                return await self._wait(tenant, amount)
        except TimeoutError:
            raise Overloaded("tenant" if self.held[tenant] else "replica") from None

    async def _wait(self, tenant: str, amount: int) -> Holding:
        granted: asyncio.Future[Holding] = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(tenant, deque())
        queue.append((amount, granted))
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                granted.result().release()
            elif (amount, granted) in queue:
                queue.remove((amount, granted))
                self._wake()
            raise

    def add(self, tenant: str, change: int) -> None:
        """Only for `Holding`."""
        before = self.held[tenant]
        self.held[tenant] = after = before + change
        if not after:
            del self.held[tenant]
        # What a tenant holds beyond this is a passing excess, for which the others must not wait.
        most = self.capacity * 5 // 8
        self._free -= min(after, most) - min(before, most)
        if change < 0 and self._waiting:
            self._wake()

    def _fits(self, tenant: str, amount: int) -> bool:
        held = self.held[tenant]
        if self._max_per_tenant and held + amount > self._max_per_tenant:
            return False
        amount = min(amount, self.capacity // 4)  # or a larger one could never be had
        return held + amount <= self._free - amount

    def _grant(self, tenant: str, amount: int) -> Holding:
        self.add(tenant, amount)
        return Holding(self, tenant, amount)

    def _wake(self) -> None:
        for tenant in sorted(self._waiting, key=self.held.__getitem__):
            queue = self._waiting[tenant]
            while queue and (queue[0][1].cancelled() or self._fits(tenant, queue[0][0])):
                amount, granted = queue.popleft()
                if not granted.cancelled():
                    granted.set_result(self._grant(tenant, amount))
            if not queue:
                del self._waiting[tenant]
