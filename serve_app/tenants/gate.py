"""The ingress's side of tenancy: who is calling, and whether their request may start."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from model_runtime.request import Share
from serve_app.accounting.buckets import Buckets, Quota, Verdict
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.link import LedgerDown, LedgerLink
from serve_app.accounting.usage import MeteredShare
from serve_app.observability.metrics import Rejection
from serve_app.tenants.directory import POLL_S, Directory
from serve_app.tenants.file import DEFAULT_TENANT, Tenant

TENANT_HEADER = "slotwise-tenant"


@dataclass(eq=False)
class Denied(Exception):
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


class Gate:
    """Raises FileError if the tenants file is broken from the start."""

    def __init__(
        self,
        ledger: LedgerClient,
        *,
        tenants_file: str | Path | None = None,
        api_keys: Sequence[str] = (),
        poll_s: float = POLL_S,
    ) -> None:
        self.link = LedgerLink(ledger)
        self.directory = Directory(tenants_file, api_keys, poll_s)
        # The ledger's buckets as last seen. They refuse a flood at no cost, and stand in while it is down.
        self._copies: defaultdict[str, Buckets] = defaultdict(Buckets)

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """`headers` are looked up by lower-case names. Raises Denied."""
        roster = self.directory.roster
        if not self.directory.needs_keys:
            return Caller(DEFAULT_TENANT, None, roster.tenants[DEFAULT_TENANT], admin=True)
        scheme, _, secret = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise _unauthorized("No API key was given. Send it as `Authorization: Bearer KEY`.")
        found = roster.find(secret.strip())
        if found is None:
            raise _unauthorized("The API key is not valid.")
        owner, key = found
        if key.expires and key.expires <= datetime.now(UTC):
            raise _unauthorized("The API key has expired.", owner)
        tenant = roster.tenants[owner]
        named = headers.get(TENANT_HEADER, owner).strip()
        if named == owner:
            return Caller(owner, key.name, tenant, tenant.admin)
        if named not in tenant.acts_for or roster.tenants[named].metrics_only:
            message = "This key may not act for the tenant in the Slotwise-Tenant header."
            raise Denied(403, message, "permission_error", "tenant_not_allowed", "forbidden", {}, owner)
        return Caller(named, f"{owner}/{key.name or ''}", roster.tenants[named])

    async def admit(self, caller: Caller) -> dict[str, str]:
        """Count one request against the caller's rates, and give `x-ratelimit-*` headers. Raises Denied."""
        quota = Quota(caller.limits.requests_per_minute, caller.limits.tokens_per_minute)
        if quota == Quota():
            return {}
        verdict = await self._ask(caller.tenant, quota)
        headers = _rate_headers("requests", quota.requests_per_minute, verdict.spent_requests)
        headers |= _rate_headers("tokens", quota.tokens_per_minute, verdict.spent_tokens)
        if verdict.exceeded is None:
            return headers
        wait_s = math.ceil(verdict.retry_after_s)
        headers["Retry-After"] = str(wait_s)
        limit = headers[f"x-ratelimit-limit-{verdict.exceeded}"]
        message = f"The limit of {limit} {verdict.exceeded} a minute is used up. Try again in {wait_s} s."
        reason: Rejection = "request_quota" if verdict.exceeded == "requests" else "token_quota"
        raise Denied(429, message, verdict.exceeded, "rate_limit_exceeded", reason, headers, caller.tenant)

    def close(self) -> None:
        self.directory.close()

    async def _ask(self, tenant: str, quota: Quota) -> Verdict:
        copy = self._copies[tenant]
        verdict = copy.admit(quota, time.monotonic(), take=False)
        if verdict.exceeded:
            return verdict
        try:
            verdict = await self.link.promptly(lambda ledger: ledger.admit(tenant, quota))
        except LedgerDown:
            return copy.admit(quota, time.monotonic())
        copy.follow(verdict, time.monotonic())
        return verdict


def _unauthorized(message: str, tenant: str | None = None) -> Denied:
    headers = {"WWW-Authenticate": "Bearer"}
    return Denied(401, message, "invalid_request_error", "invalid_api_key", "unauthorized", headers, tenant)


def _rate_headers(what: str, limit: int | None, spent: float) -> dict[str, str]:
    if limit is None:
        return {}
    minutes, seconds = divmod(math.ceil(spent * 60 / limit), 60)
    return {
        f"x-ratelimit-limit-{what}": str(limit),
        f"x-ratelimit-remaining-{what}": str(max(0, math.floor(limit - spent))),
        f"x-ratelimit-reset-{what}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
    }
