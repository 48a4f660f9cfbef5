"""Turn an engine's status into a report, into metrics, and into demand for the autoscaler."""

from collections import Counter

from model_runtime.status import EngineStatus, TenantWork
from serve_app.accounting.reports import ReplicaState
from serve_app.observability import metrics

KV_TARGET = 0.9  # with more than this share of the KV pool in use, preemption is near


def replica_state(
    model: str, replica: str, window: int, status: EngineStatus, waiting: dict[str, int]
) -> ReplicaState:
    """`waiting` counts, by tenant, the requests that wait outside the engine."""
    return ReplicaState(
        model=model,
        replica=replica,
        window=window,
        num_slots=status.num_slots,
        busy_slots=len(status.slots),
        slots=status.slots,
        waiting=dict(Counter(status.waiting) + Counter(waiting)),
        free_blocks=status.free_blocks,
        cached_blocks=status.cached_blocks,
        used_blocks=status.used_blocks,
        step_age_s=status.step_age_s,
        output_tokens={tenant: work.output_tokens for tenant, work in status.work.items()},
        failed=status.failure is not None,
        ranks=status.ranks,
    )


def count_work(counts: metrics.Counts, model: str, before: EngineStatus | None, now: EngineStatus) -> None:
    """Add the growth of the engine's totals since `before` to the counters."""
    counts.add(metrics.PREEMPTIONS, (model,), now.preemptions - (before.preemptions if before else 0))
    faults = now.sampler_faults - (before.sampler_faults if before else 0)
    counts.add(metrics.SAMPLER_FAULTS, (model,), faults)
    counts.add(metrics.BUSY, (model,), now.busy_s - (before.busy_s if before else 0))
    counts.add(metrics.COLD_READS, (model,), now.cold_reads - (before.cold_reads if before else 0))
    counts.add(metrics.COLD_TOKENS, (model,), now.cold_tokens - (before.cold_tokens if before else 0))
    for tier, blocks in now.hit_blocks.items():
        counts.add(
            metrics.CACHE_HITS, (model, tier), blocks - (before.hit_blocks.get(tier, 0) if before else 0)
        )
    nothing = TenantWork()
    for tenant, work in now.work.items():
        old = before.work.get(tenant, nothing) if before else nothing
        if work != old:
            counts.add(metrics.TOKENS, (model, tenant, "prompt"), work.prompt_tokens - old.prompt_tokens)
            counts.add(metrics.TOKENS, (model, tenant, "cached"), work.cached_tokens - old.cached_tokens)
            counts.add(metrics.TOKENS, (model, tenant, "output"), work.output_tokens - old.output_tokens)
            counts.add(metrics.SHIFTS, (model, tenant), work.shifts - old.shifts)


def engine_demand(status: EngineStatus) -> float:
    """How many replicas this engine's work would fill, by its slots or by its KV pool.

    Requests that wait for their tenant's `max_slots` are left out, since another replica would not help them.
    So is flex work, which only uses what is spare.
    """
    blocks = status.free_blocks + status.cached_blocks + status.used_blocks
    kv_pressure = (status.used_blocks - status.flex_blocks) / blocks / KV_TARGET
    running, served_at_once = len(status.slots) - status.flex_slots, status.num_slots
    if running and kv_pressure > 0.5:
        served_at_once = min(served_at_once, max(1, int(running / kv_pressure)))
    if status.short_of_blocks:  # no request may overtake the one that lacks blocks, so free slots are useless
        running = max(running, served_at_once)
    return max((running + sum(status.waiting.values())) / served_at_once, kv_pressure)
