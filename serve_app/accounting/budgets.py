"""What a budget is, how a request asks for part of one, and the two ways in which it is refused."""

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
class Amount:
    """Tokens as budgets count them, which is without cache hits, and their cost, which is with them."""

    tokens: int
    cost: Decimal

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.cost - other.cost)

    def __mul__(self, times: int) -> "Amount":
        return Amount(self.tokens * times, self.cost * times)

    def __floordiv__(self, parts: int) -> "Amount":
        return Amount(self.tokens // parts, (self.cost.scaleb(12) // parts).scaleb(-12))

    def min(self, other: "Amount") -> "Amount":
        return Amount(min(self.tokens, other.tokens), min(self.cost, other.cost))

    def covers(self, other: "Amount") -> bool:
        return self.tokens >= other.tokens and self.cost >= other.cost


NOTHING = Amount(0, Decimal(0))
UNLIMITED = Amount(10**18, Decimal(10**15))
# One grant takes at most one of this many parts of what is left, so slices shrink as a budget runs out.
PARTS = 16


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

    def began(self, today: date) -> datetime:
        return datetime.combine(self.first_day(today), time(), UTC)

    def renews(self, today: date) -> datetime:
        days = 1 if self.name == "tokens_per_day" else 31
        return self.began(self.first_day(today) + timedelta(days))

    def part_of(self, amount: Amount) -> Decimal:
        """The tokens or the cost, whichever this budget limits."""
        return amount.cost if self.is_money else Decimal(amount.tokens)

    def cap(self, amount: Amount, most: Decimal) -> Amount:
        """`amount`, with the part that this budget limits lowered to `most`."""
        return amount.min(Amount(amount.tokens, most) if self.is_money else Amount(int(most), amount.cost))


@dataclass(frozen=True, slots=True)
class KeyShare(Share):
    """A share with what only the accounting reads: the request's key, and the budgets that bind it."""

    key_id: str | None = None
    budgets: tuple[Budget, ...] = ()


def key_id_of(share: Share) -> str | None:
    return share.key_id if isinstance(share, KeyShare) else None


def budgets_of(share: Share) -> tuple[Budget, ...]:
    return share.budgets if isinstance(share, KeyShare) else ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """A replica's wish to change what is set aside for one request. Each amount is a total, not a step."""

    holder: str  # names one try of the request on one replica
    number: int  # counts the holder's asks, since one that timed out may be committed after the next
    request_id: str
    failovers: int
    tenant: str
    key_id: str | None
    budgets: tuple[Budget, ...]
    deadline: float  # Unix time
    keep: Amount  # granted before, and still needed whatever the answer
    need: Amount  # the least that is of use
    want: Amount
    spent: Amount  # will not be given back, so no other request should wait for it


@dataclass(frozen=True, slots=True)
class Grant:
    amount: Amount | None  # from `need` to `want`; None if there is no room for `need`
    room: Amount  # the most that the request could hold now
    room_later: Amount  # and if the other running requests gave back all that they have not spent
    tightest: Budget  # the one to name in a refusal
    renews: datetime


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
