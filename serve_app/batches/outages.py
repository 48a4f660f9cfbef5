"""Wait out an outage of the database, for work that has no client waiting and much to lose."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from serve_app.accounting.store.database import DatabaseUnavailable

T = TypeVar("T")

_RETRY_S = 1.0


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except DatabaseUnavailable:
            await asyncio.sleep(_RETRY_S)
