"""What a budget is, how it travels with a request, and the two ways in which it refuses one."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Literal, get_args

from model_runtime.request import Share

BudgetName = Literal["tokens_per_day", "tokens_per_month", "spend_per_month"]
BUDGET_NAMES: tuple[BudgetName, ...] = get_args(BudgetName)


def account_of(tenant: str, key_id: str | None = None) -> str:
    """The name under which a tenant's use is counted, or one key's. No tenant's name has a colon."""
    return tenant if key_id is None else f"key:{key_id}"


@dataclass(frozen=True, slots=True)
class Budget:
    """One limit of a tenant, or of one of its keys. Days and months are those of UTC."""

    name: BudgetName
    limit: Decimal
    tenant: str
    key_id: str | None = None

    @property
    def account(self) -> str:
        return account_of(self.tenant, self.key_id)

    @property
    def is_money(self) -> bool:
        return self.name == "spend_per_month"

    def first_day(self, today: date) -> date:
        """The day on which the current period began."""
        return today if self.name == "tokens_per_day" else today.replace(day=1)

    def renews(self, today: date) -> datetime:
        days = 1 if self.name == "tokens_per_day" else 31
        return datetime.combine(self.first_day(self.first_day(today) + timedelta(days)), time(), UTC)


@dataclass(frozen=True, slots=True)
class KeyShare(Share):
    """A share with what only the accounting reads: the request's key, and the budgets that bind it."""

    key_id: str | None = None
    budgets: tuple[Budget, ...] = ()


def key_id_of(share: Share) -> str | None:
    return share.key_id if isinstance(share, KeyShare) else None


def budgets_of(share: Share) -> tuple[Budget, ...]:
    return share.budgets if isinstance(share, KeyShare) else ()


class BudgetRefusal(Exception):
    """A request may not start because of a budget."""


class BudgetExhausted(BudgetRefusal):
    """What is left of a budget does not cover the request's prompt and one token."""

    def __init__(self, budget: Budget, renews: datetime) -> None:
        super().__init__(budget, renews)  # all in `args`, so that it survives pickling
        self.budget, self.renews = budget, renews

    def __str__(self) -> str:
        budget = self.budget
        return (
            f"The {'key' if budget.key_id else 'tenant'}'s budget ({budget.name}: {budget.limit:f}) has too "
            f"little left for this request. It renews at {self.renews:%Y-%m-%dT%H:%M:%SZ}."
        )


class BudgetUnknown(BudgetRefusal):
    """The database does not answer."""

    def __str__(self) -> str:
        return "Your budget cannot be checked now, since the database does not answer. Try again shortly."
