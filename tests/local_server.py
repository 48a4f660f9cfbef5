"""The whole app in one process: real routes, engine, access control and ledger on uvicorn, without Ray.

with local_server(ServerConfig(models=[ModelConfig(model=str(folder))])) as server:
    httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello", "max_tokens": 4})
"""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop
from starlette.applications import Starlette

from model_runtime.models.checkpoint import resolve
from model_runtime.models.kind import checkpoint_kind
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.store.database import Database, open_database
from serve_app.config.server import ServerConfig
from serve_app.dialects.app import create_app
from serve_app.dialects.triton.grpc_server import GrpcServer
from serve_app.http.monitor import IngressMonitor
from serve_app.http.server import HttpServer
from serve_app.replica.embedding import EmbeddingReplica
from serve_app.replica.generating import GeneratingReplica
from serve_app.tenants.access import AccessControl


@dataclass
class LocalServer:
    url: str
    config: ServerConfig
    app: Starlette
    usage_log: Path
    engines: dict = field(default_factory=dict)  # by model name
    database: Database | None = None

    def usage_records(self):
        return [json.loads(line) for line in self.usage_log.read_text().splitlines()]


def eventually(condition, timeout_s=60):
    """Poll until `condition()` is true, and give its value. Statistics follow events by a moment."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def local_server(config, *, engines=None, ledger=None):
    """Serve `config` on a free loopback port.

    `engines` maps a model's name to a stand-in for its engine, and `ledger` stands in for the ledger.
    There is a database only if `config.database` names one.
    """
    ledger, engines = ledger or Ledger(), dict(engines or {})
    with contextlib.ExitStack() as stack:
        usage_log = config.usage_log or Path(stack.enter_context(TemporaryDirectory())) / "usage.jsonl"
        if database := open_database(config.database):
            stack.callback(database.close)
            database.prepare()
        access_control = AccessControl(
            ledger,
            tenants_file=config.tenants,
            api_keys=config.api_keys,
            poll_s=0.05,
            database=database,
            model_names=config.model_names,
        )
        stack.callback(access_control.close)
        monitor = IngressMonitor(
            access_control,
            {model.name: model.names for model in config.models},
            usage_log=usage_log,
            database=database,
            prices={model.name: model.price for model in config.models},
        )
        services = {
            model.name: _service(model, engines, ledger, usage_log, database) for model in config.models
        }
        app = create_app(config, services, access_control, monitor, database)

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        server = HttpServer(app, config, lifespan="off", timeout_graceful_shutdown=5)
        parts = [*services.values(), monitor]
        if database:
            parts.insert(0, app.state.batch_runner)  # so that it stops before the models
        thread = threading.Thread(
            target=uvloop.run, args=(_serve(server, listener, parts, app),), daemon=True
        )
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            assert server.started, "the server did not start"
            yield LocalServer(
                f"http://127.0.0.1:{listener.getsockname()[1]}", config, app, usage_log, engines, database
            )
        finally:
            server.should_exit = True
            thread.join(timeout=60)


def _service(model, engines, ledger, usage_log, database):
    accounting = {"usage_log": usage_log, "database": database, "price": model.price}
    if model.name not in engines:
        path = resolve(model.model, model.revision)
        if checkpoint_kind(path) != "decoder":
            from model_runtime.pooling.loading import load_pooling_model

            embedder = load_pooling_model(path)
            return EmbeddingReplica(embedder, model.name, "local", ledger, **accounting)
        from model_runtime.startup.build import start_engine

        engines[model.name] = start_engine(model.runtime_options())
    return GeneratingReplica(
        engines[model.name],
        model.name,
        "local",
        ledger,
        stream_interval_ms=model.stream_interval_ms,
        **accounting,
    )


async def _serve(server, listener, parts, app):
    if port := app.state.shared.config.grpc_port:
        grpc_server = GrpcServer(app.state.shared, "127.0.0.1", port)
        await grpc_server.start()
    for part in parts:
        part.start()
    try:
        await server.serve([listener])
    finally:
        if port:
            await grpc_server.stop(0)
        for part in parts:
            await part.close()
