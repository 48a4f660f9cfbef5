"""Set part of a budget aside before the work, and give it back once the request's record is stored.

For each budget, its recorded use and its holds together never pass its limit. A request has a hold for each
replica that has tried it. Only one of their records will stand, so it counts with the largest of them, less
what its stored record has counted already.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, or_, select, update

from serve_app.accounting.budgets import NOTHING, PARTS, UNLIMITED, Amount, Ask, Budget, Grant, account_of
from serve_app.accounting.store.account_tables import holds
from serve_app.accounting.store.budget_use import RecordedUse
from serve_app.accounting.store.locks import lock
from serve_app.accounting.store.usage_tables import join_cost, records
from serve_app.accounting.usage import Usage

RENEW_S = 3.0  # how often a running request renews its hold
_SILENT_S = 3 * RENEW_S  # after which nobody waits for a hold to come back; it still counts
_LATE_S = 3600.0  # a record is dated at most this long after its request's deadline

_RECORD = [
    records.c[name] for name in ("time", "prompt_tokens", "output_tokens", "cost_micros", "cost_picos")
]
_HOLDS = (
    select(holds, *_RECORD)
    .outerjoin(records, records.c.request_id == holds.c.request_id)
    .where(
        or_(
            holds.c.tenant.in_(bindparam("tenants", expanding=True)),
            holds.c.key.in_(bindparam("keys", expanding=True)),
        )
    )
)
_HOLDS_OF = select(holds).where(holds.c.request_id.in_(bindparam("ids", expanding=True)))
_RECORD_OF = select(*_RECORD).where(records.c.request_id == bindparam("id"))
_INSERT = insert(holds)
_UPDATE = update(holds).where(holds.c.holder == bindparam("id"))
_DELETE = delete(holds).where(holds.c.holder == bindparam("id"))


@dataclass(slots=True)
class _Hold:
    amount: Amount
    spent: Amount
    number: int
    renewed: float
    until: float  # the latest that its record can be dated


@dataclass(slots=True)
class _Request:
    accounts: set[str]
    holds: dict[str, _Hold] = field(default_factory=dict)  # by holder
    recorded: Amount = NOTHING
    recorded_on: date = date.min

    def read_record(self, row: Row[Any] | None) -> None:
        if row is not None and row.time is not None:
            cost = join_cost(row.cost_micros, row.cost_picos)
            self.recorded, self.recorded_on = (
                Amount(row.prompt_tokens + row.output_tokens, cost),
                row.time.date(),
            )

    def counted(self, budget: Budget, today: date) -> Decimal:
        """How much of this request is in the budget's recorded use."""
        return budget.part_of(self.recorded if self.recorded_on >= budget.first_day(today) else NOTHING)

    def claim(self, budget: Budget, today: date, now: float) -> tuple[Decimal, Decimal]:
        """What it takes from a budget beyond its record, and how much of that it may soon give back."""
        began = budget.began(today).timestamp()
        held = spent = counted = self.counted(budget, today)
        for hold in self.holds.values():
            if hold.until >= began:
                held = max(held, budget.part_of(hold.amount))
                spent = max(
                    spent, budget.part_of(hold.spent if hold.renewed > now - _SILENT_S else hold.amount)
                )
        return held - counted, max(held - spent, Decimal(0))


