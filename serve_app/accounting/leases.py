"""A tenant's `max_slots` across replicas: a request enters the engine once the ledger leases it slots."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import islice

from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, Overloaded, Share
from serve_app.accounting.reports import SlotDemand


@dataclass(eq=False, slots=True)
class Lease:
    tenant: str
    slots: int
    arrival: float  # Unix time, since the ledger orders requests across machines
    granted: asyncio.Future[None]


@dataclass(slots=True)
class _Line:
    limit: int
    held: int = 0
    waiting: list[Lease] = field(default_factory=list)


class Leases:
    """One replica's. Freed slots go back to the ledger, since another replica may have waited longer."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def request(self, share: Share, choices: int) -> Lease | None:
        """None if the tenant has no limit. Raises Overloaded."""
        if share.max_slots is None:
            return None
        line = self._lines.get(share.tenant) or _Line(share.max_slots)
        if len(line.waiting) >= MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        wanted = line.held + sum(each.slots for each in line.waiting) + min(choices, share.max_slots)
        # One within its limit should wait only for the ledger's word, so it has room that no backlog can
        # take. That is bounded too, since the tenant's slots may be in use on other replicas.
        room = 2 * MAX_WAITING if wanted <= share.max_slots else MAX_WAITING
        if sum(self.waiting().values()) >= room:
            raise Overloaded("replica")
        self._lines[share.tenant] = line
        line.limit = share.max_slots
        lease = Lease(share.tenant, choices, time.time(), asyncio.get_running_loop().create_future())
        line.waiting.append(lease)
        return lease

    def release(self, lease: Lease) -> None:
        line = self._lines[lease.tenant]
        if lease.granted.done():
            line.held -= lease.slots
        else:
            line.waiting.remove(lease)
        if not line.held and not line.waiting:
            del self._lines[lease.tenant]

    def waiting(self) -> dict[str, int]:
        return {tenant: len(line.waiting) for tenant, line in self._lines.items() if line.waiting}

    def demands(self) -> dict[str, SlotDemand]:
        return {
            tenant: SlotDemand(
                line.limit,
                line.held,
                tuple(
                    (each.arrival, min(each.slots, line.limit)) for each in islice(line.waiting, line.limit)
                ),
            )
            for tenant, line in self._lines.items()
        }

    def grant(self, allowed: dict[str, int], asked: dict[str, SlotDemand]) -> None:
        """Apply the ledger's answer to `asked`. What was released meanwhile is not lent out again."""
        for tenant, slots in allowed.items():
            if tenant in self._lines and tenant in asked:
                self._admit(self._lines[tenant], slots - asked[tenant].held)

    def grant_alone(self) -> None:
        """Without the ledger, each replica holds to the limit by itself."""
        for line in self._lines.values():
            self._admit(line, line.limit - line.held)

    @staticmethod
    def _admit(line: _Line, free: int) -> None:
        while line.waiting and (slots := min(line.waiting[0].slots, line.limit)) <= free:
            lease = line.waiting.pop(0)
            lease.slots = slots
            line.held += slots
            free -= slots
            lease.granted.set_result(None)
