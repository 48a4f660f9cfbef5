"""Keeps a step's draws within the output tokens that each request is still allowed."""

from model_runtime.engine.sequence import Job, Sequence


class Allowances:
    """For one plan. Tokens that a step in flight will draw count as spent."""

    def __init__(self) -> None:
        self._left: dict[Job, int] = {}

    def take(self, sequence: Sequence, wanted: int = 1) -> int:
        """Set up to `wanted` tokens aside for a sequence, and return how many."""
        job = sequence.job
        if job.tokens_left is None:
            return wanted
        left = self._left.get(job)
        if left is None:
            left = job.tokens_left - sum(choice.pending_draws for choice in job.sequences)
        taken = min(wanted, left)
        self._left[job] = left - taken
        return taken
