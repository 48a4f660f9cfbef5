"""Rate limits as token buckets that hold one minute's worth."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Quota:
    """A tenant's rate limits. None is unlimited."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True)
class RateDecision:
    """Whether a request may start, and how much of each limit is then spent."""

    exceeded: Literal["requests", "tokens"] | None
    retry_after_s: float
    spent_requests: float
    spent_tokens: float


@dataclass(frozen=True, slots=True)
class Level:
    """How full an account's buckets were at some moment."""

    quota: Quota
    spent_requests: float
    spent_tokens: float


@dataclass(slots=True)
class _Bucket:
    """Counts what is spent, which drains at the limit's rate; a new limit thus applies at once."""

    limit: int | None = None
    spent: float = 0.0

    def drain(self, elapsed_s: float) -> None:
        self.spent = max(0.0, self.spent - elapsed_s * self.limit / 60) if self.limit else 0.0

    def seconds_until_one_is_left(self) -> float:
        return max(0.0, self.spent + 1 - self.limit) * 60 / self.limit if self.limit else 0.0


class Buckets:
    """One tenant's two buckets. Tokens are charged after the work, so their bucket can be overdrawn."""

    def __init__(self) -> None:
        self._requests, self._tokens = _Bucket(), _Bucket()
        self._updated: float | None = None
        self._knows_quota = False

    def set_quota(self, quota: Quota, now: float) -> None:
        """Set the limits. The first call also drains earlier charges, for the time since they began."""
        self._drain(now)
        self._requests.limit, self._tokens.limit = quota.requests_per_minute, quota.tokens_per_minute
        if not self._knows_quota:
            self._knows_quota = True
            self._drain(now)

    def admit(self, quota: Quota, now: float, *, take: bool = True) -> RateDecision:
        self.set_quota(quota, now)
        requests_s = self._requests.seconds_until_one_is_left()
        tokens_s = self._tokens.seconds_until_one_is_left()
        exceeded: Literal["requests", "tokens"] | None = None
        if requests_s or tokens_s:
            exceeded = "requests" if requests_s >= tokens_s else "tokens"
        elif take:
            self._requests.spent += 1
        return RateDecision(exceeded, max(requests_s, tokens_s), self._requests.spent, self._tokens.spent)

    def charge(self, tokens: int, now: float) -> None:
        self._drain(now)
        self._tokens.spent += tokens

    def spent_tokens(self, now: float) -> float:
        self._drain(now)
        return self._tokens.spent

    def copy_from(self, decision: RateDecision, now: float) -> None:
        """Take over the levels of the buckets that made `decision`."""
        self._requests.spent, self._tokens.spent = decision.spent_requests, decision.spent_tokens
        self._updated = now

    def level(self, now: float) -> Level:
        self._drain(now)
        quota = Quota(self._requests.limit, self._tokens.limit)
        return Level(quota, self._requests.spent, self._tokens.spent)

    def restore(self, level: Level, age_s: float, now: float) -> None:
        """Add what is left today of a level that an earlier ledger saved `age_s` ago."""
        if not self._knows_quota:
            self.set_quota(level.quota, now)
        self._drain(now)
        for bucket, saved in (
            (self._requests, _Bucket(level.quota.requests_per_minute, level.spent_requests)),
            (self._tokens, _Bucket(level.quota.tokens_per_minute, level.spent_tokens)),
        ):
            saved.drain(age_s)
            bucket.spent += saved.spent

    def _drain(self, now: float) -> None:
        if self._updated is None:
            self._updated = now
        if self._knows_quota:  # before that, a limit of None means unknown, not unlimited
            self._requests.drain(now - self._updated)
            self._tokens.drain(now - self._updated)
            self._updated = now
