"""Applies edits of the config file to the running application."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ray import serve

from model_runtime.errors import StartError
from model_runtime.models.adapters.files import check_local_adapters
from model_runtime.models.checkpoint import resolve_text
from model_runtime.models.kind import checkpoint_kind
from serve_app.accounting.ledger import Ledger
from serve_app.cluster import driver
from serve_app.cluster.deployments import with_hashed_keys
from serve_app.cluster.settings import APPLICATION, LEDGER, DeployTarget
from serve_app.cluster.versions import INGRESS_KEYS, LEDGER_KEYS
from serve_app.config.database_url import NO_DATABASE
from serve_app.config.server import ServerConfig
from serve_app.config.sources import ConfigError
from serve_app.config.yaml_files import FileError, read_bytes

logger = logging.getLogger(__name__)

POLL_S = 1.0
_REPORT_TIMEOUT_S = 10
_REPORT_EVERY = 10  # polls; a new ledger knows of no problem


@dataclass(frozen=True)
class ConfigWatch:
    """It keeps nothing of its own: it compares the file with the config that the ingress has been given."""

    file: Path
    load: Callable[[], ServerConfig]

    def __call__(self, target: DeployTarget, ledger: Ledger | None = None) -> None:
        """Runs for ever, on a thread of its own. `ledger` is given if it is in this process."""
        loop = (
            asyncio.new_event_loop()
        )  # the loop that first uses a handle must keep running, for its updates
        threading.Thread(target=loop.run_forever, name="config-reports", daemon=True).start()

        def report(problems: list[str]) -> None:
            call = ledger.set_config_problems(problems) if ledger else _report(problems)
            asyncio.run_coroutine_threadsafe(call, loop).result()

        applied: bytes | None = None
        seen, problems, polls = None, list[str](), 0
        while True:
            time.sleep(POLL_S)
            # An edit counts once it has stood for a poll, since a half-written file may well be valid.
            last, seen, polls = seen, self._content(), polls + 1
            try:
                if seen == last and seen != applied and driver.has_started():
                    before, problems, applied = problems, self._apply(target), seen
                    for problem in problems:
                        logger.error("The config file is not in force as it stands: %s", problem)
                    if before or problems:
                        report(problems)
                elif problems and not polls % _REPORT_EVERY:
                    report(problems)
            except Exception as error:  # Ray raises many types while its controller restarts
                logger.warning("The config file could not be compared with what runs: %r", error)

    def _content(self) -> bytes:
        try:
            return read_bytes(self.file)
        except FileError as error:
            return str(error).encode()

    def _apply(self, target: DeployTarget) -> list[str]:
        """Returns what keeps the file from being in force."""
        running, problems = driver.running_config(), []
        try:
            wanted = with_hashed_keys(self.load())
            fixed = (*INGRESS_KEYS, "ingress_replicas") if target.embedded else LEDGER_KEYS
            if target.embedded:  # where the command has chosen a database, or none
                named = None if wanted.database == NO_DATABASE else wanted.database or running.database
                wanted = replace(wanted, database=named)
            differing = [key for key in fixed if getattr(wanted, key) != getattr(running, key)]
            problems = [f"`{key}` has changed, which takes a restart." for key in differing]
            wanted = replace(wanted, **{key: getattr(running, key) for key in fixed})
            if wanted != running:
                _check_models(wanted, running)
                logger.info("Applying the changes in %s", self.file)
                driver.update(wanted, running, target)
                logger.info("The changes in %s are in force", self.file)
        except (ConfigError, FileError, StartError, ValueError) as error:
            return [*problems, *str(error).splitlines()]
        return problems


def _check_models(wanted: ServerConfig, running: ServerConfig) -> None:
    """Find what can be found without loading anything. Raises StartError or FileError."""
    for model in wanted.models:
        if model not in running.models:
            model.check_kind(checkpoint_kind(resolve_text(model.model, model.revision)))
            check_local_adapters(model.runtime_options().adapters, model.model)
            if model.chat_template:
                read_bytes(model.chat_template)


async def _report(problems: list[str]) -> None:
    async with asyncio.timeout(_REPORT_TIMEOUT_S):
        await serve.get_deployment_handle(LEDGER, APPLICATION).call.remote("set_config_problems", problems)
