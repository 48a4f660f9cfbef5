"""Clients of the ledger and of the models, which call their deployments through Ray Serve handles."""

import asyncio
import contextvars
import logging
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
from serve_app.accounting.background import in_background, run_to_end
from serve_app.accounting.buckets import Quota, RateDecision
from serve_app.accounting.reports import ReplicaOverview, Report, ReportReply
from serve_app.accounting.usage import UsageCounter
from serve_app.cluster.dispatch import Dispatch, Router
from serve_app.cluster.embedded.ray_internals import CALL_BROKE, grpc_method
from serve_app.cluster.failover import (
    GAVE_UP,
    RETRY_DELAY_S,
    FailoverRecorder,
    ReplicaLost,
    with_failover,
)
from serve_app.cluster.placement import Affinity, prefix_keys, rebalance
from serve_app.cluster.silence import SilenceWatch
from serve_app.cluster.suspects import Suspects, Suspicion
from serve_app.cluster.versions import edition
from serve_app.cluster.wire import ReplicaUnhealthy
from serve_app.config.server import ModelConfig
from serve_app.replica.service import EmbeddingRequest, Embeddings, ModelFailed, Unavailable

logger = logging.getLogger(__name__)

_FIRST_BATCH_S = 10.0  # after which a stream with no replica yet starts, so that keep-alives can flow
_CONTROL_TIMEOUT_S = 10.0  # for calls that a replica answers at once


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

    async def spent_tokens(self, accounts: list[str]) -> list[float]:
        return cast(list[float], await _send(self._call, "spent_tokens", accounts))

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
        self._hand_back, self._works = grpc_method(handle, "hand_back"), grpc_method(handle, "works")
        self._drop_cache = grpc_method(handle, "drop_cache")
        self.model, self._recorder, self.edition = model, recorder, edition(model)
        self.is_retired = False  # an edit of the config has replaced or removed it
        self._window: asyncio.Task[int] | None = None
        self._silence = SilenceWatch(self._move_queued)
        self._suspects = Suspects()
        self._handing_back: set[str] = set()  # replicas

    async def window(self) -> int:
        """A burst of first requests shares one call."""
        if self._window is None or (self._window.done() and self._window.exception()):
            self._window = run_to_end(self._result("window"))
        return await asyncio.shield(self._window)

    def generate(self, request: GenerationRequest, *, stream: bool) -> AsyncGenerator[list[Delta], None]:
        keys = prefix_keys(request) if self.model.replicas.max > 1 else ()

        def attempt(remainder: GenerationRequest, earlier: UsageCounter | None) -> AsyncGenerator[Any, None]:
            # After a loss a whole response comes in batches too, since its progress shows it to be harmless.
            arguments = (remainder, stream or bool(earlier and earlier.failovers), earlier)
            # A request that was handed back goes to the least loaded replica, whatever its prefix.
            preferred = () if earlier and not earlier.failovers else keys
            return self._call("generate", request.deadline, arguments, preferred, begin_early=stream)

        return with_failover(request, attempt, self.model.name, self._recorder, self._suspects)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        return cast(Embeddings, await self._result("embed", request, deadline=request.deadline))

    async def drop_cache(self, tenant: str, replica: str) -> bool:
        return await _ask(self._drop_cache, tenant, to_replica=replica) == replica

    async def works(self) -> bool:
        """Whether a replica answers, and has not failed."""
        return bool(await _ask(self._works))

    async def _result(self, method: str, *arguments: object, deadline: float = 0.0) -> Any:
        """Call a method that has a single result, starting again if its replica is lost."""
        deadline = deadline or time.time() + self.model.request_timeout
        suspicion = Suspicion(self._suspects)
        while time.time() < deadline and await suspicion.begin(deadline):
            try:
                result = None
                async with aclosing(self._call(method, deadline, arguments)) as messages:
                    async for message in messages:
                        suspicion.advance(0)
                        result = result if message is None else message
                return result
            except ReplicaLost as loss:
                if suspicion.is_to_blame(loss.replica):
                    raise Unavailable(GAVE_UP) from None
                self._recorder.record_failover(self.model.name)
            finally:
                suspicion.end()
            await asyncio.sleep(RETRY_DELAY_S)
        raise self._not_ready()

    async def _call(
        self,
        method: str,
        deadline: float,
        arguments: tuple[object, ...],
        keys: Affinity = (),
        *,
        begin_early: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Yield the messages of a call to one replica. Closing the generator cancels the call."""
        while True:
            dispatch = Dispatch()  # its context is a fresh one, for the same reason as in `_send`
            response = dispatch.context().run(
                self._methods[method].remote, *arguments, prefix_keys=keys, edition=self.edition
            )
            first = asyncio.ensure_future(_receive(response))
            try:
                while not first.done():
                    # Wait a second at least, so that the replica can time the request out and record it.
                    wait_s = min(max(deadline - time.time(), 1.0), _FIRST_BATCH_S)
                    await self._silence.wait(dispatch, asyncio.wait([first], timeout=wait_s), deadline)
                    if not first.done() and time.time() >= deadline:
                        raise self._not_ready()
                    # A call that is with a replica waits for its answer, which may be a refusal.
                    if not first.done() and begin_early and dispatch.replica is None:
                        begin_early = False
                        yield []
                message = first.result()
                while message is not _END:
                    self._silence.heard(dispatch)
                    if isinstance(message, Exception):
                        raise message
                    yield message
                    message = await self._silence.wait(dispatch, _receive(response), deadline)
                return
            except ReplicaLost as loss:
                loss.replica = dispatch.replica if dispatch.accepted else None
                raise
            except ReplicaUnhealthy:
                if self.is_retired:
                    raise Unavailable(f"{self.model.name} has just been replaced.") from None
                await asyncio.sleep(RETRY_DELAY_S)
            except DeploymentUnavailableError:
                raise ModelFailed(self.model.name) from None
            finally:
                response.cancel()
                # Ray can cancel a call that it has just sent only through its reader, so let that run once.
                asyncio.get_running_loop().call_soon(first.cancel)
                first.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _not_ready(self) -> Unavailable:
        return Unavailable(f"No replica of {self.model.name} became ready in time.")

    def _move_queued(self, router: Router) -> None:
        """Ask replicas with a queue to hand requests back, if another has room. Their callers resend them."""
        for replica, keep in rebalance(router.answering()).items():
            if replica not in self._handing_back:
                self._handing_back.add(replica)
                in_background(self._ask_to_hand_back(replica, keep))

    async def _ask_to_hand_back(self, replica: str, keep: int) -> None:
        try:
            await _ask(self._hand_back, keep, to_replica=replica)  # asked again as long as it has a queue
        finally:
            self._handing_back.remove(replica)


async def _ask(method: DeploymentHandle, *args: object, **kwargs: object) -> object:
    """Make a call that no request depends on. None if it fails, in whatever way."""
    response = _send(method, *args, **kwargs)
    try:
        async with asyncio.timeout(_CONTROL_TIMEOUT_S):
            return await response
    except Exception as error:
        logger.debug("A replica did not answer: %r", error)
        return None
    finally:
        response.cancel()


_END = object()


async def _receive(response: Any) -> Any:
    try:
        return await response.__anext__()
    except StopAsyncIteration:
        return _END
    except BackPressureError:
        raise Overloaded("replica") from None
    except (RayActorError, TaskCancelledError, grpc.RpcError) as error:
        raise ReplicaLost from error
    except RuntimeError as error:
        if str(error).startswith(CALL_BROKE):
            raise ReplicaLost from error
        raise
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise ReplicaLost from None  # the cancellation is the replica's, as it is torn down
