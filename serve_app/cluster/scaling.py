"""How many replicas a model needs: the sum of its replicas' `Replica.demand`, rounded up."""

import math
from typing import Any

DEMAND = "demand"
SAMPLE_INTERVAL_S = 2.0
IN_USE = 1e-9  # the demand of a replica with only brief or flex work: it keeps the last one, and adds none


def replicas_for_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """A Ray Serve autoscaling policy. Ray adds the delays, the bounds and the first replica from zero."""
    if not context.running_replicas:
        return context.target_num_replicas, {}  # a replica is loading, or none is wanted
    total = sum((context.aggregated_metrics or {}).get(DEMAND, {}).values())
    return max(math.ceil(round(total, 6)), int(total > 0 or context.total_num_requests > 0)), {}
