"""Who a request belongs to, and the limits that it therefore has."""

from dataclasses import dataclass

from model_runtime.request import Share
from serve_app.accounting.buckets import Quota
from serve_app.accounting.budgets import Budget, KeyShare, account_of
from serve_app.accounting.usage import MeteredShare
from serve_app.tenants.file import Key, Tenant


@dataclass(frozen=True, slots=True)
class Caller:
    """The tenant that a request belongs to, and what its key allows. The limits of both apply."""

    tenant: str
    key_name: str | None
    limits: Tenant
    admin: bool = False
    key: Key | None = None  # None on a server without keys
    manage: bool = False

    @property
    def key_id(self) -> str | None:
        return self.key.id if self.key else None

    @property
    def metrics_only(self) -> bool:
        return self.limits.metrics_only

    @property
    def is_operator(self) -> bool:
        return self.admin or self.manage

    @property
    def reads_metrics(self) -> bool:
        return self.admin or self.metrics_only

    @property
    def max_output_tokens(self) -> int | None:
        return self.limits.max_output_tokens

    @property
    def quotas(self) -> dict[str, Quota]:
        """The rate limits that it has, by account.

        The key's come first, so that a flood which they refuse takes nothing from the tenant's other keys.
        """
        quotas = {account_of(self.tenant, self.key.id): self.key.quota} if self.key else {}
        quotas[self.tenant] = self.limits.quota
        return {account: quota for account, quota in quotas.items() if quota != Quota()}

    @property
    def budgets(self) -> tuple[Budget, ...]:
        of_key = self.key.budgets(self.tenant, self.key.id) if self.key else ()
        return of_key + self.limits.budgets(self.tenant)

    @property
    def share(self) -> Share:
        metered = self.limits.tokens_per_minute or (self.key and self.key.tokens_per_minute)
        kind = MeteredShare if metered else KeyShare
        return kind(
            self.tenant, self.limits.weight, self.limits.max_slots, key_id=self.key_id, budgets=self.budgets
        )

    def may_use(self, *names: str) -> bool:
        """`names` are those of one model: its own and its aliases."""
        return self.limits.may_use(*names) and (self.key is None or self.key.may_use(*names))
