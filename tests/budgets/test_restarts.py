"""What a new ingress or ledger learns from the database."""

import contextlib
import time

import pytest
from sqlalchemy import delete, select, update

from benchmarks.tenant_load import write_tenants
from serve_app.accounting.buckets import Quota
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.saved_buckets import SavedBuckets
from serve_app.accounting.store import account_tables as tables
from serve_app.accounting.store.database import Database
from serve_app.tenants.access import AccessControl, RequestDenied
from serve_app.tenants.changes import Changes
from serve_app.tenants.file import KeySettings, TenantSettings
from serve_app.tenants.keys import hash_key, key_id
from tests.accounting.parts import asynchronous, bearer
from tests.tenants.test_access import status


@pytest.fixture
def start(tmp_path):
    """Starts an ingress's access control, which reads the database again only when told to."""
    path = write_tenants(tmp_path / "t.yaml", {"root": {"manage": True}, "filed": {}})
    with contextlib.ExitStack() as stack:
        yield lambda database: stack.enter_context(
            contextlib.closing(AccessControl(Ledger(), tenants_file=path, database=database, poll_s=3600))
        )


@contextlib.contextmanager
def changing(database, control, actor="root"):
    with database.transaction(write=True) as connection:
        yield Changes(connection, control.authenticate(bearer(actor)))
    control.registry.refresh()


def add(changes, name):
    changes.put_tenant(name, TenantSettings())
    changes.add_key(name, hash_key(f"key-{name}"), KeySettings(), configured=False)


def revoke(changes, control, name):
    configured = control.registry.snapshot.configured.get(name)
    changes.revoke_key(name, key_id(hash_key(f"key-{name}")), configured.keys if configured else ())


@pytest.mark.parametrize("name", ["filed", "stored"])
def test_later_work_finds_its_caller_again_until_the_key_is_revoked(database, start, name):
    control = start(database)
    with changing(database, control) as changes:
        add(changes, "stored")
    caller = control.authenticate(bearer(name))
    assert start(database).caller_for(caller.key_id, name) == caller
    with changing(database, control) as changes:
        revoke(changes, control, name)
    for each in (control, start(database)):
        with pytest.raises(RequestDenied, match="revoked"):
            each.caller_for(caller.key_id, name)


def test_a_revoked_key_changes_nothing_through_an_ingress_that_has_not_heard(database, start):
    control, late = start(database), start(database)
    with changing(database, control) as changes:
        revoke(changes, control, "root")
    assert status(late, bearer("root")) == 200
    with pytest.raises(RequestDenied), changing(database, late):
        pass


def test_an_ingress_that_starts_in_an_outage_knows_the_revocations(postgres, start):
    with contextlib.closing(Database(postgres.new_database())) as database:
        control = start(database)
        with changing(database, control) as changes:
            add(changes, "stored")
            revoke(changes, control, "filed")
        with postgres.down():
            blind = start(database)
            assert [status(blind, bearer(name)) for name in ("root", "filed", "stored")] == [200, 401, 503]
        blind.registry.refresh()
        assert [status(blind, bearer(name)) for name in ("filed", "stored", "wrong")] == [401, 200, 401]


def test_a_restored_backup_is_noticed_even_with_as_many_events(database, start):
    control, unaware = start(database), start(database)
    with changing(database, unaware) as changes:
        add(changes, "lost")
    with database.transaction(write=True) as connection:
        for table in (tables.audit, tables.keys, tables.tenants):
            connection.execute(delete(table))
    with changing(database, control) as changes:
        add(changes, "later")
    unaware.registry.refresh()
    assert [status(unaware, bearer(name)) for name in ("lost", "later")] == [401, 200]


@asynchronous
async def test_a_new_ledger_takes_over_what_is_left_of_each_debt(database):
    quota, old = Quota(requests_per_minute=4), Ledger(lambda: 0.0)
    for account in ("acme", "acme", "acme", "acme", "light"):
        assert (await old.admit(account, quota)).exceeded is None
    await old.admit("unlimited", Quota())
    await SavedBuckets(old, database).sync()
    with database.transaction(write=True) as connection:
        connection.execute(update(tables.buckets).values(saved=time.time() - 15))

    new = Ledger(lambda: 500.0)
    await SavedBuckets(new, database).sync()
    assert [(await new.admit("acme", quota)).exceeded for _ in range(2)] == [None, "requests"]
    assert await database.read(lambda c: c.scalars(select(tables.buckets.c.account)).all()) == ["acme"]
