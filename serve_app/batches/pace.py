"""Keep a batch to half of its tenant's per-minute rates, so that the tenant's other requests get through."""

from collections.abc import Iterable

from serve_app.accounting.buckets import Quota

_SECONDS_PER_QUOTA = 120  # a minute's quota is spread over this long


class Pace:
    def __init__(self) -> None:
        self._started_at = float("-inf")
        self._tokens = self._answers = 0

    def wait_s(self, quotas: Iterable[Quota], now: float, num_running: int) -> float:
        """How long until the next line may start. A line that runs is taken to be as large as the mean."""
        wait_s, elapsed_s = 0.0, now - self._started_at
        for quota in quotas:
            if quota.requests_per_minute:
                wait_s = max(wait_s, _SECONDS_PER_QUOTA / quota.requests_per_minute - elapsed_s)
            if quota.tokens_per_minute and num_running and not self._answers:
                return float("inf")  # the first line runs alone, to learn a line's size
            if quota.tokens_per_minute and self._answers:
                mean = self._tokens / self._answers
                wait_s = max(wait_s, _SECONDS_PER_QUOTA * mean / quota.tokens_per_minute - elapsed_s)
        return wait_s

    def start(self, now: float) -> None:
        self._started_at = now

    def count(self, num_tokens: int) -> None:
        self._tokens += num_tokens
        self._answers += 1
