"""How much of each budget is used, for the status page and the metrics."""

import asyncio
import time
from collections.abc import Collection
from decimal import Decimal

from sqlalchemy import Connection

from serve_app.accounting.background import run_to_end
from serve_app.accounting.budgets import Budget
from serve_app.accounting.store import holds
from serve_app.accounting.store.database import Database, DatabaseUnavailable

FRESH_S = 1.0
_WAIT_S = 1.0  # a scrape or a status page is most needed when the database is not well
_STALE_S = 300.0  # after which a figure is not shown, even while the next read is under way
_REST_FACTOR = 10  # a read is followed by a pause this many times as long
_BUDGETS_PER_QUERY = 5000  # each is a parameter, and databases limit those

Use = dict[tuple[str, str], Decimal]  # by a budget's account and name


class BudgetReports:
    """All callers share one read, so any number of them take little of the database's time."""

    def __init__(self, database: Database | None) -> None:
        self._database = database
        self._use: Use = {}
        self._read_at = self._due_at = 0.0
        self._reading: asyncio.Task[None] | None = None

    async def use(self, budgets: Collection[Budget]) -> Use:
        """`budgets` are all that the server has. One whose use cannot be known is left out."""
        if not (budgets and self._database):
            return {}
        if (self._reading is None or self._reading.done()) and time.monotonic() >= self._due_at:
            self._reading = run_to_end(self._read(self._database, list(budgets)))
        if self._reading:
            await asyncio.wait([self._reading], timeout=_WAIT_S)
        return self._use if time.monotonic() - self._read_at < _STALE_S else {}

    async def _read(self, database: Database, budgets: list[Budget]) -> None:
        began = time.monotonic()
        try:
            self._use = await database.read(lambda connection: _read_use(connection, budgets))
        except DatabaseUnavailable:
            self._use, self._due_at = {}, time.monotonic() + FRESH_S
        else:
            self._read_at = time.monotonic()
            self._due_at = self._read_at + max(FRESH_S, _REST_FACTOR * (self._read_at - began))


def _read_use(connection: Connection, budgets: list[Budget]) -> Use:
    use: Use = {}
    for start in range(0, len(budgets), _BUDGETS_PER_QUERY):
        spent = holds.spent(connection, set(budgets[start : start + _BUDGETS_PER_QUERY]), time.time())
        use |= {(budget.account, budget.name): amount for budget, amount in spent.items()}
    return use
