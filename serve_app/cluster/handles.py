"""Clients of the ledger and of the models, which call their deployments through Ray Serve handles."""

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, cast

import grpc  # type: ignore[import-untyped]
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from model_runtime.errors import Overloaded
from model_runtime.request import Delta, GenerationRequest
from serve_app.accounting.admissions import Admission, AdmissionBatcher
from serve_app.accounting.buckets import Quota, RateDecision
from serve_app.accounting.reports import ReplicaOverview, Report, ReportReply
from serve_app.accounting.usage import UsageCounter
from serve_app.cluster.dispatch import Dispatch
from serve_app.cluster.embedded.ray_internals import grpc_method
from serve_app.cluster.failover import (
    GAVE_UP,
    MAX_LOSSES,
    RETRY_DELAY_S,
    FailoverRecorder,
    ReplicaLost,
    with_failover,
)
from serve_app.cluster.placement import prefix_keys
from serve_app.cluster.wire import SILENCE_S, ReplicaUnhealthy
from serve_app.config.server import ModelConfig
from serve_app.replica.service import EmbeddingRequest, Embeddings, Unavailable

_FIRST_BATCH_S = 10.0  # after which a stream with no replica yet starts, so that keep-alives can flow


def _send(method: DeploymentHandle, *args: object, **kwargs: object) -> Any:
    """Call in an empty context. In an HTTP request's, Ray would reuse its id and route by its headers."""
    return contextvars.Context().run(method.remote, *args, **kwargs)


class RemoteLedger:
    """Calls the ledger deployment through a Ray Serve handle."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._call = grpc_method(handle, "call")
        self._admissions = AdmissionBatcher(self._admit_all)

    async def admit(self, tenant: str, quota: Quota) -> RateDecision:
        return await self._admissions.admit(tenant, quota)

    async def _admit_all(self, admissions: list[Admission]) -> list[RateDecision]:
        return cast(list[RateDecision], await _send(self._call, "admit_all", admissions))

    async def report(self, report: Report) -> ReportReply:
        return cast(ReportReply, await _send(self._call, "report", report))

    async def overview(self) -> ReplicaOverview:
        return cast(ReplicaOverview, await _send(self._call, "overview"))

    async def metrics(self) -> bytes:
        return cast(bytes, await _send(self._call, "metrics"))


class RemoteModel:
    """Calls a model's replicas, with failover. The model's kind decides which methods the routes use."""

    def __init__(self, handle: DeploymentHandle, model: ModelConfig, recorder: FailoverRecorder) -> None:
        self._methods = {
            name: grpc_method(handle, name, stream=True) for name in ("window", "generate", "embed")
        }
        self._model, self._recorder = model, recorder
        self._window = 0

    async def window(self) -> int:
        self._window = self._window or await self._result("window")
        return self._window

    def generate(self, request: GenerationRequest, *, stream: bool) -> AsyncGenerator[list[Delta], None]:
        keys = prefix_keys(request) if self._model.replicas.max > 1 else ()

        def attempt(remainder: GenerationRequest, earlier: UsageCounter | None) -> AsyncGenerator[Any, None]:
            arguments = (remainder, stream, earlier)
            return self._call("generate", request.deadline, arguments, keys, begin_early=stream)

        return with_failover(request, attempt, self._model.name, self._recorder)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        return cast(Embeddings, await self._result("embed", request))

    async def _result(self, method: str, *arguments: object) -> Any:
        """Call a method that has a single result, starting again if its replica is lost."""
        deadline = time.time() + self._model.request_timeout
        for losses in range(MAX_LOSSES):
            if losses:
                self._recorder.record_failover(self._model.name)
            try:
                async with aclosing(self._call(method, deadline, arguments)) as messages:
                    (result,) = [message async for message in messages if message is not None]
                return result
            except ReplicaLost:
                continue
        raise Unavailable(GAVE_UP)

    async def _call(
        self,
        method: str,
        deadline: float,
        arguments: tuple[object, ...],
        keys: tuple[int, ...] = (),
        *,
        begin_early: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Yield the messages of a call to one replica. Closing the generator cancels the call."""
        while True:
            dispatch = Dispatch()  # its context is a fresh one, for the same reason as in `_send`
            response = dispatch.context().run(self._methods[method].remote, *arguments, prefix_keys=keys)
            first = asyncio.ensure_future(_receive(response))
            try:
                start_by = min(deadline, time.time() + _FIRST_BATCH_S)
                if begin_early and not await _arrives(first, start_by, dispatch):
                    yield []
                if not await _arrives(first, deadline, dispatch):
                    raise Unavailable(f"No replica of {self._model.name} became ready in time.")
                message = first.result()
                while message is not _END:
                    yield message
                    try:
                        async with asyncio.timeout(SILENCE_S):
                            message = await _receive(response)
                    except TimeoutError:
                        dispatch.mark_unavailable()
                        raise ReplicaLost from None
                return
            except ReplicaUnhealthy:
                await asyncio.sleep(RETRY_DELAY_S)
            except DeploymentUnavailableError:
                raise Unavailable(f"{self._model.name} could not start; the server's log says why.") from None
            finally:
                response.cancel()
                # Ray can cancel a call that it has just sent only through its reader, so let that run once.
                asyncio.get_running_loop().call_soon(first.cancel)
                first.add_done_callback(lambda task: task.cancelled() or task.exception())


_END = object()


async def _arrives(message: asyncio.Future[Any], by: float, dispatch: Dispatch) -> bool:
    """Whether `message` arrives by the Unix time `by`. Raises ReplicaLost if its replica stays silent.

    Time spent waiting for a replica to start does not count as silence.
    """
    # Wait a second at least, so that the replica can time the request out itself and write its record.
    by = max(by, time.time() + 1.0)
    while not message.done() and (left_s := by - time.time()) > 0:
        if dispatch.age_s >= SILENCE_S:
            dispatch.mark_unavailable()
            raise ReplicaLost
        await asyncio.wait([message], timeout=min(left_s, SILENCE_S - dispatch.age_s))
    return message.done()


async def _receive(response: Any) -> Any:
    try:
        message = await response.__anext__()
    except StopAsyncIteration:
        return _END
    except BackPressureError:
        raise Overloaded("replica") from None
    except (RayActorError, TaskCancelledError, grpc.RpcError) as error:
        raise ReplicaLost from error
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise ReplicaLost from None  # the cancellation is the replica's, as it is torn down
    if isinstance(message, Exception):
        raise message
    return message
