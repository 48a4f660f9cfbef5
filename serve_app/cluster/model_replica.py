"""One replica of one model, as a Ray Serve deployment."""

import asyncio
import gc
import logging
import math
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import cast

from ray import serve
from ray.serve.handle import DeploymentHandle

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.request import GenerationRequest
from model_runtime.startup.host import allowed_cores, has_gpu
from serve_app.accounting.background import in_background
from serve_app.accounting.store.database import open_database
from serve_app.accounting.usage import UsageCounter
from serve_app.cluster import scaling, versions
from serve_app.cluster.console import READY, Console
from serve_app.cluster.handles import RemoteLedger
from serve_app.cluster.placement import Conversation, Conversations
from serve_app.cluster.settings import DeployTarget
from serve_app.cluster.start_errors import start_errors_as_one_line
from serve_app.cluster.wire import ReplicaUnhealthy, with_heartbeat
from serve_app.config.server import ModelConfig, ServerConfig
from serve_app.replica.base import Replica
from serve_app.replica.compiling import compiling_ahead
from serve_app.replica.embedding import CPU_TURN_TOKENS, GPU_TURN_TOKENS, EmbeddingReplica
from serve_app.replica.generating import GeneratingReplica
from serve_app.replica.service import EmbeddingRequest

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 1.0


