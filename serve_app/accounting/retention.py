"""Delete the usage records and the stored responses that have outlived their time."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta
from functools import partial

from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.store.responses import delete_old_responses
from serve_app.accounting.store.usage_writes import delete_old_records

_PERIOD_S = 600.0
_PAUSE_S = 0.2  # between batches, in which other writers get their turn


def kept_since(retention_days: int) -> datetime:
    return datetime.now(UTC) - timedelta(days=retention_days)


async def delete_expired(database: Database, retention_days: int) -> None:
    while await database.write(partial(delete_old_records, before=kept_since(retention_days))):
        await asyncio.sleep(_PAUSE_S)


async def delete_expired_responses(database: Database, retention_days: int) -> None:
    while await database.write(partial(delete_old_responses, before=kept_since(retention_days).timestamp())):
        await asyncio.sleep(_PAUSE_S)


async def keep_deleting_expired(database: Database, usage_days: int, response_days: int) -> None:
    while True:
        with contextlib.suppress(DatabaseUnavailable):  # the writers of records report an outage
            await delete_expired(database, usage_days)
            await delete_expired_responses(database, response_days)
        await asyncio.sleep(_PERIOD_S)
