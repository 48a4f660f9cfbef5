"""The metric series that the ledger derives from the tenants and from each source's latest state."""

from collections.abc import Iterable
from typing import get_args

from model_runtime.request import StopReason
from model_runtime.status import CacheTier
from serve_app.accounting.reports import IngressState, ReplicaState
from serve_app.observability import metrics
from serve_app.observability.metrics import Counts, Labels, Metric

TenantsByModel = dict[str, tuple[str, ...]]

_FEW_TENANTS = 100  # up to which histograms, being large, also start at zero
_TENANT_REJECTIONS = (
    "invalid",
    "request_quota",
    "token_quota",
    "tenant_queue",
    "overloaded",
    "unavailable",
    "budget",
)


def start_at_zero(counts: Counts, tenants_by_model: TenantsByModel) -> None:
    """Create each tenant's series, since Prometheus' `increase()` misses the first count of a new one."""
    few = sum(map(len, tenants_by_model.values())) <= _FEW_TENANTS
    per_tenant: list[tuple[Metric, Labels]] = [
        *((metrics.REQUESTS, (reason,)) for reason in get_args(StopReason)),
        *((metrics.REJECTED, (reason,)) for reason in _TENANT_REJECTIONS),
        *((metrics.TOKENS, (kind,)) for kind in ("prompt", "cached", "output")),
        (metrics.COST, ()),
        (metrics.DEVICE_SECONDS, ()),
        (metrics.SHIFTS, ()),
        (metrics.SHIFT_LOOPS, ()),
        *((metric, ()) for metric in metrics.METRICS if metric.kind == "histogram" and few),
    ]
    counts.touch(metrics.REJECTED, ("", "", "unauthorized"))
    for destination in get_args(metrics.Destination):
        counts.touch(metrics.USAGE_WRITE_FAILURES, (destination,))
    for model, tenants in tenants_by_model.items():
        for metric in (
            metrics.PREEMPTIONS,
            metrics.FAILOVERS,
            metrics.SAMPLER_FAULTS,
            metrics.COLD_READS,
            metrics.COLD_TOKENS,
        ):
            counts.touch(metric, (model,))
        for tier in get_args(CacheTier):
            counts.touch(metrics.CACHE_HITS, (model, tier))
        for tenant in tenants:
            for metric, labels in per_tenant:
                counts.touch(metric, (model, tenant, *labels))


def gauges(
    replicas: Iterable[ReplicaState], ingresses: Iterable[IngressState], tenants_by_model: TenantsByModel
) -> Counts:
    values = Counts()

    def add(metric: Metric, labels: Labels, amount: float = 0) -> None:
        values.touch(metric, labels)[0] += amount

    add(metrics.FILE_OK, (), all(ingress.tenants_file_ok for ingress in ingresses))
    for model, tenants in tenants_by_model.items():
        add(metrics.REPLICAS, (model,))
        for tenant in tenants:
            add(metrics.WAITING, (model, tenant))
            add(metrics.TENANT_SLOTS, (model, tenant))
    for state in replicas:
        model, replica = state.model, (state.model, state.replica)
        add(metrics.REPLICAS, (model,), 1)
        add(metrics.STEP_AGE, replica, state.step_age_s)
        add(metrics.RANKS, replica, state.ranks)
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
    return values
