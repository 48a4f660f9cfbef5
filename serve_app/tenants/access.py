"""Access control at the ingress: who is calling, and whether their request may start."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from serve_app.accounting.buckets import Buckets, Quota, RateDecision
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.store.database import Database
from serve_app.observability.metrics import Rejection
from serve_app.tenants.caller import Caller as Caller
from serve_app.tenants.file import DEFAULT_TENANT, Key
from serve_app.tenants.keys import hash_key
from serve_app.tenants.keys import key_id as id_of
from serve_app.tenants.open_requests import KeyRevoked, OpenRequests
from serve_app.tenants.registry import POLL_S, TenantRegistry, TenantSnapshot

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


class AccessControl:
    """Checks keys and rate limits. Raises FileError if the tenants file is broken from the start."""

    def __init__(
        self,
        ledger: LedgerClient,
        *,
        tenants_file: str | Path | None = None,
        api_keys: Sequence[str] = (),
        poll_s: float = POLL_S,
        database: Database | None = None,
        model_names: Collection[str] | None = None,
    ) -> None:
        self.breaker = LedgerCircuitBreaker(ledger)
        self.registry = TenantRegistry(tenants_file, api_keys, poll_s, database, model_names)
        self._open_requests = OpenRequests(self.registry)
        # Copies of the ledger's buckets. They refuse a flood without a call, and serve while it is down.
        self._cached_buckets: defaultdict[str, Buckets] = defaultdict(Buckets)

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """`headers` are looked up by lower-case names. Raises RequestDenied."""
        snapshot = self.registry.snapshot
        if not self.registry.needs_keys:
            return Caller(DEFAULT_TENANT, None, snapshot.tenants[DEFAULT_TENANT], admin=True)
        scheme, _, secret = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            secret = headers.get("x-api-key") or headers.get("api-key") or ""  # Anthropic's and Azure's
        if not secret:
            raise _unauthorized("No API key was given. Send it as `Authorization: Bearer KEY`.")
        found = snapshot.find(secret.strip())
        if found is None:
            raise self._unknown_key(id_of(hash_key(secret.strip())), "The API key is not valid.")
        owner, key = found
        return _caller(snapshot, owner, key, headers.get(TENANT_HEADER, owner).strip())

    def caller_for(self, key_id: str | None, tenant: str) -> Caller:
        """What an earlier caller's `key_id` and `tenant` allow now, for work that runs later.

        Raises RequestDenied if the key is no longer valid, or may no longer act for that tenant. Its status
        is 503 if that cannot be known yet.
        """
        snapshot = self.registry.snapshot
        if not self.registry.needs_keys and tenant == DEFAULT_TENANT:
            return self.authenticate({})
        if key_id not in snapshot.keys:
            raise self._unknown_key(key_id, "The API key is no longer valid.")
        return _caller(snapshot, *snapshot.keys[key_id], tenant)

    @contextlib.asynccontextmanager
    async def until_revoked(self, caller: Caller) -> AsyncIterator[None]:
        """Cancel the block if the caller's key is revoked, and then raise RequestDenied."""
        try:
            async with self._open_requests.until_revoked(caller.key_id):
                yield
        except KeyRevoked:
            raise key_revoked(caller.tenant) from None

    def precheck(self, caller: Caller) -> None:
        """Refuse a request that is known to be over a limit, without counting it. Raises RequestDenied."""
        for account, quota in caller.quotas.items():
            decision = self._cached_buckets[account].admit(quota, time.monotonic(), take=False)
            _refuse_if_exceeded(caller, account, quota, decision)

    async def admit(self, caller: Caller) -> dict[str, str]:
        """Count a request against its rate limits; return `x-ratelimit-*` headers. Raises RequestDenied."""
        self.precheck(caller)
        decisions = []
        for account, quota in caller.quotas.items():
            decision = await self._count_request(account, quota)
            _refuse_if_exceeded(caller, account, quota, decision)
            decisions.append((quota, decision))
        return _rate_headers(decisions)

    def close(self) -> None:
        self.registry.close()

    def _unknown_key(self, key_id: str | None, message: str) -> RequestDenied:
        if key_id in self.registry.snapshot.stored.revoked:
            return key_revoked()
        if self.registry.knows_stored:
            return _unauthorized(message)
        message = "The API key cannot be checked now, since the database does not answer. Try again shortly."
        return RequestDenied(503, message, "server_error", "database_unavailable", "unavailable", {})

    async def _count_request(self, account: str, quota: Quota) -> RateDecision:
        cached = self._cached_buckets[account]
        try:
            decision = await self.breaker.call_if_up(lambda ledger: ledger.admit(account, quota))
        except LedgerDown:
            return cached.admit(quota, time.monotonic())
        cached.copy_from(decision, time.monotonic())
        return decision


def _caller(snapshot: TenantSnapshot, owner: str, key: Key, named: str) -> Caller:
    """The caller that `owner`'s key makes when it acts for the tenant `named`."""
    if key.expires and key.expires <= datetime.now(UTC):
        raise _unauthorized("The API key has expired.", owner)
    tenant = snapshot.tenants[owner]
    if named == owner:
        return Caller(owner, key.name, tenant, tenant.admin, key, tenant.manage)
    other = snapshot.tenants.get(named)
    if named not in tenant.acts_for or other is None or other.metrics_only:
        message = "This key may not act for the tenant in the Slotwise-Tenant header."
        raise RequestDenied(403, message, "permission_error", "tenant_not_allowed", "forbidden", {}, owner)
    return Caller(named, f"{owner}/{key.name or ''}", other, key=key)


def key_revoked(tenant: str | None = None) -> RequestDenied:
    return _unauthorized("The API key has been revoked.", tenant)


def _unauthorized(message: str, tenant: str | None = None) -> RequestDenied:
    headers = {"WWW-Authenticate": "Bearer"}
    return RequestDenied(
        401, message, "invalid_request_error", "invalid_api_key", "unauthorized", headers, tenant
    )


def _refuse_if_exceeded(caller: Caller, account: str, quota: Quota, decision: RateDecision) -> None:
    if decision.exceeded is None:
        return
    wait_s = math.ceil(decision.retry_after_s)
    headers = _rate_headers([(quota, decision)]) | {"Retry-After": str(wait_s)}
    whose, limit = (
        "The" if account == caller.tenant else "This key's",
        headers[f"x-ratelimit-limit-{decision.exceeded}"],
    )
    message = f"{whose} limit of {limit} {decision.exceeded} a minute is used up. Try again in {wait_s} s."
    reason: Rejection = "request_quota" if decision.exceeded == "requests" else "token_quota"
    raise RequestDenied(
        429, message, decision.exceeded, "rate_limit_exceeded", reason, headers, caller.tenant
    )


def _rate_headers(decisions: Sequence[tuple[Quota, RateDecision]]) -> dict[str, str]:
    """Where both the key and its tenant have a rate, the headers tell of the one with less left."""
    requests = [(quota.requests_per_minute, decision.spent_requests) for quota, decision in decisions]
    tokens = [(quota.tokens_per_minute, decision.spent_tokens) for quota, decision in decisions]
    headers: dict[str, str] = {}
    for what, buckets in (("requests", requests), ("tokens", tokens)):
        if limited := [(limit - spent, limit, spent) for limit, spent in buckets if limit]:
            left, limit, spent = min(limited)
            minutes, seconds = divmod(math.ceil(spent * 60 / limit), 60)
            headers |= {
                f"x-ratelimit-limit-{what}": str(limit),
                f"x-ratelimit-remaining-{what}": str(max(0, math.floor(left))),
                f"x-ratelimit-reset-{what}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
            }
    return headers
