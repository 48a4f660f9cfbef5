"""How SQLite and PostgreSQL are each connected to, and how a transaction begins on each."""

import contextlib
import fcntl
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text

from serve_app.config.database_url import SQLITE

_POOL: dict[str, Any] = {"pool_size": 3, "max_overflow": 9, "pool_timeout": 5, "hide_parameters": True}
# Without these, libpq waits for many minutes on a host that has vanished. The URL's query overrides them.
_LIBPQ = {
    "application_name": "slotwise",
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}
# The second limit frees the locks of a process that froze in the middle of a transaction.
_TIME_LIMITS = text(
    "SELECT set_config('statement_timeout', :ms, true), "
    "set_config('idle_in_transaction_session_timeout', :ms, true)"
)
_STEPS_PER_CHECK = 1_000_000  # of SQLite's virtual machine, between looks at the clock


def create(url: str) -> Engine:
    if url.startswith(SQLITE):
        path = Path(url.removeprefix(SQLITE))
        # The driver's own BEGIN is turned off: it would leave reads and migrations outside the transaction.
        options = {"isolation_level": None}
        engine = create_engine(URL.create("sqlite", database=str(path)), connect_args=options, **_POOL)
        event.listen(engine, "connect", lambda connection, _: _set_up_sqlite(connection, path))
        return engine
    parsed = make_url(url)
    parsed = parsed.set(drivername="postgresql+psycopg", query={**_LIBPQ, **parsed.query})
    return create_engine(parsed, pool_pre_ping=True, **_POOL)


def identify(engine: Engine) -> str:
    """A name for the database that is safe in a path, and stays the same when its password changes."""
    url = engine.url
    place = (url.host, url.port, url.database, url.query.get("host"), url.query.get("port"))
    return hashlib.sha256(repr(place).encode()).hexdigest()[:16]


def _set_up_sqlite(connection: sqlite3.Connection, path: Path) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")
    if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
        # SQLite fails this change at once, without waiting, if another process is making it too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            connection.execute("PRAGMA journal_mode = WAL")
        finally:
            os.close(folder)


@contextlib.contextmanager
def transaction(connection: Connection, write: bool, timeout_s: float) -> Iterator[None]:
    """Commit unless the body raises. The database itself stops what outlasts `timeout_s`."""
    timeout_ms = max(1, round(timeout_s * 1000))
    if connection.dialect.name == "postgresql":
        with connection.begin():
            if not write:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            connection.execute(_TIME_LIMITS, {"ms": str(timeout_ms)})
            yield
        return
    driver = cast(sqlite3.Connection, connection.connection.driver_connection)
    deadline = time.monotonic() + timeout_s
    with connection.begin():
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {timeout_ms}")
        # A writer takes its lock first, since SQLite does not wait when a reader asks to become one.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
        driver.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_PER_CHECK)
        try:
            yield
        finally:
            driver.set_progress_handler(None, 0)
