"""Divides the time of each step among the sequences in it, by the work that each brought."""

from model_runtime.engine.pacing import Pacer
from model_runtime.engine.plan import StepPlan


def share_out(plan: StepPlan, seconds: float, pacer: Pacer) -> None:
    """Add `seconds` to the `device_seconds` of the plan's sequences."""
    works = pacer.work_by_sequence(plan)
    unit_s = seconds / sum(works.values())
    for sequence, work in works.items():
        if sequence.ended:  # it ended while the step was in flight, and has reported its time already
            sequence.tenant.unreported_s += work * unit_s
        else:
            sequence.device_seconds += work * unit_s
