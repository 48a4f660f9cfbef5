"""Divides the time of each step among the sequences in it, by the work that each brought."""

from model_runtime.engine.sequence import Sequence


def share_out(seconds: float, works: dict[Sequence, float]) -> None:
    """Add `seconds` to the sequences' `device_seconds`, in proportion to their work."""
    unit_s = seconds / sum(works.values())
    for sequence, work in works.items():
        if sequence.ended:  # it ended while the step was in flight, and has reported its time already
            sequence.tenant.unreported_s += work * unit_s
        else:
            sequence.device_seconds += work * unit_s
