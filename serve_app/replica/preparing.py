"""Runs slow calls to the engine, such as those that compile a grammar, in a pool that tenants share."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from model_runtime.engine.host_pool import HostPool
from model_runtime.errors import EngineStopped, Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, GenerationRequest, StopReason
from model_runtime.sampling.grammar import MAX_WORKERS
from model_runtime.sampling.rules import batch_key, is_slow_to_prepare

QUICK_COMPILE_S = 0.1  # of processor time; an ordinary schema takes a tenth of this


class Preparing:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self._pool = HostPool("compile", MAX_WORKERS // 2)  # so that no thread waits for a worker process
        self._queued: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}  # by tier and tenant

    def waiting(self) -> Counter[str]:
        """By tenant, without flex requests."""
        return self._queued[False]

    async def call(
        self,
        call: Callable[[GenerationRequest], None],
        request: GenerationRequest,
        disconnected: asyncio.Future[None],
    ) -> StopReason | None:
        """Raises what `call` does, or Overloaded. If the request ends before the call begins, returns why."""
        if not is_slow_to_prepare(request):
            call(request)
            return None
        share, queued = request.share, self._queued[request.flex]
        if queued[share.tenant] >= MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        if queued.total() >= MAX_WAITING:
            raise Overloaded("replica")
        account, work = (share.tenant, request.flex), partial(call, request)
        task = self._pool.submit(account, share.weight, batch_key(request), work, QUICK_COMPILE_S)
        done = asyncio.wrap_future(task)
        queued[share.tenant] += 1
        try:
            timeout_s = request.deadline - time.time()
            await asyncio.wait([done, disconnected], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if task.cancelled():
                raise EngineStopped
            if task.cancel():
                return "cancelled" if disconnected.done() else "timeout"
            await done  # a compilation that has begun has a time limit of its own
            return None
        finally:
            queued -= Counter([share.tenant])

    def close(self) -> None:
        self._pool.close()
