"""`slotwise serve`."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from model_runtime.models.checkpoint import resolve
from model_runtime.options import StartError
from serve_app.cli.checks import check_adapters, check_kind
from serve_app.cli.terminal import Terminal
from serve_app.cluster import console
from serve_app.cluster.embedded.node import EmbeddedRay, private_folder
from serve_app.cluster.settings import DeployTarget, bind
from serve_app.config.server import ModelConfig, Replicas, ServerConfig
from serve_app.config.sources import ConfigError
from serve_app.config.yaml_files import read_bytes
from serve_app.observability.logs import configure_logging
from serve_app.tenants.file import load_tenants

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SUPPORT_PROCESSES = 3  # Serve's controller, the ingress and the ledger


def serve(config: ServerConfig, notices: Iterable[str]) -> int:
    terminal = Terminal()
    configure_logging(logging.DEBUG if config.verbose else logging.INFO, logging.StreamHandler(terminal))
    for notice in notices:
        terminal.line(f"slotwise: {notice}")
    try:
        if config.ray_address:
            from serve_app.cluster.driver import deploy_to_cluster

            config, started = deploy_to_cluster(config)
            print(f"Deployed {', '.join(started)} to the cluster; each node serves {_url(config)}")
            return 0 if len(started) == len(config.models) else 1
        _check_machine(config)
        _fetch_models(config.models, terminal)
    finally:
        terminal.end_progress()
    _serve_embedded(config, terminal)


def _check_machine(config: ServerConfig) -> None:
    """Whatever can fail before Ray has started should."""
    if config.ingress_replicas != Replicas():
        raise ConfigError("ingress-replicas needs --ray-address: embedded, one ingress owns the port")
    bind(config.host, config.port).close()
    if config.tenants:
        load_tenants(config.tenants)
    for model in config.models:
        if model.chat_template:
            read_bytes(model.chat_template)
        check_adapters(model)


def _fetch_models(models: list[ModelConfig], terminal: Terminal) -> None:
    """Download here, once, rather than in every replica. A model that fails stays listed, and answers 503."""
    failures = []
    for model in models:
        try:
            check_kind(model, resolve(model.model, model.revision, partial(terminal.progress, model.name)))
        except StartError as error:
            failures.append(str(error))
        terminal.progress(model.name, console.READY, 1, 1)
    if len(failures) == len(models):
        raise StartError("; ".join(failures))


def _serve_embedded(config: ServerConfig, terminal: Terminal) -> NoReturn:
    status = 0
    with private_folder(keep=config.verbose) as folder:
        try:
            _stop_on_signals()
            with console.listen(folder / "console", terminal):
                _run(config, folder, terminal)
        except (KeyboardInterrupt, SystemExit):  # the latter from Ray's SIGTERM handler, as it connects
            pass
        except StartError as error:
            terminal.line(f"slotwise: {error}")
            status = 1
        except Exception:
            logger.exception("The server failed")
            status = 1
        finally:
            _ignore_signals()
            terminal.end_progress()
            _silence()
    os._exit(status)  # Ray's exit handlers would wait for the processes that have just been ended


def _run(config: ServerConfig, folder: Path, terminal: Terminal) -> None:
    if config.verbose:
        logger.info("Ray's logs are in %s, and are kept", folder / "session_latest" / "logs")
    terminal.progress("Ray", "starting", 0, 0)
    ray = EmbeddedRay(folder, _SUPPORT_PROCESSES + sum(max(1, model.replicas.min) for model in config.models))
    _stop_on_signals()  # Ray has installed a handler of its own
    from serve_app.cluster import driver
    from serve_app.cluster.application import cluster_has_gpus

    terminal.progress("Ray", console.READY, 1, 1)
    started = driver.deploy_embedded(config, DeployTarget(cluster_has_gpus(), folder / "console"), ray.check)
    terminal.end_progress()
    print(f"Serving {', '.join(started)} at {_url(config)}", flush=True)
    try:
        while True:
            time.sleep(1)
            ray.check()
    except KeyboardInterrupt:
        driver.stop_embedded()  # a second signal cuts this short


def _stop_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, signal.default_int_handler)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _silence() -> None:
    """Ray's client library complains, from native code, when its peers are ended."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())


def _url(config: ServerConfig) -> str:
    return f"http://{f'[{config.host}]' if ':' in config.host else config.host}:{config.port}"
