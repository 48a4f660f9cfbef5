"""A tenant's `max_slots` across replicas: a request enters the engine once the ledger leases it slots."""

import asyncio
import time
from bisect import insort
from dataclasses import dataclass, field
from itertools import islice

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, Share
from serve_app.accounting.reports import SlotDemand


@dataclass(eq=False, slots=True)
class Lease:
    tenant: str
    slots: int
    arrival: float  # Unix time, since the ledger orders requests across machines
    granted: asyncio.Future[None]
    priority: int  # lower first, among the requests that wait on this replica


@dataclass(slots=True)
class _TenantQueue:
    limit: int
    held: int = 0
    waiting: list[Lease] = field(default_factory=list)


class Leases:
    """One replica's leases. Freed slots return to the ledger, since another replica may be next in line."""

    def __init__(self) -> None:
        self._queues: dict[str, _TenantQueue] = {}

    def request(self, share: Share, choices: int, priority: int = 0) -> Lease | None:
        """Queue a request for slots. Returns None if the tenant has no limit. Raises Overloaded."""
        if share.max_slots is None:
            return None
        queue = self._queues.get(share.tenant) or _TenantQueue(share.max_slots)
        if len(queue.waiting) >= MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        wanted = queue.held + sum(each.slots for each in queue.waiting) + min(choices, share.max_slots)
        # A request within its tenant's limit gets extra room, so that other tenants' backlogs cannot shut it
        # out. That room is bounded too, since the tenant's slots may be in use on other replicas.
        room = 2 * MAX_WAITING if wanted <= share.max_slots else MAX_WAITING
        if sum(self.waiting().values()) >= room:
            raise Overloaded("replica")
        self._queues[share.tenant] = queue
        queue.limit = share.max_slots
        lease = Lease(
            share.tenant, choices, time.time(), asyncio.get_running_loop().create_future(), priority
        )
        insort(queue.waiting, lease, key=lambda each: each.priority)
        return lease

    def release(self, lease: Lease) -> None:
        queue = self._queues[lease.tenant]
        if lease.granted.done():
            queue.held -= lease.slots
        else:
            queue.waiting.remove(lease)
        if not queue.held and not queue.waiting:
            del self._queues[lease.tenant]

    def waiting(self) -> dict[str, int]:
        return {tenant: len(queue.waiting) for tenant, queue in self._queues.items() if queue.waiting}

    def demands(self) -> dict[str, SlotDemand]:
        return {
            tenant: SlotDemand(
                queue.limit,
                queue.held,
                tuple(
                    (each.arrival, min(each.slots, queue.limit))
                    for each in islice(queue.waiting, queue.limit)
                ),
            )
            for tenant, queue in self._queues.items()
        }

    def grant(self, allowed: dict[str, int], asked: dict[str, SlotDemand]) -> None:
        """Apply the ledger's answer to `asked`. Slots released since then wait for the next answer."""
        for tenant, slots in allowed.items():
            if tenant in self._queues and tenant in asked:
                self._admit(self._queues[tenant], slots - asked[tenant].held)

    def grant_locally(self) -> None:
        """While the ledger is down, apply each limit to this replica alone."""
        for queue in self._queues.values():
            self._admit(queue, queue.limit - queue.held)

    @staticmethod
    def _admit(queue: _TenantQueue, free: int) -> None:
        while queue.waiting and (slots := min(queue.waiting[0].slots, queue.limit)) <= free:
            lease = queue.waiting.pop(0)
            lease.slots = slots
            queue.held += slots
            free -= slots
            lease.granted.set_result(None)
