"""Run the server on an embedded Ray until a signal stops it, and then end the process."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from model_runtime.errors import StartError
from serve_app.accounting.leftovers import collect_after_stop
from serve_app.cli.terminal import Terminal
from serve_app.cluster import console
from serve_app.cluster.embedded.node import EmbeddedRay, private_folder
from serve_app.cluster.settings import DeployTarget
from serve_app.config.server import ServerConfig
from serve_app.observability.logs import json_line

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SUPPORT_PROCESSES = 3  # Serve's controller, the ingress and the ledger


def serve_embedded(
    config: ServerConfig, terminal: Terminal, config_file: Path | None, reload: Callable[[], ServerConfig]
) -> NoReturn:
    status = 0
    workers: set[int] = set()
    with private_folder(workers, keep=config.verbose) as folder:
        try:
            _stop_on_signals()
            with console.listen(folder / "console", terminal, workers):
                _run(config, folder, terminal, config_file, reload)
        except (KeyboardInterrupt, SystemExit):  # Ray's SIGTERM handler raises SystemExit while Ray starts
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
            _discard_output(terminal)
    collect_after_stop(config.database, config.usage_log)
    os._exit(status)  # Ray's exit handlers would wait for the processes that have just been ended


def _run(
    config: ServerConfig,
    folder: Path,
    terminal: Terminal,
    config_file: Path | None,
    reload: Callable[[], ServerConfig],
) -> None:
    if config.verbose:
        logger.info("Ray's logs are in %s, and are kept", folder / "session_latest" / "logs")
    terminal.progress("Ray", "starting", 0, 0)
    ray = EmbeddedRay(folder, _SUPPORT_PROCESSES + sum(max(1, model.replicas.min) for model in config.models))
    _stop_on_signals()  # again, since Ray has replaced our handler
    from serve_app.cluster import driver
    from serve_app.cluster.deployments import cluster_has_gpus
    from serve_app.cluster.watching import ConfigWatch

    terminal.progress("Ray", console.READY, 1, 1)
    target = DeployTarget(cluster_has_gpus(), folder / "console")
    started = driver.deploy_embedded(config, target, ray.check)
    terminal.end_progress()
    serving = f"Serving {', '.join(started)} at {config.url}"
    print(json_line(serving) if config.log_format == "json" else serving, flush=True)
    if config_file:
        threading.Thread(
            target=ConfigWatch(config_file, reload), args=(target,), name="config", daemon=True
        ).start()
    try:
        while True:
            time.sleep(1)
            ray.check()
    except KeyboardInterrupt:
        driver.stop_embedded()  # a second signal cuts this short


def _stop_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, signal.default_int_handler)


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _discard_output(terminal: Terminal) -> None:
    """Discard all but the terminal's: Ray's native code prints errors when its other processes are ended."""
    terminal.duplicate_descriptor()
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
