"""Weighted fair queueing: the tenant that has been served the fewest tokens for its weight goes next."""

import heapq
import itertools
from dataclasses import astuple
from operator import add, attrgetter
from typing import NamedTuple

from model_runtime.engine.sequence import Sequence, Tenant
from model_runtime.request import Share
from model_runtime.status import TenantWork

OUTPUT_TOKEN_COST = 2  # a prompt token costs 1
# When slots cannot be divided by weight, tenants take turns. A turn lasts for at least this much cost.
MIN_TURN_COST = 256


class FairQueue:
    """One tier's waiting and running sequences. No call's cost depends on how many are waiting."""

    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}
        self._with_slot: dict[Tenant, None] = {}
        # A heap of (rank, entry id, tenant). Ranks stay valid, since only a tenant with a slot is charged.
        self._without_slot: list[tuple[float, int, Tenant]] = []
        self._entry_ids = itertools.count()
        self._floor = 0.0  # a tenant's counter is raised to this when it begins to wait; it never falls
        self._highest_counter = 0.0

    @property
    def has_sequences(self) -> bool:
        return bool(self._with_slot) or self.next_tenant() is not None

    def tenant(self, share: Share) -> Tenant:
        """Find or create the tenant, and update its weight and slot limit to those of `share`."""
        tenant = self.tenants.get(share.tenant)
        if tenant is None:
            tenant = self.tenants[share.tenant] = Tenant(share)
        elif tenant.share != share:
            was_waiting, tenant.share = tenant.wants_slot, share
            self._reindex(tenant, was_waiting)
        return tenant

    def charge(self, sequence: Sequence, cost: float) -> None:
        tenant = sequence.tenant
        sequence.turn_cost += cost
        tenant.counter += cost / tenant.share.weight
        if tenant.counter > self._highest_counter:
            self._highest_counter = tenant.counter

    def enqueue(self, sequence: Sequence, *, front: bool) -> None:
        """Queue a sequence that is new or has lost its slot."""
        tenant = sequence.tenant
        was_waiting = tenant.wants_slot
        tenant.running.pop(sequence, None)
        tenant.waiting.add(sequence, front=front)
        self._reindex(tenant, was_waiting)

    def grant(self, sequence: Sequence) -> None:
        tenant = sequence.tenant
        tenant.waiting.discard(sequence)
        tenant.running[sequence] = None
        sequence.turn_cost = 0
        self._reindex(tenant, was_waiting=True)

    def remove(self, sequence: Sequence) -> None:
        tenant = sequence.tenant
        was_waiting = tenant.wants_slot
        tenant.waiting.discard(sequence)
        tenant.running.pop(sequence, None)
        self._reindex(tenant, was_waiting)

    def next_tenant(self, exclude: Tenant | None = None) -> Tenant | None:
        """The tenant that should get the next slot."""
        heap = self._without_slot
        while heap and heap[0][1] != heap[0][2].heap_entry:
            heapq.heappop(heap)
        candidates = [tenant for tenant in self._with_slot if tenant.wants_slot and tenant is not exclude]
        if heap:
            candidates.append(heap[0][2])
        return min(candidates, key=attrgetter("rank"), default=None)

    def choose_victim(self, claimant: Tenant, *, loses_blocks: bool) -> Sequence | None:
        """The running sequence, if any, that should be paused so that `claimant` gets a slot."""
        if victim := self._victim_over_share(claimant, loses_blocks=loses_blocks):
            return victim
        own = _most_urgent_first(claimant)
        return own[-1] if own and own[-1].priority > claimant.waiting.first().priority else None

    def least_urgent(self) -> Sequence | None:
        """The last in line of the tenant with the most slots for its weight, even if it is recomputing."""
        if not self._with_slot:
            return None
        holder = max(self._with_slot, key=lambda tenant: (tenant.slot_share(), tenant.counter))
        return max(reversed(holder.running), key=attrgetter("priority"))

    def _victim_over_share(self, claimant: Tenant, *, loses_blocks: bool) -> Sequence | None:
        rank, share = claimant.rank, claimant.slot_share()
        over_share = [
            other
            for other in self._with_slot
            if other.slot_share() > share and self._effective_counter(other) >= rank
        ]
        if not over_share:
            return None
        holder = max(over_share, key=lambda tenant: (tenant.slot_share(), tenant.counter))
        candidates = _most_urgent_first(holder)
        evens_out = holder.slot_share(-1) >= claimant.slot_share(+1)
        is_shut_out = not claimant.running and (
            len(holder.running) > 1 or len(holder.waiting) >= len(claimant.waiting)
        )
        if candidates and (evens_out or is_shut_out):
            return candidates[-1]
        if self._effective_counter(holder) >= claimant.counter:
            for sequence in [each for each in candidates if each.priority == candidates[-1].priority]:
                # If it will lose its blocks, its turn must also outweigh the cost of recomputing them.
                recompute_cost = len(sequence.tokens) if loses_blocks else 0
                if sequence.turn_cost >= MIN_TURN_COST + recompute_cost:
                    return sequence
        return None

    def _effective_counter(self, holder: Tenant) -> float:
        """The counter that a running tenant would have if it began to wait now."""
        return max(holder.counter, self._floor)

    def _reindex(self, tenant: Tenant, was_waiting: bool) -> None:
        if tenant.wants_slot and not was_waiting:
            # A tenant must not save up credit while idle. So it starts level with the next waiting tenant,
            # or with the most served one if no other waits.
            first = self.next_tenant(exclude=tenant)
            self._floor = max(self._floor, first.rank if first else self._highest_counter)
            tenant.counter = max(tenant.counter, self._floor)
        if tenant.running:
            self._with_slot[tenant] = None
        else:
            self._with_slot.pop(tenant, None)
        if tenant.running or not tenant.wants_slot:
            tenant.heap_entry = None
        elif tenant.heap_entry is None:
            tenant.heap_entry = next(self._entry_ids)
            heapq.heappush(self._without_slot, (tenant.rank, tenant.heap_entry, tenant))


class Queues(NamedTuple):
    """The two tiers, which are shared out apart. A sequence's queue is `queues[sequence.flex]`."""

    interactive: FairQueue
    flex: FairQueue

    def work(self) -> dict[str, TenantWork]:
        """Each tenant's totals over both tiers. Any thread may call it."""
        totals = {name: tenant.work() for name, tenant in self.interactive.tenants.copy().items()}
        for name, tenant in self.flex.tenants.copy().items():
            totals[name] = TenantWork(
                *map(add, astuple(tenant.work()), astuple(totals.get(name, TenantWork())))
            )
        return totals


def _most_urgent_first(tenant: Tenant) -> list[Sequence]:
    """The tenant's sequences that may be paused, by priority and then by age."""
    return sorted((each for each in tenant.running if not each.recomputing), key=attrgetter("priority"))
