"""Keeps each request within the prompt and output tokens that it is allowed."""

from collections.abc import Callable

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


def limit_prompt_charge(sequence: Sequence, cached_position: Callable[[Sequence], int]) -> bool:
    """Whether a job's first sequence has enough of its prompt in the cache for its `prompt_allowance`.

    That part then counts as cached, even if it is evicted before the sequence gets a slot.
    """
    job, allowance = sequence.job, sequence.job.request.prompt_allowance
    if allowance is None:
        return True
    cached = min(cached_position(sequence), sequence.output.prompt_tokens)
    if sequence.output.prompt_tokens - cached > allowance:
        return False
    job.cached_tokens = sequence.charged_until = cached
    sequence.tenant.cached_tokens += cached
    return True
