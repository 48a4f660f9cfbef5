"""`slotwise serve`: deploy to a running cluster, or else download the models and serve them here."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.files import as_start_error
from model_runtime.options import NO_DRAFT_MODEL
from serve_app.cli.adapters import check_adapters, check_kind
from serve_app.cli.database import with_database
from serve_app.cli.embedded import serve_embedded
from serve_app.cli.terminal import Terminal
from serve_app.cluster import console
from serve_app.cluster.settings import bind
from serve_app.config.database_url import without_password
from serve_app.config.server import ModelConfig, Replicas, ServerConfig
from serve_app.config.sources import ConfigError
from serve_app.config.yaml_files import read_bytes, read_document
from serve_app.observability.logs import configure_logging
from serve_app.replica.compiling import compiling_ahead
from serve_app.tenants.checks import check_for_server

logger = logging.getLogger(__name__)


def serve(
    config: ServerConfig, notices: Iterable[str], config_file: Path | None, reload: Callable[[], ServerConfig]
) -> int:
    """`reload` reads the config again, after its file has changed."""
    as_json, level = config.log_format == "json", logging.DEBUG if config.verbose else logging.INFO
    terminal, file = Terminal(as_json=as_json), None if config.ray_address else config.log_file
    with as_start_error(f"cannot write to {file}"):
        configure_logging(level, logging.StreamHandler(terminal), as_json=as_json, file=file)
    for notice in notices:
        terminal.line(f"slotwise: {notice}")
    with contextlib.ExitStack() as compilers:
        try:
            if config.ray_address:
                from serve_app.cluster.driver import deploy_to_cluster

                config, started = deploy_to_cluster(config)
                print(f"Deployed {', '.join(started)} to the cluster; each node serves {config.url}")
                return 0 if len(started) == len(config.models) else 1
            _check_machine(config)
            config = with_database(config, config_file)
            if config.tenants:
                check_for_server(read_document(config.tenants), None, has_database=config.has_database)
            compilers.enter_context(compiling_ahead(config.models))
            _fetch_models(config.models, terminal)
        finally:
            terminal.end_progress()
        if config.database:
            logger.info("The database is %s", without_password(config.database))
        serve_embedded(config, terminal, config_file, reload)


def _check_machine(config: ServerConfig) -> None:
    """Report a busy port or a bad file now, before the slow start of Ray."""
    if config.ingress_replicas != Replicas():
        raise ConfigError("ingress-replicas needs --ray-address: embedded, one ingress owns the port")
    for port in filter(None, (config.port, config.grpc_port)):
        bind(config.host, port).close()
    for model in config.models:
        if model.chat_template:
            read_bytes(model.chat_template)
        check_adapters(model)


def _fetch_models(models: list[ModelConfig], terminal: Terminal) -> None:
    """Download here, once, rather than in every replica. A model that fails stays listed, and answers 503."""
    failures = []
    for model in models:
        try:
            progress = partial(terminal.progress, model.name)
            check_kind(model, resolve(model.model, model.revision, progress))
            if model.draft_model and model.speculation and model.draft_model != NO_DRAFT_MODEL:
                resolve(model.draft_model, None, progress)
        except StartError as error:
            failures.append(str(error))
        terminal.progress(model.name, console.READY, 1, 1)
    if len(failures) == len(models):
        raise StartError("; ".join(failures))
