"""Choose the embedded server's database, and bring it up to date before Ray starts."""

import fcntl
import hashlib
import logging
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from model_runtime.errors import StartError
from serve_app.accounting.state_folder import state_folder
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.config.database_url import NO_DATABASE, SQLITE
from serve_app.config.server import ServerConfig

logger = logging.getLogger(__name__)


def with_database(config: ServerConfig, config_file: Path | None) -> ServerConfig:
    """The config with its database's URL, or with None if it is to have none. Raises StartError."""
    if config.database == NO_DATABASE:
        return replace(config, database=None)
    try:
        url = config.database or f"{SQLITE}{_own_folder(config_file, config.port) / 'slotwise.db'}"
    except OSError as error:
        logger.warning(
            "Running without a database: cannot write to %s (%s); set SLOTWISE_STATE_DIR or --database",
            state_folder(),
            error.strerror,
        )
        return config
    with closing(Database(url)) as database:
        try:
            database.prepare()
        except DatabaseUnavailable as error:
            if url.startswith(SQLITE):  # unlike a server that is down, a bad file will not mend itself
                raise StartError(str(error)) from None
            logger.warning("Starting, although %s", error)
    return replace(config, database=url)


def _own_folder(config_file: Path | None, port: int) -> Path:
    """A server is known by its config file, or else by its port. Raises OSError.

    One that starts while another runs from the same file is known by both, then and from then on.
    """
    name = f"port-{port}"
    if config_file:
        # Links are not followed, so that a link which moves to each new version keeps its database.
        digest = hashlib.sha256(os.fsencode(os.path.abspath(config_file))).hexdigest()[:12]
        by_file = f"{config_file.stem[:64]}-{digest}"
        name = f"{by_file}-{name}"
        if not (state_folder() / name).exists() and _claim(state_folder() / by_file):
            return state_folder() / by_file
    _claim(state_folder() / name)
    return state_folder() / name


def _claim(folder: Path) -> bool:
    """Make the folder, and lock it for as long as this process lives. False if another process has it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True