class _Books:
    """Some budgets, with their recorded use and their holds, for the length of one transaction."""

    def __init__(self, connection: Connection, budgets: set[Budget], now: float) -> None:
        self._now, self._today = now, datetime.fromtimestamp(now, UTC).date()
        self._use = RecordedUse(connection, budgets, self._today)
        self.requests: dict[str, _Request] = {}
        self.obsolete: list[str] = []  # holders
        owners = {
            "tenants": list({budget.tenant for budget in budgets if not budget.key_id}),
            "keys": list({budget.key_id for budget in budgets if budget.key_id}),
        }
        month_began = datetime(self._today.year, self._today.month, 1, tzinfo=UTC).timestamp()
        for row in connection.execute(_HOLDS, owners):
            until = max(row.deadline, row.renewed) + _LATE_S
            if until < month_began:
                self.obsolete.append(row.holder)
                continue
            request = self.requests.setdefault(row.request_id, _Request(_accounts(row.tenant, row.key)))
            request.read_record(row)
            amount, spent = (
                Amount(row.tokens, Decimal(row.cost)),
                Amount(row.spent_tokens, Decimal(row.spent_cost)),
            )
            request.holds[row.holder] = _Hold(amount, spent, row.number, row.renewed, until)
        self._budgets: defaultdict[str, list[Budget]] = defaultdict(list)  # by account
        for budget in budgets:
            self._budgets[budget.account].append(budget)
        self._held = dict.fromkeys(budgets, Decimal(0))
        self._returning = dict.fromkeys(budgets, Decimal(0))
        for request in self.requests.values():
            self.count(request, +1)

    def count(self, request: _Request, sign: int) -> None:
        """Add a request's claim to the sums, or take it out."""
        for account in request.accounts:
            for budget in self._budgets[account]:
                held, returning = request.claim(budget, self._today, self._now)
                self._held[budget] += sign * held
                self._returning[budget] += sign * returning

    def spent(self, budget: Budget) -> Decimal:
        return self._use.of(budget) + self._held[budget] - self._returning[budget]

    def grant(self, ask: Ask, request: _Request) -> Grant:
        """Decide an ask, while its own request is taken out of the sums."""
        room = room_later = UNLIMITED
        limits = []
        for budget in ask.budgets:
            free = budget.limit - self._use.of(budget) - self._held[budget]
            counted = request.counted(budget, self._today)
            # What a request holds stays its own, even if the limit has been lowered since.
            own = request.claim(budget, self._today, self._now)[0]
            later = counted + max(own, free + self._returning[budget])
            room, room_later = budget.cap(room, counted + max(own, free)), budget.cap(room_later, later)
            limits.append(
                (not budget.cap(UNLIMITED, later).covers(ask.need), budget.renews(self._today), budget)
            )
        # Of the budgets that fall short, name the one that renews last.
        _, renews, tightest = max(limits, key=lambda limit: limit[:2])
        amount = None
        if room.covers(ask.need):
            amount = ask.want.min(ask.need + (room - ask.need) // PARTS)
        return Grant(amount, room, room_later, tightest, renews)


def reserve(connection: Connection, asks: Sequence[Ask], now: float) -> list[Grant]:
    """Answer each ask in turn, and change its hold to what was granted, or else to what it keeps."""
    lock(connection, (account for ask in asks for account in _accounts(ask.tenant, ask.key_id)))
    books = _Books(connection, {budget for ask in asks for budget in ask.budgets}, now)
    grants, inserts, updates, deletes = [], [], [], books.obsolete
    for ask in asks:
        request = books.requests.get(ask.request_id)
        if request is None:
            request = books.requests[ask.request_id] = _Request(_accounts(ask.tenant, ask.key_id))
            if ask.failovers:
                request.read_record(connection.execute(_RECORD_OF, {"id": ask.request_id}).first())
        books.count(request, -1)
        grant, hold = books.grant(ask, request), request.holds.get(ask.holder)
        amount = grant.amount or (ask.keep.min(hold.amount) if hold else NOTHING)
        if (ask.number <= hold.number) if hold else (ask.keep != NOTHING):
            # The ask was overtaken by a later one, or the request has been settled.
            grant = Grant(None, NOTHING, NOTHING, grant.tightest, grant.renews)
        elif amount != NOTHING:
            request.holds[ask.holder] = _Hold(
                amount, ask.spent, ask.number, now, max(ask.deadline, now) + _LATE_S
            )
            values = _changing_columns(ask, amount, now)
            if hold:
                updates.append(values | {"id": ask.holder})
            else:
                inserts.append(values | _fixed_columns(ask))
        elif hold:
            del request.holds[ask.holder]
            deletes.append(ask.holder)
        books.count(request, +1)
        grants.append(grant)
    for statement, rows in (
        (_INSERT, inserts),
        (_UPDATE, updates),
        (_DELETE, [{"id": id} for id in deletes]),
    ):
        if rows:
            connection.execute(statement, rows)
    return grants


def spent(connection: Connection, budgets: set[Budget], now: float) -> dict[Budget, Decimal]:
    """What each budget has lost for good: its recorded use, and what its holds will not give back."""
    books = _Books(connection, budgets, now)
    return {budget: books.spent(budget) for budget in budgets}


def settle(connection: Connection, usages: Iterable[Usage]) -> None:
    """End the holds that these records, one for each request, make needless. Call it last when storing them.

    An incomplete record ends none. It is what a killed replica had noted, and the client may have received
    more. If no complete one ever comes, the hold counts as spent for the rest of its day and month.
    """
    last_try = {usage.request_id: usage.failovers if usage.complete else -1 for usage in usages}
    if rows := connection.execute(_HOLDS_OF, {"ids": list(last_try)}).all():
        # `reserve` reads the totals and the holds in turn, and must not see this commit between the two.
        lock(connection, (account for row in rows for account in _accounts(row.tenant, row.key)))
        if ended := [{"id": row.holder} for row in rows if row.failovers <= last_try[row.request_id]]:
            connection.execute(_DELETE, ended)


def _accounts(tenant: str, key_id: str | None) -> set[str]:
    return {tenant, account_of(tenant, key_id or None)}


def _fixed_columns(ask: Ask) -> dict[str, object]:
    names = ("holder", "request_id", "failovers", "tenant", "deadline")
    return {name: getattr(ask, name) for name in names} | {"key": ask.key_id or ""}


def _changing_columns(ask: Ask, amount: Amount, now: float) -> dict[str, object]:
    return {
        "number": ask.number,
        "tokens": amount.tokens,
        "cost": str(amount.cost),
        "spent_tokens": ask.spent.tokens,
        "spent_cost": str(ask.spent.cost),
        "renewed": now,
    }
