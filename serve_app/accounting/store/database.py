"""Transactions on SQLite or PostgreSQL, with a time limit and one error for every kind of outage."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import Connection, Table, exc
from sqlalchemy.dialects import postgresql, sqlite

from model_runtime.errors import StartError
from serve_app.accounting.store import engines, migrations
from serve_app.accounting.store.turns import TenantTurns
from serve_app.config.database_url import NO_DATABASE, without_password

T = TypeVar("T")

TIMEOUT_S = 5.0
_MIGRATION_TIMEOUT_S = 600.0
_THREADS = 3  # for reads, and as many for writes, so that writes which wait for a lock hold up no read
_alembic_lock = threading.Lock()  # Alembic keeps the running migration in a global


class DatabaseUnavailable(RuntimeError):
    """The database is down, full, slow or locked. A write that raises this may yet have been committed."""


class Database:
    """Connects on first use, and then brings the tables up to date. Any thread or event loop may use it."""

    def __init__(self, url: str) -> None:
        self.name = without_password(url)
        self._engine = engines.create(url)
        self.id = engines.identify(self._engine)
        self._readers = ThreadPoolExecutor(_THREADS, "database-read")
        self._writers = ThreadPoolExecutor(_THREADS, "database-write")
        self._migrated = False
        self.turns = TenantTurns(self)  # for work that one tenant could flood the database with

    async def read(self, work: Callable[[Connection], T], timeout_s: float = TIMEOUT_S) -> T:
        """Run `work` on a thread, in a transaction that sees one snapshot. Raises DatabaseUnavailable."""
        return await self._run(work, False, timeout_s)

    async def write(self, work: Callable[[Connection], T], timeout_s: float = TIMEOUT_S) -> T:
        """Run `work` on a thread, and commit unless it raises. Raises DatabaseUnavailable.

        SQLite runs one writer at a time. PostgreSQL runs several, so lock a row that you read to change.
        """
        return await self._run(work, True, timeout_s)

    @contextlib.contextmanager
    def transaction(self, *, write: bool, timeout_s: float = TIMEOUT_S) -> Iterator[Connection]:
        """The blocking form of `read` and `write`."""
        try:
            self._migrate()
        except migrations.NewerSchema as error:
            raise DatabaseUnavailable(f"the database {self.name} {error}") from None
        with self._begin(write, timeout_s) as connection:
            yield connection

    def prepare(self) -> None:
        """Migrate now. Raises StartError if a newer release has been here, or DatabaseUnavailable."""
        try:
            self._migrate()
        except migrations.NewerSchema as error:
            raise StartError(f"the database {self.name} {error}") from None

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._writers.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    async def _run(self, work: Callable[[Connection], T], write: bool, timeout_s: float) -> T:
        def run() -> T:
            with self.transaction(write=write, timeout_s=timeout_s) as connection:
                return work(connection)

        running = asyncio.wrap_future((self._writers if write else self._readers).submit(run))
        try:
            async with asyncio.timeout(timeout_s):
                return await running
        except TimeoutError:
            raise DatabaseUnavailable(f"the database {self.name} gave no answer in {timeout_s:g} s") from None

    def _migrate(self) -> None:
        if self._migrated:
            return
        with self._begin(False, TIMEOUT_S) as connection:
            current = migrations.is_current(connection)
        if not current:
            with _alembic_lock, self._begin(True, _MIGRATION_TIMEOUT_S) as connection:
                migrations.upgrade(connection)
        self._migrated = True

    @contextlib.contextmanager
    def _begin(self, write: bool, timeout_s: float) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection, engines.transaction(connection, write, timeout_s):
                yield connection
        except (exc.IntegrityError, exc.DataError):  # the statement's own fault
            raise
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise DatabaseUnavailable(f"the database {self.name} is unavailable: {cause}") from None


def open_database(url: str | None) -> Database | None:
    """The database that `ServerConfig.database` names, if it names one."""
    return None if url in (None, NO_DATABASE) else Database(str(url))


def insert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)
