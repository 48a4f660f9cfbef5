"""A wait that an event can end early."""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    """Return once `event` is set, or after `timeout_s`, whichever comes first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
