"""The requests that a replica has in its engine, and which of them could move to another replica."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from model_runtime.status import EngineStatus
from serve_app.replica.job import Job

MOVABLE_AFTER_S = 1.0  # a shorter wait is not worth the loss of a cached prefix


class Submitted:
    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Job, asyncio.Future[None]]] = {}  # by request id, with when each leaves

    @contextlib.asynccontextmanager
    async def holding(self, job: Job) -> AsyncIterator[bool]:
        """Wait until no other attempt at the request is in the engine. False if `job` is cancelled first.

        A replica that was silent can get a request again, and cancelling the old attempt would end both.
        """
        request_id = job.request.request_id
        while other := self._jobs.get(request_id):
            await asyncio.wait([other[1], job.disconnected], return_when=asyncio.FIRST_COMPLETED)
            if job.disconnected.done():
                yield False
                return
        self._jobs[request_id] = (job, asyncio.Future())
        try:
            yield True
        finally:
            self._jobs.pop(request_id)[1].set_result(None)

    def movable(self, status: EngineStatus) -> list[Job]:
        """Those that wait for their first slot here and are not flex, the newest first."""
        running = {slot.request_id for slot in status.slots}
        arrived_by = time.monotonic() - MOVABLE_AFTER_S
        return [
            job
            for request_id, (job, _) in reversed(self._jobs.items())
            if request_id not in running
            and not job.request.flex
            and len(job.request.prompt)
            <= job.request.context.n_ctx  # or it would be read again from its start
            and job.arrived <= arrived_by
            and job.outbox.first_token_at is None
            and not job.hand_back.done()
        ]
