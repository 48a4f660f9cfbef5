"""Store the usage records that other processes of this machine have left in the spool."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from serve_app.accounting import spool
from serve_app.accounting.state_folder import state_folder
from serve_app.accounting.store.database import Database, DatabaseUnavailable, open_database
from serve_app.accounting.store.usage_writes import MAX_BATCH, store_records
from serve_app.accounting.usage import Usage
from serve_app.accounting.usage_log import UsageLog

logger = logging.getLogger(__name__)

_TIMEOUT_S = 30.0
_GRACE_S = 10.0  # after a request's deadline, for its record to come from another replica


def spool_folder(database: Database) -> Path:
    return state_folder() / "spool" / database.id


def collect_after_stop(database_url: str | None, usage_log: Path | None) -> None:
    """Record what a server's processes left, once all of them have ended. Failures are only logged."""
    if database := open_database(database_url):
        try:
            with closing(database):
                log = UsageLog(usage_log)
                for usage in LeftoverCollector(database).collect(all_ended=True):
                    log.write(usage)
        except (DatabaseUnavailable, OSError) as error:
            logger.error("Usage records wait in %s for the next start: %s", spool_folder(database), error)


class LeftoverCollector:
    """A request that was open when its replica died is stored at once, as an incomplete record.

    Usually another replica finishes it, and its record then replaces that one. A line of the usage log
    cannot be replaced, so the file is kept until the request's deadline, and the log is told only then.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._folder = database, spool_folder(database)
        self._due: dict[Path, float] = {}  # files that are stored, and when to look at them again

    def collect(self, *, all_ended: bool = False) -> Iterator[Usage]:
        """Yields records for the usage log. Blocks, and raises DatabaseUnavailable or OSError.

        `all_ended` says that the server has stopped, so no request can be running elsewhere.
        """
        paths = spool.spool_files(self._folder)
        self._due = {path: self._due[path] for path in paths if path in self._due}
        for path in paths:
            if all_ended or time.time() >= self._due.get(path, 0):
                with spool.take_if_abandoned(path) as leftovers:
                    if leftovers is None:
                        continue
                    unfinished = self._store([*leftovers.ended, *leftovers.notes.values()])
                    if unfinished and not all_ended and time.time() < leftovers.deadline + _GRACE_S:
                        self._due[path] = leftovers.deadline + _GRACE_S
                        continue
                    path.unlink()
                    yield from unfinished

    def _store(self, usages: list[Usage]) -> list[Usage]:
        """Returns the incomplete ones that nothing has replaced."""
        unfinished = []
        for start in range(0, len(usages), MAX_BATCH):
            with self._database.transaction(write=True, timeout_s=_TIMEOUT_S) as connection:
                changes = store_records(connection, usages[start : start + MAX_BATCH])
            unfinished += [
                change.new for change in changes if not change.new.complete and change.rank == change.new.rank
            ]
        return unfinished
