"""Read usage reports from the database, so that they crowd out neither its other readers nor each other."""

import asyncio
from collections import defaultdict
from functools import partial

from model_runtime.errors import InvalidRequest
from serve_app.accounting.background import run_to_end
from serve_app.accounting.store.database import Database
from serve_app.accounting.store.usage_reads import Selection, Total, read_totals

MAX_ROWS = 100_000
_TIMEOUT_S = 20.0
_AT_ONCE = 2  # fewer than the database's threads for reads


class UsageReports:
    """Each tenant has one report read at a time, and tenants take turns."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, database: Database, selection: Selection, reader: str) -> list[Total]:
        """`reader` is the tenant that asks. Raises InvalidRequest or DatabaseUnavailable."""
        lock = self._tenant_locks[reader]
        await lock.acquire()
        # A query cannot be cancelled, so it keeps its turn even if the client hangs up.
        reading = run_to_end(self._read_in_turn(database, selection))
        reading.add_done_callback(lambda _: lock.release())
        totals = await asyncio.shield(reading)
        if len(totals) > MAX_ROWS:
            message = f"This report has over {MAX_ROWS:,} rows. Ask for fewer groups, days or tenants."
            raise InvalidRequest(message, "group_by", "report_too_large")
        return totals

    async def _read_in_turn(self, database: Database, selection: Selection) -> list[Total]:
        async with self._turns:
            return await database.read(
                partial(read_totals, selection=selection, limit=MAX_ROWS + 1), _TIMEOUT_S
            )