class ModelReplica:
    """`prefix_keys` and `to_replica` are for the router, which sees only a call's arguments."""

    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, model: ModelConfig, target: DeployTarget, ledger: DeploymentHandle
    ) -> None:
        self._model, self._edition = model, versions.edition(model)
        self._id: str = serve.get_replica_context().replica_id.unique_id
        self._calls, self._conversations = 0, Conversations()
        self._last_used = time.monotonic()
        console = Console(target.console, config)
        # Embedded, the command has begun to compile already.
        with start_errors_as_one_line(), compiling_ahead([] if target.embedded else [model]):
            # Load on a thread, so that the event loop can answer Ray's controller meanwhile.
            self._replica = await asyncio.to_thread(self._load, config, target, RemoteLedger(ledger), console)
        # Exempt what loading left behind from garbage collection, where it would hold up a step.
        gc.collect()
        gc.freeze()
        self._replica.start()
        self._watcher = in_background(self._watch())

    def _load(
        self, config: ServerConfig, target: DeployTarget, ledger: RemoteLedger, console: Console
    ) -> Replica:
        """Load the model as a `Replica` of its kind. Late imports keep PyTorch out of the driver."""
        model = self._model
        progress = partial(console.progress, model.name)
        path = resolve(model.model, model.revision, progress)
        progress("starting", 0, 0)
        cores = allowed_cores()  # a thread without a core of its own would hold up every step
        threads = min(model.threads or max(1, cores // (model.replicas.max if target.embedded else 1)), cores)
        kind = checkpoint_kind(path)
        model.check_kind(kind)
        database = open_database(config.database)
        if kind is not ModelKind.GENERATING:
            from model_runtime.pooling.loading import load_pooling_model

            on_gpu = model.kernels in ("auto", "gpu") and has_gpu()
            if model.kernels == "gpu" and not on_gpu:
                raise StartError("--kernels gpu needs a GPU, and PyTorch finds none")
            kernels = "gpu" if on_gpu else "cpu" if model.kernels == "auto" else model.kernels
            embedder = load_pooling_model(path, threads, kernels)
            progress(READY, 1, 1)
            logger.info("%s: replica %s is ready, as %s", model.name, self._id, kind.noun)
            return EmbeddingReplica(
                embedder,
                model.name,
                self._id,
                ledger,
                usage_log=config.usage_log,
                database=database,
                price=model.price,
                turn_tokens=GPU_TURN_TOKENS if on_gpu else CPU_TURN_TOKENS,
                deterministic=model.deterministic,
            )

        from model_runtime.startup.build import start_engine

        engine = start_engine(replace(model.runtime_options(), threads=threads), progress)
        progress(READY, 1, 1)
        logger.info("%s: replica %s is ready: %s", model.name, self._id, engine.description)
        return GeneratingReplica(
            engine,
            model.name,
            self._id,
            ledger,
            stream_interval_ms=model.stream_interval_ms,
            usage_log=config.usage_log,
            database=database,
            price=model.price,
        )

    async def reconfigure(self, user_config: dict[str, str]) -> None:
        """Take up the edits that need no new replica."""
        self._model = versions.from_user_config(user_config)
        self._replica.set_price(self._model.price)
        if isinstance(self._replica, GeneratingReplica):
            self._replica.set_adapters(self._model.runtime_options().adapters)

    async def generate(
        self,
        request: GenerationRequest,
        stream: bool,
        earlier: UsageCounter | None,
        prefix_keys: object,
        edition: str,
    ) -> AsyncGenerator[object, None]:
        if isinstance(prefix_keys, Conversation):
            self._conversations.note(prefix_keys)
        batches = cast(GeneratingReplica, self._replica).generate(request, stream=stream, earlier=earlier)
        # A new stream needs no acknowledgement, since its first batch comes promptly.
        async with aclosing(
            self._answer(batches, edition, acknowledge=not stream or earlier is not None)
        ) as messages:
            async for message in messages:
                yield message

    async def window(self, prefix_keys: object, edition: str) -> AsyncGenerator[object, None]:
        replica = cast(GeneratingReplica, self._replica)
        yield await replica.window() if edition == self._edition else ReplicaUnhealthy()

    async def embed(
        self, request: EmbeddingRequest, prefix_keys: object, edition: str
    ) -> AsyncGenerator[object, None]:
        async def result() -> AsyncGenerator[object, None]:
            yield await cast(EmbeddingReplica, self._replica).embed(request)

        async with aclosing(self._answer(result(), edition, acknowledge=True)) as messages:
            async for message in messages:
                yield message

    async def works(self) -> bool:
        return not self._fault()

    async def drop_cache(self, tenant: str, to_replica: object) -> str:
        """Returns this replica's id, since Ray sends the call to another if `to_replica` is gone."""
        await cast(GeneratingReplica, self._replica).drop_cache(tenant, self._id)
        return self._id

    async def hand_back(self, keep: int, to_replica: object) -> None:
        """Give up queued requests until `keep` are left, so that several ingresses may ask at once."""
        cast(GeneratingReplica, self._replica).hand_back(self._calls - self._replica.flex_requests - keep)

    async def _answer(
        self, results: AsyncGenerator[object, None], edition: str, *, acknowledge: bool
    ) -> AsyncGenerator[object, None]:
        if self._fault() or edition != self._edition:
            yield ReplicaUnhealthy()
            return
        self._calls += 1
        try:
            async with aclosing(with_heartbeat(results, acknowledge=acknowledge)) as messages:
                async for message in messages:
                    yield message
        finally:
            self._calls -= 1
            self._last_used = time.monotonic()

    def _fault(self) -> str | None:
        """Any fault but a stall, which only `_watch` can tell from a pause of the whole process."""
        return self._replica.fault(math.inf)

    async def _watch(self) -> None:
        """Exit on a fault, since a stalled thread cannot be stopped, nor a CUDA context repaired.

        Each ingress then sees its calls break and resumes them elsewhere, and Ray starts a replacement.
        """
        stalled_s = 0.0  # counted in rounds of this loop, which stop too while the process is frozen
        while not (fault := self._replica.fault(stalled_s)) or (
            stalled_s < self._model.stall_timeout and not self._fault()
        ):
            stalled_s = stalled_s + _WATCH_INTERVAL_S if fault else 0.0
            await asyncio.sleep(_WATCH_INTERVAL_S)
        logger.error("%s: replica %s is being replaced: %s", self._model.name, self._id, fault)
        os._exit(1)

    async def check_health(self) -> None:
        if fault := self._fault():
            raise RuntimeError(fault)

    async def record_routing_stats(self) -> dict[str, object]:
        queued = len(self._replica.queued()) if isinstance(self._replica, GeneratingReplica) else 0
        slots, flex = self._replica.capacity, self._replica.flex_requests
        return {
            "requests": self._calls,
            "slots": slots,
            "queued": queued,
            "flex": flex,
            "edition": self._edition,
            "conversations": dict(self._conversations),
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        in_use = self._calls or time.monotonic() - self._last_used < scaling.SAMPLE_INTERVAL_S
        return {scaling.DEMAND: max(self._replica.demand(self._calls), scaling.IN_USE if in_use else 0.0)}

    async def __del__(self) -> None:
        """Ray calls this once the replica has drained, and also if its start failed."""
        if hasattr(self, "_watcher"):
            self._watcher.cancel()
            await self._replica.close()
