"""The one place that knows every replica's state and every tenant's spending.

All of it is soft state. A restart zeroes counters and refills buckets, and reports bring back the rest.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, get_args

from model_runtime.request import StopReason
from serve_app.accounting.buckets import Buckets, Quota, RateDecision
from serve_app.accounting.reports import (
    IngressState,
    ReplicaOverview,
    ReplicaState,
    Report,
    ReportReply,
    SlotDemand,
)
from serve_app.observability import metrics
from serve_app.observability.exposition import Exposition
from serve_app.observability.metrics import Counts, Labels, Metric

SILENCE_S = 6.0  # after which a source counts as gone
_WARM_UP_S = 3.0
_REMEMBER_S = 3600.0  # for which a silent source's numbers are kept, in case it was only cut off
_FEW_TENANTS = 100  # up to which histograms, being large, also start at zero
_TENANT_REJECTIONS = ("invalid", "request_quota", "token_quota", "tenant_queue", "overloaded", "unavailable")


class LedgerClient(Protocol):
    """The ledger, near or far. Any exception means that it is down."""

    async def admit(self, tenant: str, quota: Quota) -> RateDecision: ...

    async def report(self, report: Report) -> ReportReply: ...

    async def overview(self) -> ReplicaOverview: ...

    async def metrics(self) -> bytes: ...


@dataclass(slots=True)
class _Source:
    heard: float = 0.0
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
        self._exposition = Exposition()

    async def admit(self, tenant: str, quota: Quota) -> RateDecision:
        return self._buckets[tenant].admit(quota, self._clock())

    async def admit_all(self, admissions: list[tuple[str, Quota]]) -> list[RateDecision]:
        return [await self.admit(tenant, quota) for tenant, quota in admissions]

    async def report(self, report: Report) -> ReportReply:
        now = self._clock()
        if report.source not in self._sources:
            self._sources = {
                name: old for name, old in self._sources.items() if now - old.heard < _REMEMBER_S
            }
        source = self._sources.setdefault(report.source, _Source())
        if report.increments.number > source.increments_number:
            source.increments_number = report.increments.number
            self._counts.merge(report.increments.counts)
            for tenant, tokens in report.increments.charges.items():
                self._buckets[tenant].charge(tokens, now)
        if report.number > source.report_number:
            source.heard, source.report_number = now, report.number
            source.state, source.demands = report.state, report.demands
            source.slots = {tenant: self._grant(source, tenant) for tenant in report.demands}
            if isinstance(report.state, IngressState) and report.state.tenants_by_model is not None:
                self._start_series(report.state.tenants_by_model)
                for tenant, quota in report.state.quotas.items():
                    self._buckets[tenant].set_quota(quota, now)
        return ReportReply(self._id, source.slots)

    async def overview(self) -> ReplicaOverview:
        return ReplicaOverview(self._replicas(), self._clock() - self._started >= _WARM_UP_S)

    async def metrics(self) -> bytes:
        return await self._exposition.render(self._counts.series | self._gauges().series)

    def _live(self) -> list[_Source]:
        since = self._clock() - SILENCE_S
        return [source for source in self._sources.values() if source.state and source.heard > since]

    def _replicas(self) -> tuple[ReplicaState, ...]:
        return tuple(source.state for source in self._live() if isinstance(source.state, ReplicaState))

    def _grant(self, asking: _Source, tenant: str) -> int:
        """How many slots `asking` may hold. Free ones go to the oldest requests, wherever those wait."""
        demand = asking.demands[tenant]
        line = [(arrival, slots, True) for arrival, slots in demand.waiting]
        free = demand.limit - demand.held
        for other in self._live():
            if other is not asking and tenant in other.demands:
                free -= other.slots[tenant]
                granted = other.slots[tenant] - other.demands[tenant].held
                for arrival, slots in other.demands[tenant].waiting:
                    granted -= slots
                    if granted < 0:
                        line.append((arrival, slots, False))
        allowed = demand.held
        for _, slots, own in sorted(line):
            free -= slots
            if free < 0:
                break
            allowed += slots if own else 0
        return allowed

    def _start_series(self, tenants_by_model: dict[str, tuple[str, ...]]) -> None:
        """`increase()` misses the first count of a series that did not exist at zero."""
        self._tenants_by_model = tenants_by_model
        touch = self._counts.touch
        few = sum(map(len, tenants_by_model.values())) <= _FEW_TENANTS
        endings: list[tuple[Metric, Labels]] = [
            *((metrics.REQUESTS, (reason,)) for reason in get_args(StopReason)),
            *((metrics.REJECTED, (reason,)) for reason in _TENANT_REJECTIONS),
            *((metrics.TOKENS, (kind,)) for kind in ("prompt", "cached", "output")),
            (metrics.SHIFTS, ()),
            (metrics.SHIFT_LOOPS, ()),
            *((metric, ()) for metric in metrics.METRICS if metric.kind == "histogram" and few),
        ]
        touch(metrics.REJECTED, ("", "", "unauthorized"))
        for model, tenants in tenants_by_model.items():
            for metric in (metrics.PREEMPTIONS, metrics.FAILOVERS, metrics.SAMPLER_FAULTS):
                touch(metric, (model,))
            for tenant in tenants:
                for metric, ending in endings:
                    touch(metric, (model, tenant, *ending))

    def _gauges(self) -> Counts:
        gauges = Counts()

        def add(metric: Metric, labels: Labels, amount: float = 0) -> None:
            gauges.touch(metric, labels)[0] += amount

        ingresses = [source.state for source in self._live() if isinstance(source.state, IngressState)]
        add(metrics.FILE_OK, (), all(ingress.tenants_file_ok for ingress in ingresses))
        for model, tenants in self._tenants_by_model.items():
            add(metrics.REPLICAS, (model,))
            for tenant in tenants:
                add(metrics.WAITING, (model, tenant))
                add(metrics.TENANT_SLOTS, (model, tenant))
        for state in self._replicas():
            model, replica = state.model, (state.model, state.replica)
            add(metrics.REPLICAS, (model,), 1)
            add(metrics.STEP_AGE, replica, state.step_age_s)
            for tenant, requests in state.waiting.items():
                add(metrics.WAITING, (model, tenant), requests)
            if not state.num_slots:
                continue
            add(metrics.SLOTS, (*replica, "idle"), state.num_slots - state.busy_slots)
            for phase in ("prefill", "decode"):
                add(metrics.SLOTS, (*replica, phase), sum(slot.state == phase for slot in state.slots))
            for slot in state.slots:
                add(metrics.TENANT_SLOTS, (model, slot.tenant), 1)
            add(metrics.KV_BLOCKS, (*replica, "free"), state.free_blocks)
            add(metrics.KV_BLOCKS, (*replica, "cached"), state.cached_blocks)
            add(metrics.KV_BLOCKS, (*replica, "used"), state.used_blocks)
        return gauges
