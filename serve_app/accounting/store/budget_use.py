"""How much of each budget the stored usage records have used."""

from collections.abc import Collection
from datetime import date
from decimal import Decimal
from typing import Any

from sqlalchemy import Column, Connection, Select, bindparam, case, func, select

from serve_app.accounting.budgets import Budget
from serve_app.accounting.store.usage_tables import by_day, join_cost


def _sums(owner: Column[str]) -> Select[*tuple[Any, ...]]:
    tokens = by_day.c.prompt_tokens + by_day.c.output_tokens
    of_today = case((by_day.c.day >= bindparam("today"), tokens), else_=0)
    return (
        select(owner, *map(func.sum, (of_today, tokens, by_day.c.cost_micros, by_day.c.cost_picos)))
        .where(owner.in_(bindparam("owners", expanding=True)), by_day.c.day >= bindparam("first"))
        .group_by(owner)
    )


_BY_TENANT, _BY_KEY = _sums(by_day.c.tenant), _sums(by_day.c.key)


class RecordedUse:
    """Reads the use of `budgets` in their current periods. A gateway's key counts for all its tenants."""

    def __init__(self, connection: Connection, budgets: Collection[Budget], today: date) -> None:
        self._used: dict[tuple[bool, str, str], Decimal] = {}
        for of_key, query in ((False, _BY_TENANT), (True, _BY_KEY)):
            if owners := {each.key_id or each.tenant for each in budgets if bool(each.key_id) == of_key}:
                values = {"owners": list(owners), "today": today, "first": today.replace(day=1)}
                for owner, day, month, micros, picos in connection.execute(query, values):
                    self._used[of_key, owner, "tokens_per_day"] = Decimal(day)
                    self._used[of_key, owner, "tokens_per_month"] = Decimal(month)
                    self._used[of_key, owner, "spend_per_month"] = join_cost(int(micros), int(picos))

    def of(self, budget: Budget) -> Decimal:
        return self._used.get((bool(budget.key_id), budget.key_id or budget.tenant, budget.name), Decimal(0))
