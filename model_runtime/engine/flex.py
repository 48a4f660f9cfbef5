"""Finds how many flex tokens a step can take beside interactive streams without slowing those much."""

from model_runtime.engine.plan import StepPlan

MOST_SLOWDOWN = 1.2  # of a step, against one that holds the interactive streams alone
BASELINE_INTERVAL = 16  # after this many steps with flex tokens, one is measured without
STEPS_AFTER_A_CUT = 32  # before it tries more tokens again, so that few steps are too slow


class FlexRoom:
    """The room grows while steps stay within MOST_SLOWDOWN, and is cut when one does not.

    Where a step is limited by memory, as on a GPU, further rows cost little and the room grows far.
    """

    def __init__(self) -> None:
        self._tokens = 1
        self._baseline_s, self._baseline_rows = 0.0, 0
        self._steps_since_baseline = self._steps_to_hold = 0

    def tokens(self, interactive_rows: int) -> int:
        """For a step with no interactive prompt or draft."""
        is_known = self._is_like_baseline(interactive_rows) and self._steps_since_baseline < BASELINE_INTERVAL
        return self._tokens if is_known else 0

    def record(self, plan: StepPlan, seconds: float) -> None:
        if not plan.interactive_rows:
            return
        self._steps_to_hold -= 1
        if not plan.flex_tokens:
            if self._is_like_baseline(plan.interactive_rows):
                seconds = (min(seconds, 2 * self._baseline_s) + self._baseline_s) / 2 or seconds
            self._baseline_s, self._baseline_rows = seconds, plan.interactive_rows
            self._steps_since_baseline = 0
            if self._steps_to_hold <= 0:
                self._tokens = max(self._tokens, 1)
            return
        self._steps_since_baseline += 1
        if seconds > MOST_SLOWDOWN * self._baseline_s:
            self._tokens, self._steps_to_hold = plan.flex_tokens * 3 // 4, STEPS_AFTER_A_CUT
        elif self._steps_to_hold <= 0 and plan.flex_tokens >= self._tokens:
            self._tokens += 1 + self._tokens // 8

    def _is_like_baseline(self, rows: int) -> bool:
        return abs(rows - self._baseline_rows) <= self._baseline_rows // 8
