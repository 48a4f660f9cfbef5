"""Access control at the ingress: who is calling, and whether their request may start."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from model_runtime.request import Share
from serve_app.accounting.buckets import Buckets, Quota, RateDecision
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.usage import MeteredShare
from serve_app.observability.metrics import Rejection
from serve_app.tenants.file import DEFAULT_TENANT, Tenant
from serve_app.tenants.registry import POLL_S, TenantRegistry

TENANT_HEADER = "slotwise-tenant"


@dataclass(eq=False)
class RequestDenied(Exception):
    """A refusal, ready to become an HTTP response. `type` and `code` are as in OpenAI's errors."""

    status: int
    message: str
    type: str
    code: str
    reason: Rejection
    headers: dict[str, str]
    tenant: str | None = None

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Caller:
    """The tenant that a request belongs to, and what its key allows."""

    tenant: str
    key_name: str | None
    limits: Tenant
    admin: bool = False

    @property
    def metrics_only(self) -> bool:
        return self.limits.metrics_only

    @property
    def reads_metrics(self) -> bool:
        return self.admin or self.metrics_only

    @property
    def max_output_tokens(self) -> int | None:
        return self.limits.max_output_tokens

    @property
    def share(self) -> Share:
        kind = MeteredShare if self.limits.tokens_per_minute else Share
        return kind(self.tenant, self.limits.weight, self.limits.max_slots)

    def may_use(self, *names: str) -> bool:
        """`names` are those of one model: its own and its aliases."""
        return self.limits.may_use(*names)


class AccessControl:
    """Checks keys and rate limits. Raises FileError if the tenants file is broken from the start."""

    def __init__(
        self,
        ledger: LedgerClient,
        *,
        tenants_file: str | Path | None = None,
        api_keys: Sequence[str] = (),
        poll_s: float = POLL_S,
    ) -> None:
        self.breaker = LedgerCircuitBreaker(ledger)
        self.registry = TenantRegistry(tenants_file, api_keys, poll_s)
        # Copies of the ledger's buckets. They refuse a flood without a call, and serve while it is down.
        self._cached_buckets: defaultdict[str, Buckets] = defaultdict(Buckets)

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """`headers` are looked up by lower-case names. Raises RequestDenied."""
        snapshot = self.registry.snapshot
        if not self.registry.needs_keys:
            return Caller(DEFAULT_TENANT, None, snapshot.tenants[DEFAULT_TENANT], admin=True)
        scheme, _, secret = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise _unauthorized("No API key was given. Send it as `Authorization: Bearer KEY`.")
        found = snapshot.find(secret.strip())
        if found is None:
            raise _unauthorized("The API key is not valid.")
        owner, key = found
        if key.expires and key.expires <= datetime.now(UTC):
            raise _unauthorized("The API key has expired.", owner)
        tenant = snapshot.tenants[owner]
        named = headers.get(TENANT_HEADER, owner).strip()
        if named == owner:
            return Caller(owner, key.name, tenant, tenant.admin)
        if named not in tenant.acts_for or snapshot.tenants[named].metrics_only:
            message = "This key may not act for the tenant in the Slotwise-Tenant header."
            raise RequestDenied(
                403, message, "permission_error", "tenant_not_allowed", "forbidden", {}, owner
            )
        return Caller(named, f"{owner}/{key.name or ''}", snapshot.tenants[named])

    async def admit(self, caller: Caller) -> dict[str, str]:
        """Count a request against its rate limits; return `x-ratelimit-*` headers. Raises RequestDenied."""
        quota = Quota(caller.limits.requests_per_minute, caller.limits.tokens_per_minute)
        if quota == Quota():
            return {}
        decision = await self._check_rates(caller.tenant, quota)
        headers = _rate_headers("requests", quota.requests_per_minute, decision.spent_requests)
        headers |= _rate_headers("tokens", quota.tokens_per_minute, decision.spent_tokens)
        if decision.exceeded is None:
            return headers
        wait_s = math.ceil(decision.retry_after_s)
        headers["Retry-After"] = str(wait_s)
        limit = headers[f"x-ratelimit-limit-{decision.exceeded}"]
        message = f"The limit of {limit} {decision.exceeded} a minute is used up. Try again in {wait_s} s."
        reason: Rejection = "request_quota" if decision.exceeded == "requests" else "token_quota"
        raise RequestDenied(
            429, message, decision.exceeded, "rate_limit_exceeded", reason, headers, caller.tenant
        )

    def close(self) -> None:
        self.registry.close()

    async def _check_rates(self, tenant: str, quota: Quota) -> RateDecision:
        cached = self._cached_buckets[tenant]
        decision = cached.admit(quota, time.monotonic(), take=False)
        if decision.exceeded:
            return decision
        try:
            decision = await self.breaker.call_if_up(lambda ledger: ledger.admit(tenant, quota))
        except LedgerDown:
            return cached.admit(quota, time.monotonic())
        cached.copy_from(decision, time.monotonic())
        return decision


def _unauthorized(message: str, tenant: str | None = None) -> RequestDenied:
    headers = {"WWW-Authenticate": "Bearer"}
    return RequestDenied(
        401, message, "invalid_request_error", "invalid_api_key", "unauthorized", headers, tenant
    )


def _rate_headers(what: str, limit: int | None, spent: float) -> dict[str, str]:
    if limit is None:
        return {}
    minutes, seconds = divmod(math.ceil(spent * 60 / limit), 60)
    return {
        f"x-ratelimit-limit-{what}": str(limit),
        f"x-ratelimit-remaining-{what}": str(max(0, math.floor(limit - spent))),
        f"x-ratelimit-reset-{what}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
    }
