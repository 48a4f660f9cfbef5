"""Databases for tests. A test that takes `database` or `database_url` runs on SQLite and on PostgreSQL.

Import the fixtures in a conftest.py: `from tests.databases import database, database_url, postgres`.
"""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

from serve_app.accounting.store.database import Database
from tests.ops.programs import SEARCH_PATH

_SEARCH_PATH = os.pathsep.join([SEARCH_PATH, *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)])


class Postgres:
    """A real server, which listens only on a socket in its own folder."""

    def __init__(self, folder, *settings):
        initdb = shutil.which("initdb", path=_SEARCH_PATH)
        if initdb is None:
            pytest.skip("needs PostgreSQL: run scripts/install-test-tools")
        self.programs, self._folder, self._settings = Path(initdb).resolve().parent, folder, settings
        self._numbers = itertools.count()
        self._as_user = {"cwd": folder}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "nobody")
            self._as_user |= {"user": "nobody"}
        options = ["--no-sync", "--auth=trust", "--username=slotwise", "--encoding=UTF8", "--locale=C"]
        subprocess.run([initdb, *options, "data"], check=True, stdout=subprocess.DEVNULL, **self._as_user)

    def start(self):
        settings = ["listen_addresses=", f"unix_socket_directories={self._folder}", *self._settings]
        command = [self.programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_user)
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                return self._execute("SELECT 1")
            assert self._process.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def stop(self):
        """As in a crash: open transactions are lost, and the next start recovers."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://slotwise@/{name}?host={self._folder}"

    def _execute(self, statement):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


@contextlib.contextmanager
def running_postgres(*settings):
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(Path(folder), *settings)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres("fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/slotwise.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as opened:
        opened.prepare()
        yield opened
