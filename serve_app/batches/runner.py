"""Find the batches whose turn it is and run them, in every ingress, and delete what has expired."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterable

from serve_app.accounting.background import in_background
from serve_app.accounting.store.database import DatabaseUnavailable
from serve_app.accounting.store.turns import TenantTurns
from serve_app.accounting.waiting import wait_at_most
from serve_app.batches.files import FileStore
from serve_app.batches.run import BatchRun
from serve_app.batches.store import Batch, BatchStore, LeaseLost
from serve_app.http.context import AppState
from serve_app.http.endpoint import Endpoint
from serve_app.http.routing import Route

logger = logging.getLogger(__name__)

POLL_S = 2.0
_SWEEP_S = 600.0
_LINES_PER_SLOT = 2  # so that a line waits at the replica when a slot comes free
_MIN_LINES, _MAX_LINES = 16, 1024  # that run at once, over all batches


class BatchRunner:
    def __init__(self, app: AppState, turns: TenantTurns, routes: Iterable[Route]) -> None:
        self._app, self._turns, self._store, self._files = app, turns, BatchStore(turns), FileStore(turns)
        self._routes = {route.path: route for route in routes if route.method == "POST"}
        self._runs: dict[str, BatchRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._lines_per_weight = 0.0

    def start(self) -> None:
        """Begin, on the running event loop."""
        self._tasks |= {in_background(self._claim_batches()), in_background(self._delete_expired())}

    async def close(self) -> None:
        """Stop, and leave the batches to another ingress or the next start."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _claim_batches(self) -> None:
        while True:
            self._app.batches_changed.clear()
            await _surviving(self._claim)
            await wait_at_most(self._app.batches_changed, POLL_S)

    async def _claim(self) -> None:
        for tenant, batch_id in await self._store.claimable():
            if batch_id not in self._runs and (batch := await self._store.claim(tenant, batch_id)):
                endpoint = Endpoint(self._app, self._routes[batch.endpoint])
                self._runs[batch_id] = BatchRun(batch, self._turns, endpoint, self._window)
                task = in_background(self._run(batch))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        if self._runs:
            health = await self._app.monitor.health()
            lines = min(
                max(_LINES_PER_SLOT * (health.slots_idle + health.slots_processing), _MIN_LINES), _MAX_LINES
            )
            self._lines_per_weight = lines / (sum(run.weight for run in self._runs.values()) or 1)

    def _window(self, weight: float) -> int:
        """Tenants share the lines that run at once by their weights, and each gets at least one."""
        return min(max(1, math.ceil(weight * self._lines_per_weight)), _MAX_LINES)

    async def _run(self, batch: Batch) -> None:
        try:
            await self._runs[batch.id].run()
            self._app.batches_changed.set()
        except* LeaseLost:
            logger.warning("Batch %s was taken over, since its lease had run out", batch.id)
        except* asyncio.CancelledError:
            with contextlib.suppress(DatabaseUnavailable):
                await self._store.release(batch)
        except* Exception:
            logger.exception("Batch %s met an error, and is tried again", batch.id)
        finally:
            del self._runs[batch.id]

    async def _delete_expired(self) -> None:
        while True:
            await _surviving(self._files.delete_expired)
            await _surviving(self._store.delete_old)
            await asyncio.sleep(_SWEEP_S)


async def _surviving(work: Callable[[], Awaitable[None]]) -> None:
    """Run one round of a loop that must go on whatever happens."""
    try:
        await work()
    except DatabaseUnavailable as error:
        logger.debug("Batches wait: %s", error)
    except Exception:
        logger.exception("Batches could not be looked after")
