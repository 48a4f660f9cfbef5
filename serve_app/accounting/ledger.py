"""The one place that knows every replica's state and every tenant's spending.

A restart zeroes the counters. `SavedBuckets` brings back the buckets, and reports bring back the rest.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from serve_app.accounting import series
from serve_app.accounting.buckets import Buckets, Level, Quota, RateDecision
from serve_app.accounting.reports import (
    IngressState,
    ReplicaOverview,
    ReplicaState,
    Report,
    ReportReply,
    SlotDemand,
)
from serve_app.observability.exposition import Exposition
from serve_app.observability.metrics import CONFIG_OK, LEDGER_METRICS, Counts

SILENCE_S = 6.0  # after which a source counts as gone
_WARM_UP_S = 3.0  # by when every live source has reported to a new ledger
_REMEMBER_S = 3600.0  # how long a silent source's report numbers are kept, in case it returns


class LedgerClient(Protocol):
    """The ledger, in this process or behind a Ray handle. Any exception means that it is down."""

    async def admit(self, tenant: str, quota: Quota) -> RateDecision: ...

    async def spent_tokens(self, accounts: list[str]) -> list[float]: ...

    async def report(self, report: Report) -> ReportReply: ...

    async def overview(self) -> ReplicaOverview: ...

    async def metrics(self) -> bytes: ...


@dataclass(slots=True)
class _Source:
    """What one replica or ingress last reported."""

    seen_at: float = 0.0
    report_number: int = 0
    increments_number: int = 0
    state: ReplicaState | IngressState | None = None
    demands: dict[str, SlotDemand] = field(default_factory=dict)
    slots: dict[str, int] = field(default_factory=dict)  # held or granted, by tenant


class Ledger:
    """To be used from one event loop."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._id = secrets.token_hex(8)
        self._started = clock()
        self._buckets: defaultdict[str, Buckets] = defaultdict(Buckets)
        self._sources: dict[str, _Source] = {}
        self._tenants_by_model: dict[str, tuple[str, ...]] = {}
        self._counts = Counts()
        self._config_problems: tuple[str, ...] = ()
        self._exposition = Exposition(LEDGER_METRICS)
        self.changed_accounts: set[str] = set()  # whose buckets have been filled since they were saved

    async def admit(self, tenant: str, quota: Quota) -> RateDecision:
        self.changed_accounts.add(tenant)
        return self._buckets[tenant].admit(quota, self._clock())

    async def admit_all(self, admissions: list[tuple[str, Quota]]) -> list[RateDecision]:
        return [await self.admit(tenant, quota) for tenant, quota in admissions]

    async def spent_tokens(self, accounts: list[str]) -> list[float]:
        return [self._buckets[account].spent_tokens(self._clock()) for account in accounts]

    async def report(self, report: Report) -> ReportReply:
        now = self._clock()
        if report.source not in self._sources:
            self._sources = {
                name: old for name, old in self._sources.items() if now - old.seen_at < _REMEMBER_S
            }
        source = self._sources.setdefault(report.source, _Source())
        if report.increments.number > source.increments_number:
            source.increments_number = report.increments.number
            self._counts.merge(report.increments.counts)
            for tenant, tokens in report.increments.charges.items():
                self._buckets[tenant].charge(tokens, now)
                self.changed_accounts.add(tenant)
        if report.number > source.report_number:
            source.seen_at, source.report_number = now, report.number
            source.state, source.demands = report.state, report.demands
            source.slots = {tenant: self._grant(source, tenant) for tenant in report.demands}
            if isinstance(report.state, IngressState) and report.state.tenants_by_model is not None:
                self._tenants_by_model = report.state.tenants_by_model
                series.start_at_zero(self._counts, self._tenants_by_model)
                for tenant, quota in report.state.quotas.items():
                    self._buckets[tenant].set_quota(quota, now)
        return ReportReply(self._id, source.slots)

    async def overview(self) -> ReplicaOverview:
        return ReplicaOverview(
            self._replicas(), self._clock() - self._started >= _WARM_UP_S, self._config_problems
        )

    async def set_config_problems(self, problems: Iterable[str]) -> None:
        self._config_problems = tuple(problems)

    async def metrics(self) -> bytes:
        ingresses = [source.state for source in self._live() if isinstance(source.state, IngressState)]
        gauges = series.gauges(self._replicas(), ingresses, self._tenants_by_model)
        gauges.touch(CONFIG_OK, ())[0] = not self._config_problems
        return await self._exposition.render(self._counts.series | gauges.series)

    def levels(self, accounts: Iterable[str]) -> dict[str, Level]:
        """The levels of those accounts that have a rate limit."""
        levels = {account: self._buckets[account].level(self._clock()) for account in accounts}
        return {account: level for account, level in levels.items() if level.quota != Quota()}

    def restore(self, account: str, level: Level, age_s: float) -> None:
        self._buckets[account].restore(level, age_s, self._clock())

    def _live(self) -> list[_Source]:
        since = self._clock() - SILENCE_S
        return [source for source in self._sources.values() if source.state and source.seen_at > since]

    def _replicas(self) -> tuple[ReplicaState, ...]:
        return tuple(source.state for source in self._live() if isinstance(source.state, ReplicaState))

    def _grant(self, asking: _Source, tenant: str) -> int:
        """How many slots `asking` may hold. Free ones go to the oldest requests, wherever those wait."""
        demand = asking.demands[tenant]
        queue = [(arrival, slots, True) for arrival, slots in demand.waiting]
        free = demand.limit - demand.held
        for other in self._live():
            if other is not asking and tenant in other.demands:
                free -= other.slots[tenant]
                granted = other.slots[tenant] - other.demands[tenant].held
                for arrival, slots in other.demands[tenant].waiting:
                    granted -= slots
                    if granted < 0:
                        queue.append((arrival, slots, False))
        allowed = demand.held
        for _, slots, own in sorted(queue):
            free -= slots
            if free < 0:
                break
            allowed += slots if own else 0
        return allowed
