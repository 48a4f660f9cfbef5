"""Whose turn it is: weighted fair shares, by a virtual token counter."""

import heapq
import itertools
from collections import OrderedDict
from operator import attrgetter

from model_runtime.engine.sequence import Sequence
from model_runtime.request import Share
from model_runtime.status import TenantWork

OUTPUT_TOKEN_COST = 2  # a prompt token costs 1
# A tenant without a slot may be served this far ahead of its share, so that a light user never queues.
OVERDRAFT = 256
# Where slots cannot be divided by weight they are taken in turns, of at least this much service.
TURN = 256


class Tenant:
    def __init__(self, share: Share) -> None:
        self.share = share
        self.counter = 0.0  # service received, over its weight
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # in the order in which they got their slots
        self.ticket: int | None = None  # of its live entry in `FairQueue._without_slot`
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.shifts = 0

    @property
    def rank(self) -> float:
        """The lowest goes first."""
        return self.counter if self.running else self.counter - OVERDRAFT / self.share.weight

    @property
    def prompt_rank(self) -> float:
        """Likewise for prompt work, where the overdraft lasts until a first request has been read."""
        return self.counter if len(self.running) > 1 else self.counter - OVERDRAFT / self.share.weight

    @property
    def wants_slot(self) -> bool:
        limit = self.share.max_slots
        return bool(self.waiting) and (limit is None or len(self.running) < limit)

    def slot_share(self, more: int = 0) -> float:
        return (len(self.running) + more) / self.share.weight

    def work(self) -> TenantWork:
        return TenantWork(self.prompt_tokens, self.cached_tokens, self.output_tokens, self.shifts)


class FairQueue:
    """Every tenant's waiting and running sequences. No call's cost depends on how many are waiting."""

    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}
        self._with_slot: dict[Tenant, None] = {}
        # A heap of (rank, ticket, tenant). A tenant's counter stands still while it holds no slot.
        self._without_slot: list[tuple[float, int, Tenant]] = []
        self._tickets = itertools.count()
        self._floor = 0.0  # where a tenant starts when it begins to wait; it never falls
        self._highest_counter = 0.0

    def tenant(self, share: Share) -> Tenant:
        """The latest request's weight and limit are those in force."""
        tenant = self.tenants.get(share.tenant)
        if tenant is None:
            tenant = self.tenants[share.tenant] = Tenant(share)
        elif tenant.share != share:
            was_waiting, tenant.share = tenant.wants_slot, share
            self._refile(tenant, was_waiting)
        return tenant

    def charge(self, sequence: Sequence, cost: int) -> None:
        tenant = sequence.tenant
        sequence.served_in_slot += cost
        tenant.counter += cost / tenant.share.weight
        if tenant.counter > self._highest_counter:
            self._highest_counter = tenant.counter

    def enqueue(self, sequence: Sequence, *, front: bool) -> None:
        """Make a sequence wait, be it new or one that loses its slot."""
        tenant = sequence.tenant
        was_waiting = tenant.wants_slot
        tenant.running.pop(sequence, None)
        tenant.waiting[sequence] = None
        tenant.waiting.move_to_end(sequence, last=not front)
        self._refile(tenant, was_waiting)

    def grant(self, sequence: Sequence) -> None:
        tenant = sequence.tenant
        del tenant.waiting[sequence]
        tenant.running[sequence] = None
        sequence.served_in_slot = 0
        self._refile(tenant, was_waiting=True)

    def remove(self, sequence: Sequence) -> None:
        tenant = sequence.tenant
        was_waiting = tenant.wants_slot
        tenant.waiting.pop(sequence, None)
        tenant.running.pop(sequence, None)
        self._refile(tenant, was_waiting)

    def first_in_line(self, but: Tenant | None = None) -> Tenant | None:
        """The tenant that should get the next slot."""
        heap = self._without_slot
        while heap and heap[0][1] != heap[0][2].ticket:
            heapq.heappop(heap)
        candidates = [tenant for tenant in self._with_slot if tenant.wants_slot and tenant is not but]
        if heap:
            candidates.append(heap[0][2])
        return min(candidates, key=attrgetter("rank"), default=None)

    def must_yield_to(self, claimant: Tenant, *, loses_blocks: bool) -> Sequence | None:
        """The running sequence, if any, that should give way to the tenant which is first in line."""
        rank, share = claimant.rank, claimant.slot_share()
        richer = [
            other for other in self._with_slot if other.slot_share() > share and self._standing(other) >= rank
        ]
        if not richer:
            return None
        holder = max(richer, key=lambda tenant: (tenant.slot_share(), tenant.counter))
        candidates = [sequence for sequence in holder.running if not sequence.replaying]
        evens_out = holder.slot_share(-1) >= claimant.slot_share(+1)
        is_shut_out = not claimant.running and (
            len(holder.running) > 1 or len(holder.waiting) >= len(claimant.waiting)
        )
        if candidates and (evens_out or is_shut_out):
            return candidates[-1]
        if self._standing(holder) >= claimant.counter:
            for sequence in candidates:
                # A turn that ends in a replay must serve more than the replay will cost.
                replay_cost = len(sequence.tokens) if loses_blocks else 0
                if sequence.served_in_slot >= TURN + replay_cost:
                    return sequence
        return None

    def _standing(self, holder: Tenant) -> float:
        """The counter with which it would wait. Having had all that it asked for, it has earned no credit."""
        return max(holder.counter, self._floor)

    def _refile(self, tenant: Tenant, was_waiting: bool) -> None:
        if tenant.wants_slot and not was_waiting:
            # Idleness earns no credit: join the others that wait. If none does, nobody is owed anything.
            first = self.first_in_line(but=tenant)
            self._floor = max(self._floor, first.rank if first else self._highest_counter)
            tenant.counter = max(tenant.counter, self._floor)
        if tenant.running:
            self._with_slot[tenant] = None
        else:
            self._with_slot.pop(tenant, None)
        if tenant.running or not tenant.wants_slot:
            tenant.ticket = None
        elif tenant.ticket is None:
            tenant.ticket = next(self._tickets)
            heapq.heappush(self._without_slot, (tenant.rank, tenant.ticket, tenant))
