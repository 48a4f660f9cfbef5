"""Keep the levels of the ledger's buckets in the database, so that a restart wipes no debt."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from sqlalchemy import Connection, delete, or_, select

from serve_app.accounting.buckets import Level, Quota
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.store.account_tables import buckets
from serve_app.accounting.store.database import Database, DatabaseUnavailable, insert

PERIOD_S = 1.0


class SavedBuckets:
    def __init__(self, ledger: Ledger, database: Database) -> None:
        self._ledger, self._database = ledger, database
        self._restored = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.sync()

    async def sync(self) -> None:
        """Save the levels that changed. The first call that reaches the database also restores them."""
        ledger, changed = self._ledger, set[str]()
        try:
            if not self._restored:
                for account, (level, saved) in (await self._database.write(_load)).items():
                    ledger.restore(account, level, max(0.0, time.time() - saved))
                self._restored = True
            changed, ledger.changed_accounts = ledger.changed_accounts, set()
            if levels := ledger.levels(changed):
                await self._database.write(partial(_save, levels=levels, now=time.time()))
        except DatabaseUnavailable:  # the writers of records report an outage
            ledger.changed_accounts |= changed


def _load(connection: Connection) -> dict[str, tuple[Level, float]]:
    """Also deletes the rows of buckets that have drained."""
    minutes = (time.time() - buckets.c.saved) / 60
    drained = [
        or_(limit.is_(None), spent <= minutes * limit)
        for spent, limit in (
            (buckets.c.spent_requests, buckets.c.requests_per_minute),
            (buckets.c.spent_tokens, buckets.c.tokens_per_minute),
        )
    ]
    connection.execute(delete(buckets).where(*drained))
    return {
        row.account: (
            Level(
                Quota(row.requests_per_minute, row.tokens_per_minute), row.spent_requests, row.spent_tokens
            ),
            row.saved,
        )
        for row in connection.execute(select(buckets))
    }


def _save(connection: Connection, levels: Mapping[str, Level], now: float) -> None:
    rows = [
        {
            "account": account,
            "requests_per_minute": level.quota.requests_per_minute,
            "tokens_per_minute": level.quota.tokens_per_minute,
            "spent_requests": level.spent_requests,
            "spent_tokens": level.spent_tokens,
            "saved": now,
        }
        for account, level in sorted(levels.items())
    ]
    statement = insert(connection, buckets)
    replaced = {name: statement.excluded[name] for name in rows[0] if name != "account"}
    connection.execute(statement.on_conflict_do_update(index_elements=["account"], set_=replaced), rows)
