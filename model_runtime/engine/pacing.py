"""Sizes prompt chunks by time, so that a long prompt does not hold up the streams beside it."""

import math

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Sequence

# The step time to aim for. It is short because a new request has to wait for the current step.
TARGET_STEP_S = 0.06
# A step may take this long if that is what an efficient chunk needs.
LONGEST_STEP_S = 0.22
EFFICIENT_WORK = 72  # 64 tokens with some context
FEWEST_TOKENS = 4  # prompts advance even when decoding alone takes too long


class Pacer:
    """Estimates the time of a unit of work from past steps. A unit is one token with no context."""

    def __init__(self, doubling_context: float) -> None:
        """A token with `doubling_context` tokens in its window costs two units."""
        self._doubling_context = doubling_context
        self._unit_s: float | None = None

    def token_work(self, sequence: Sequence, position: int) -> float:
        return 1 + min(position, sequence.policy.n_ctx) / self._doubling_context

    def spare_work(self, decoding: list[Sequence]) -> float:
        """The prompt work that a step may hold beside these sequences."""
        if not decoding or self._unit_s is None:
            return math.inf
        taken = self._decode_work(decoding)
        efficient = min(EFFICIENT_WORK, LONGEST_STEP_S / self._unit_s - taken)
        return max(TARGET_STEP_S / self._unit_s - taken, efficient)

    def work_by_sequence(self, plan: StepPlan) -> dict[Sequence, float]:
        works = {s: self.token_work(s, len(s.tokens)) for s in plan.decodes}
        for sequence, drafts in plan.drafts.items():
            works[sequence] *= 1 + len(drafts)
        for prefill in plan.prefills:
            middle = (prefill.start + prefill.end) // 2
            works[prefill.sequence] = (prefill.end - prefill.start) * self.token_work(
                prefill.sequence, middle
            )
        return works

    def record(self, plan: StepPlan, seconds: float) -> None:
        if not plan.prefills and self._unit_s is not None:
            return
        work = self._decode_work(plan.decodes)
        work += sum((p.end - p.start) * self.token_work(p.sequence, p.start) for p in plan.prefills)
        unit_s = max(seconds, 1e-9) / work
        if self._unit_s is not None and unit_s < self._unit_s:
            self._unit_s = math.sqrt(unit_s * self._unit_s)
        # A short step's time is mostly fixed cost, and so no sign that the machine has become slower.
        elif self._unit_s is None or seconds > TARGET_STEP_S / 2:
            self._unit_s = unit_s

    def _decode_work(self, decoding: list[Sequence]) -> float:
        """The sum of `token_work` over the sequences, inlined because it runs in every step."""
        contexts = [s.launched if s.launched < s.policy.n_ctx else s.policy.n_ctx for s in decoding]
        return len(decoding) + sum(contexts) / self._doubling_context
