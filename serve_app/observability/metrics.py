"""Every metric, declared once, and the counts that a process gathers for the ledger."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal

Rejection = Literal[
    "unauthorized", "forbidden", "invalid", "request_quota", "token_quota", "tenant_queue", "overloaded",
    "unavailable", "budget",
]  # fmt: skip
Destination = Literal["log", "spool", "database"]  # of a usage record
Labels = tuple[str, ...]  # values, in the order of a metric's `labels`


@dataclass(frozen=True, slots=True)
class Metric:
    name: str  # after "slotwise_"
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    meaning: str
    bounds: tuple[float, ...] = ()  # few, since each is a series for every tenant


_MODEL, _TENANT, _REPLICA = ("model",), ("model", "tenant"), ("model", "replica")
_BUDGET = ("tenant", "key", "budget")

SLOTS = Metric("slots", "gauge", (*_REPLICA, "state"), "Slots that are idle, in prefill or in decode.")
KV_BLOCKS = Metric("kv_blocks", "gauge", (*_REPLICA, "state"), "KV blocks that are free, cached or used.")
STEP_AGE = Metric("step_age_seconds", "gauge", _REPLICA, "Time since work last advanced; 0 when idle.")
RANKS = Metric("ranks", "gauge", _REPLICA, "GPUs that share a replica's model.")
REPLICAS = Metric("replicas", "gauge", _MODEL, "Replicas that are reporting.")
WAITING = Metric("waiting_requests", "gauge", _TENANT, "Requests that wait for a slot, except flex ones.")
TENANT_SLOTS = Metric("tenant_slots", "gauge", _TENANT, "Slots that a tenant holds.")
FILE_OK = Metric("tenants_file_ok", "gauge", (), "0 while a broken tenants file is being ignored.")
BUDGET_USED = Metric(
    "budget_used", "gauge", _BUDGET, "Tokens or money used of a budget, in this day or month."
)
BUDGET_LIMIT = Metric("budget_limit", "gauge", _BUDGET, "A budget's size. `key` is empty for a tenant's own.")
CONFIG_OK = Metric("config_file_ok", "gauge", (), "0 while an edit of the config file is not in force.")
REQUESTS = Metric("requests_total", "counter", (*_TENANT, "stop_reason"), "Requests that have ended.")
REJECTED = Metric("rejected_requests_total", "counter", (*_TENANT, "reason"), "Requests that were refused.")
TOKENS = Metric(
    "tokens_total", "counter", (*_TENANT, "kind"), "Prompt tokens computed or cached, and output tokens."
)
COST = Metric("cost_total", "counter", _TENANT, "What ended requests cost, at the models' prices.")
DEVICE_SECONDS = Metric(
    "device_seconds_total", "counter", _TENANT, "The device's time that ended requests took."
)
BUSY = Metric("busy_seconds_total", "counter", _MODEL, "The time that replicas spent running the model.")
USAGE_WRITE_FAILURES = Metric(
    "usage_write_failures_total",
    "counter",
    ("destination",),
    "Failed writes of usage records to the `log`, the `spool` or the `database`.",
)
SHIFTS = Metric("context_shifts_total", "counter", _TENANT, "Context shifts.")
SHIFT_LOOPS = Metric("shift_loops_total", "counter", _TENANT, "Requests ended for cycling after a shift.")
PREEMPTIONS = Metric("preemptions_total", "counter", _MODEL, "Sequences that had to give up their place.")
CACHE_HITS = Metric(
    "cache_hit_blocks_total",
    "counter",
    (*_MODEL, "tier"),
    "Blocks that prompts found in the `pool`, the `host`'s memory or on `disk`.",
)
COLD_READS = Metric(
    "cold_reads_total", "counter", _MODEL, "Prompts of which more than a window was not cached."
)
COLD_TOKENS = Metric("cold_read_tokens_total", "counter", _MODEL, "The tokens that those had to compute.")
FAILOVERS = Metric("failovers_total", "counter", _MODEL, "Requests that lost their replica.")
SAMPLER_FAULTS = Metric(
    "sampler_faults_total", "counter", _MODEL, "Draws on which the fast sampler failed its check."
)
FIRST_TOKEN = Metric(
    "time_to_first_token_seconds",
    "histogram",
    _TENANT,
    "Time from a request's arrival at its replica to its first token.",
    (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120),
)
PER_TOKEN = Metric(
    "time_per_output_token_seconds",
    "histogram",
    _TENANT,
    "A request's mean time between output tokens.",
    (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 1),
)
QUEUE = Metric(
    "queue_seconds", "histogram", _TENANT, "Time spent waiting for a slot.", (0.01, 0.1, 0.5, 1, 5, 30, 120)
)
SHIFTS_PER_REQUEST = Metric(
    "shifts_per_request", "histogram", _TENANT, "Context shifts of one request.", (0, 1, 4, 16, 64, 256)
)

METRICS = (
    SLOTS, KV_BLOCKS, STEP_AGE, REPLICAS, WAITING, TENANT_SLOTS, FILE_OK, REQUESTS, REJECTED, TOKENS, SHIFTS,
    SHIFT_LOOPS, PREEMPTIONS, FAILOVERS, SAMPLER_FAULTS, FIRST_TOKEN, PER_TOKEN, QUEUE, SHIFTS_PER_REQUEST,
    COST, DEVICE_SECONDS, BUSY, USAGE_WRITE_FAILURES, BUDGET_USED, BUDGET_LIMIT, CACHE_HITS, COLD_READS,
    COLD_TOKENS, RANKS, CONFIG_OK,
)  # fmt: skip
# The ingress that is scraped reads these from the database. The ledger has all the others.
BUDGET_METRICS = (BUDGET_USED, BUDGET_LIMIT)
LEDGER_METRICS = tuple(metric for metric in METRICS if metric not in BUDGET_METRICS)


@dataclass(slots=True)
class Counts:
    """Amounts that only grow, by metric and labels.

    A counter's value is [total]. A histogram's is the count of each bucket and of the overflow, then the sum.
    """

    series: dict[str, dict[Labels, list[float]]] = field(default_factory=dict)

    def touch(self, metric: Metric, labels: Labels) -> list[float]:
        """The series' value, which starts at zero."""
        family = self.series.setdefault(metric.name, {})
        if labels not in family:
            family[labels] = [0.0] * (len(metric.bounds) + 2 if metric.bounds else 1)
        return family[labels]

    def add(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        if amount:
            self.touch(metric, labels)[0] += amount

    def observe(self, metric: Metric, labels: Labels, value: float) -> None:
        buckets = self.touch(metric, labels)
        buckets[bisect_left(metric.bounds, value)] += 1
        buckets[-1] += value

    def merge(self, other: "Counts") -> None:
        for metric in METRICS:
            for labels, amounts in other.series.get(metric.name, {}).items():
                totals = self.touch(metric, labels)
                for index, amount in enumerate(amounts):
                    totals[index] += amount
