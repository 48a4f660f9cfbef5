"""How many replicas a model needs."""

import math
from typing import Any

from model_runtime.status import EngineStatus

DEMAND = "demand"
SAMPLE_INTERVAL_S = 2.0
KV_TARGET = 0.9  # beyond this share of the pool, preemption is near
IN_USE = 0.01  # the demand of a replica that served something, however briefly


def demand(status: EngineStatus) -> float:
    """The replicas that this one's work would fill."""
    blocks = status.free_blocks + status.cached_blocks + status.used_blocks
    kv_pressure = status.used_blocks / blocks / KV_TARGET
    served_at_once = status.num_slots
    if status.slots and kv_pressure > 0.5:
        served_at_once = min(served_at_once, max(1, int(len(status.slots) / kv_pressure)))
    running = len(status.slots)
    if status.short_of_blocks:  # none may overtake the first in line, so what is free serves nobody
        running = max(running, served_at_once)
    # Those that wait for their tenant's `max_slots`, where a replica would not help, are not in the engine.
    return max((running + sum(status.waiting.values())) / served_at_once, kv_pressure)


def replicas_for_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """A Ray Serve autoscaling policy. Ray adds the delays, the bounds and the first replica from zero."""
    if not context.running_replicas:
        return context.target_num_replicas, {}  # a replica is loading, or none is wanted
    total = sum((context.aggregated_metrics or {}).get(DEMAND, {}).values())
    return max(math.ceil(round(total, 6)), int(context.total_num_requests > 0)), {}
