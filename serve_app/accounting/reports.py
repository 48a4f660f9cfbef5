"""What replicas and ingresses tell the ledger, and what it answers."""

from collections import Counter
from dataclasses import dataclass, field

from model_runtime.status import SlotStatus
from serve_app.accounting.buckets import Quota
from serve_app.observability.metrics import Counts


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaState:
    model: str
    replica: str
    window: int = 0  # the most tokens of a request, or of an input
    num_slots: int = 0  # an embedding model has none
    busy_slots: int = 0
    slots: tuple[SlotStatus, ...] = ()
    waiting: dict[str, int] = field(default_factory=dict)  # requests, by tenant
    free_blocks: int = 0
    cached_blocks: int = 0
    used_blocks: int = 0
    step_age_s: float = 0.0
    output_tokens: dict[str, int] = field(default_factory=dict)  # since the replica started, by tenant
    failed: bool = False
    ranks: int = 1  # the GPUs, or processes, that share its model


@dataclass(frozen=True, slots=True)
class IngressState:
    tenants_file_ok: bool
    tenants_by_model: dict[str, tuple[str, ...]] | None  # sent when it has changed, or the ledger is new
    quotas: dict[str, Quota] = field(default_factory=dict)  # by account; sent likewise


@dataclass(frozen=True, slots=True)
class SlotDemand:
    """One replica's part of a tenant's `max_slots`."""

    limit: int
    held: int
    waiting: tuple[tuple[float, int], ...]  # the first requests in line: (Unix time of arrival, slots)


@dataclass(slots=True)
class Increments:
    """New counts and charges. They are resent until acknowledged; by `number` the ledger adds them once."""

    number: int
    counts: Counts = field(default_factory=Counts)
    charges: Counter[str] = field(default_factory=Counter)  # tokens, by account: a tenant or a key


@dataclass(frozen=True, slots=True)
class Report:
    source: str
    number: int  # lets the ledger ignore a report that arrives after a newer one
    increments: Increments
    state: ReplicaState | IngressState | None  # None: the source is leaving
    demands: dict[str, SlotDemand]  # by tenant


@dataclass(frozen=True, slots=True)
class ReportReply:
    ledger_id: str  # changes with each restart
    slots: dict[str, int]  # how many the source may hold in all, for each tenant in its demands


@dataclass(frozen=True, slots=True)
class ReplicaOverview:
    replicas: tuple[ReplicaState, ...]
    complete: bool  # false so soon after a restart that some replicas may not have reported yet
    config_problems: tuple[str, ...] = ()  # why the config file is not in force
