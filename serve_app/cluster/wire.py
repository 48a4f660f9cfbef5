"""What a replica sends the ingress during a call: results, heartbeats (None), and at most one exception.

A refusal travels as a value, because Ray logs a traceback for each exception that a replica raises.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from serve_app.cluster.failover import REFUSALS, ReplicaLost
from serve_app.replica.service import HandedBack, Unavailable

HEARTBEAT_S = 5.0

_END = object()


class ReplicaUnhealthy(RuntimeError):
    """The call reached a replica that had already failed, which is no fault of the request."""


async def with_heartbeat(
    results: AsyncGenerator[object, None], *, acknowledge: bool
) -> AsyncGenerator[object, None]:
    """Yield `results` with heartbeats among them. With `acknowledge`, begin with a heartbeat at once."""
    queue: asyncio.Queue[object] = asyncio.Queue(maxsize=1)

    async def pump() -> None:
        try:
            async with aclosing(results):
                async for result in results:
                    await queue.put(result)
        except Exception as error:
            await queue.put(error)
        await queue.put(_END)

    async def beat() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            await queue.put(None)

    if acknowledge:
        queue.put_nowait(None)
    tasks = [asyncio.create_task(pump()), asyncio.create_task(beat())]
    try:
        while (item := await queue.get()) is not _END:
            if isinstance(item, Unavailable):
                item = ReplicaLost()
            elif isinstance(item, Exception) and not isinstance(item, (*REFUSALS, HandedBack)):
                raise item
            yield item
    finally:
        for task in tasks:
            task.cancel()
