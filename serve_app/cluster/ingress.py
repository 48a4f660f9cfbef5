"""The HTTP application, as a Ray Serve deployment."""

import asyncio
import contextlib
import logging
import socket
import sys

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from serve_app.accounting.background import in_background
from serve_app.accounting.retention import keep_deleting_expired
from serve_app.accounting.store.database import DatabaseUnavailable, open_database
from serve_app.cluster.console import Console
from serve_app.cluster.failed_starts import FailedStarts
from serve_app.cluster.handles import RemoteLedger, RemoteModel
from serve_app.cluster.settings import DeployTarget, bind, deployment_name
from serve_app.cluster.start_errors import start_errors_as_one_line
from serve_app.cluster.versions import edition, from_user_config
from serve_app.config.server import ServerConfig
from serve_app.http.connections import allow_open_files
from serve_app.http.monitor import IngressMonitor
from serve_app.http.replica_probe import ReplicaProbe
from serve_app.http.server import HttpServer
from serve_app.tenants.access import AccessControl

_STOP_GRACE_S = 3  # for open requests, after Ctrl-C
_GIL_TURN_S = 0.0005  # how long the event loop waits for a busy thread, after each of its system calls


class Ingress:
    """Serves the HTTP requests that Ray's proxy or HAProxy passes on."""

    async def __init__(  # type: ignore[misc]
        self,
        config: ServerConfig,
        target: DeployTarget,
        ledger: DeploymentHandle,
        models: list[DeploymentHandle],
    ) -> None:
        Console(target.console, config)
        sys.setswitchinterval(_GIL_TURN_S)
        from serve_app.dialects.app import create_app  # imported late: the driver does not need it

        with start_errors_as_one_line():
            if database := open_database(config.database):
                with contextlib.suppress(
                    DatabaseUnavailable
                ):  # an outage stops no start; a newer schema does
                    await asyncio.to_thread(database.prepare)
            access_control = await asyncio.to_thread(
                AccessControl,
                RemoteLedger(ledger),
                tenants_file=config.tenants,
                api_keys=config.api_keys,
                database=database,
                model_names=config.model_names,
            )
            self._monitor = IngressMonitor(
                access_control,
                {model.name: model.names for model in config.models},
                scales_to_zero=any(model.replicas.min == 0 for model in config.models),
                usage_log=config.usage_log,
                database=database,
                prices={model.name: model.price for model in config.models},
            )
            self._services = {
                model.name: RemoteModel(handle, model, self._monitor)
                for model, handle in zip(config.models, models, strict=True)
            }
            self._failed_starts = FailedStarts()
            self._app = create_app(
                config, self._services, access_control, self._monitor, database, self._failed_starts
            )
            self._follow(config)
            if not target.embedded:  # Ray sends it traffic as soon as this returns
                await self._app.state.shared.catalog.wait_until_loaded()
            if config.grpc_port:
                from serve_app.dialects.triton.grpc_server import GrpcServer

                self._grpc = GrpcServer(self._app.state.shared, config.host, config.grpc_port)
                await self._grpc.start()
        self._monitor.start()
        if database:
            in_background(
                keep_deleting_expired(database, config.usage_retention_days, config.response_retention_days)
            )
            self._app.state.batch_runner.start()

    async def reconfigure(self, user_config: dict[str, str]) -> None:
        """Take up an edited config's models. Open requests go on with those that they began with."""
        config: ServerConfig = from_user_config(user_config)
        state = self._app.state.shared
        if config.models == state.config.models:
            return
        services = {}
        for model in config.models:
            service = self._services.get(model.name)
            if service is None or service.edition != edition(model):
                handle = await asyncio.to_thread(serve.get_deployment_handle, deployment_name(model))
                service = RemoteModel(handle, model, self._monitor)
            services[model.name] = service
        await state.catalog.update(config.models, services)
        for name, service in self._services.items():
            service.is_retired = services.get(name) is not service
        for model in config.models:
            services[model.name].model = model
        self._services, state.config = services, config
        state.access_control.registry.set_model_names(config.model_names)
        self._monitor.set_models(config.models)
        self._follow(config)

    def _follow(self, config: ServerConfig) -> None:
        self._drain_s = max(model.request_timeout for model in config.models)
        self._monitor.probe = ReplicaProbe([service.works for service in self._services.values()])
        self._failed_starts.models = {deployment_name(model): model.name for model in config.models}

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def __del__(self) -> None:
        if hasattr(self, "_app"):
            await self._hand_over_batches()
            # Ray does not know of these calls, so it has not waited for them.
            await self._stop_grpc(self._drain_s)
            await self._monitor.close()
            await self._send_last_traces()

    async def _send_last_traces(self) -> None:
        if tracing := self._app.state.shared.tracing:
            await asyncio.to_thread(tracing.close)

    async def _stop_grpc(self, grace_s: float) -> None:
        if hasattr(self, "_grpc"):
            await self._grpc.stop(grace_s)

    async def _hand_over_batches(self) -> None:
        if runner := self._app.state.batch_runner:
            await runner.close()


class ListeningIngress(Ingress):
    """The ingress of embedded mode, which runs its own HTTP server.

    Ray's proxy would add a process and a hop to each chunk. Ray's direct ingress binds without SO_REUSEADDR,
    so for a minute after a restart it finds its own port taken, and then never tries it again.
    """

    async def __init__(  # type: ignore[misc]
        self,
        config: ServerConfig,
        target: DeployTarget,
        ledger: DeploymentHandle,
        models: list[DeploymentHandle],
    ) -> None:
        await super().__init__(config, target, ledger, models)
        with start_errors_as_one_line():
            listener: socket.socket = bind(config.host, config.port)
        logging.getLogger("uvicorn.error").handlers = logging.getLogger("serve_app").handlers
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        allow_open_files(config.max_connections)
        self._server = HttpServer(self._app, config, lifespan="on")
        self._serving = in_background(self._server.serve([listener]))

    async def check_health(self) -> None:
        if self._serving.done():
            raise RuntimeError("The HTTP server has ended.")

    async def stop(self) -> None:
        """Take no more requests, and disconnect those that do not end soon, so each gets its record."""
        self._server.should_exit = True
        await self._hand_over_batches()
        await asyncio.gather(
            asyncio.wait([self._serving], timeout=_STOP_GRACE_S), self._stop_grpc(_STOP_GRACE_S)
        )
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([self._serving], timeout=1)
        await self._send_last_traces()
