"""A snapshot of an engine's state, for metrics, health checks and the status page."""

from dataclasses import dataclass, field
from typing import Literal

CacheTier = Literal["pool", "host", "disk"]


@dataclass(frozen=True, slots=True)
class SlotStatus:
    """One running choice. It holds no text."""

    request_id: str
    tenant: str
    state: Literal["prefill", "decode"]
    n_ctx: int
    prompt_tokens: int
    output_tokens: int
    kept_tokens: int  # 0 before the first shift
    dropped_tokens: int
    active_tokens: int  # in the window, after the kept ones
    shifts: int


@dataclass(frozen=True, slots=True)
class TenantWork:
    """Totals since the engine started. Recomputing after preemption or failover adds nothing."""

    prompt_tokens: int = 0  # computed, not read from the cache
    cached_tokens: int = 0
    output_tokens: int = 0
    shifts: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStatus:
    num_slots: int
    slots: tuple[SlotStatus, ...]
    waiting: dict[str, int]  # requests that are not flex, by tenant
    free_blocks: int
    cached_blocks: int
    used_blocks: int
    step_age_s: float  # since work last advanced; 0 when idle
    work: dict[str, TenantWork]
    preemptions: int
    sampler_faults: int
    hit_blocks: dict[CacheTier, int] = field(default_factory=dict)  # so far, by where they were found
    cold_reads: int = 0  # prompts of which more than a window had to be computed
    cold_tokens: int = 0  # their tokens that were not in the cache
    flex_slots: int = 0  # of `slots`
    flex_blocks: int = 0  # of `used_blocks`
    busy_s: float = 0.0  # the time of all steps so far, which requests report as `device_seconds`
    failure: str | None = None  # set once the engine's thread or a rank has died
    ranks: int = 1
    short_of_blocks: bool = False  # a sequence whose turn had come still waits, for lack of blocks
