"""Migrations, transactions and outages, on SQLite and on a real PostgreSQL."""

import asyncio
import importlib
import multiprocessing
import pkgutil
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect, text

from model_runtime.errors import StartError
from serve_app.accounting import store
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.store.migrations import VERSION_TABLE
from serve_app.accounting.store.schema import metadata


def execute(statement):
    return lambda connection: connection.execute(text(statement))


def scalar(statement):
    return lambda connection: connection.scalar(text(statement))


def test_the_migrations_make_the_tables_that_the_code_declares(database):
    for module in pkgutil.iter_modules(store.__path__):
        importlib.import_module(f"{store.__name__}.{module.name}")
    with database.transaction(write=False) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():  # which Alembic does not compare
            made = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert made == table.primary_key.columns.keys()


def _start(url, barrier):
    barrier.wait()
    Database(url).prepare()


def test_processes_that_start_together_all_succeed(database_url):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    processes = [context.Process(target=_start, args=(database_url, barrier)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4


def test_a_database_from_a_newer_release_is_refused(database, database_url):
    asyncio.run(database.write(execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")))
    with closing(Database(database_url)) as older:
        with pytest.raises(StartError, match="from a newer release: its tables are at version 9999"):
            older.prepare()
        with pytest.raises(DatabaseUnavailable, match="from a newer release"):
            asyncio.run(older.read(scalar("SELECT 1")))


def test_a_write_that_raises_leaves_nothing(database):
    def work(connection):
        connection.execute(text("CREATE TABLE half (n INTEGER)"))
        raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(database.write(work))
    assert not asyncio.run(database.read(lambda connection: inspect(connection).has_table("half")))


def test_a_read_sees_one_snapshot(database):
    asyncio.run(database.write(execute("CREATE TABLE numbers (n INTEGER)")))
    count = scalar("SELECT count(*) FROM numbers")
    with database.transaction(write=False, timeout_s=60) as connection:
        assert count(connection) == 0
        asyncio.run(database.write(execute("INSERT INTO numbers VALUES (1)")))
        assert count(connection) == 0
    assert asyncio.run(database.read(count)) == 1


def test_the_database_itself_stops_an_endless_query(database):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
    with pytest.raises(DatabaseUnavailable), database.transaction(write=False, timeout_s=0.1) as connection:
        connection.scalar(text(endless))
    assert asyncio.run(database.read(scalar("SELECT 1"))) == 1


def test_an_outage_names_the_database_without_its_password_and_passes(postgres):
    url = postgres.new_database().replace("slotwise@", "slotwise:hunter2@")
    with closing(Database(url)) as database:
        database.prepare()
        with postgres.down(), pytest.raises(DatabaseUnavailable, match=r"slotwise:\*\*\*@") as caught:
            asyncio.run(database.read(scalar("SELECT 1")))
        assert "hunter2" not in str(caught.value)
        assert asyncio.run(database.read(scalar("SELECT 1"))) == 1
