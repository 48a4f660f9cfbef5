"""Change the database's tenants and keys. Each change is committed together with its audit event."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from model_runtime.errors import InvalidRequest
from serve_app.accounting.store.account_tables import audit, keys, revocations, tenants
from serve_app.accounting.store.locks import lock
from serve_app.tenants.access import Caller, key_revoked
from serve_app.tenants.file import Key, KeySettings, TenantSettings
from serve_app.tenants.keys import key_id

MAX_TENANTS = 10_000
MAX_KEYS_PER_TENANT = 1000

Action = Literal["tenant.create", "tenant.update", "tenant.delete", "key.create", "key.revoke"]


class NotFound(Exception):
    def __init__(self, what: Literal["tenant", "key"]) -> None:
        super().__init__(what)
        self.what = what


def as_written(settings: TenantSettings | KeySettings) -> dict[str, Any]:
    """The settings as a tenants file would have them, without defaults and without any key's hash."""
    return settings.model_dump(mode="json", exclude_defaults=True, exclude={"keys", "hash", "created"})


class Changes:
    """For one write transaction. These take turns, so events commit in the order of their ids.

    Raises RequestDenied if the actor's key has been revoked, even by a change that no ingress has seen yet.
    """

    def __init__(self, connection: Connection, actor: Caller) -> None:
        self._connection, self._actor = connection, actor
        lock(connection, ["admin:changes"])
        self._now = datetime.now(UTC)
        if self._is_revoked(str(actor.key_id)):
            raise key_revoked(actor.tenant)

    def put_tenant(self, name: str, settings: TenantSettings) -> None:
        before, after = self._settings_of(name), as_written(settings)
        if before is None:
            if (
                self._connection.execute(select(func.count()).select_from(tenants)).scalar_one()
                >= MAX_TENANTS
            ):
                raise InvalidRequest(f"The database holds its limit of {MAX_TENANTS:,} tenants.")
            self._revoke_all(name)  # keys that were added to a former tenant of the file with this name
            self._connection.execute(insert(tenants).values(name=name, settings=after))
            self._record("tenant.create", name, after=after)
        elif before != after:
            self._connection.execute(update(tenants).where(tenants.c.name == name).values(settings=after))
            self._record("tenant.update", name, before=before, after=after)

    def delete_tenant(self, name: str) -> None:
        if (before := self._settings_of(name)) is None:
            raise NotFound("tenant")
        self._revoke_all(name)
        self._connection.execute(delete(tenants).where(tenants.c.name == name))
        self._record("tenant.delete", name, before=before)

    def add_key(self, tenant: str, key_hash: str, settings: KeySettings, *, configured: bool) -> datetime:
        """`configured` says that the tenant is one of the file's. Returns the time of creation."""
        if not configured and self._settings_of(tenant) is None:
            raise NotFound("tenant")
        if len(self._keys_of(tenant)) >= MAX_KEYS_PER_TENANT:
            raise InvalidRequest(f"This tenant has its limit of {MAX_KEYS_PER_TENANT:,} keys. Revoke some.")
        id, after = key_id(key_hash), as_written(settings)
        row = {"id": id, "tenant": tenant, "settings": after | {"hash": key_hash}, "created": self._now}
        self._connection.execute(insert(keys).values(row))
        self._record("key.create", tenant, id, after=after)
        return self._now

    def revoke_key(self, tenant: str, id: str, configured: Sequence[Key]) -> None:
        """`configured` are the tenant's keys in the file. To revoke a key again does nothing."""
        known = {key.id: as_written(key) for key in configured} | self._keys_of(tenant)
        if self._is_revoked(id):
            return
        if id not in known:
            raise NotFound("key")
        self._revoke(tenant, id, known[id])

    def _revoke_all(self, tenant: str) -> None:
        for id, settings in self._keys_of(tenant).items():
            self._revoke(tenant, id, settings)

    def _revoke(self, tenant: str, id: str, settings: dict[str, Any]) -> None:
        self._connection.execute(delete(keys).where(keys.c.id == id))
        self._connection.execute(insert(revocations).values(key_id=id, time=self._now))
        self._record("key.revoke", tenant, id, before=settings)

    def _is_revoked(self, id: str) -> bool:
        return bool(self._connection.scalar(select(revocations.c.key_id).where(revocations.c.key_id == id)))

    def _settings_of(self, name: str) -> dict[str, Any] | None:
        row = self._connection.execute(select(tenants).where(tenants.c.name == name)).first()
        return None if row is None else dict(row.settings)

    def _keys_of(self, tenant: str) -> dict[str, dict[str, Any]]:
        rows = self._connection.execute(select(keys).where(keys.c.tenant == tenant))
        return {row.id: {name: each for name, each in row.settings.items() if name != "hash"} for row in rows}

    def _record(self, action: Action, tenant: str, key: str | None = None, **settings: Any) -> None:
        id = (self._connection.scalar(select(func.max(audit.c.id))) or 0) + 1
        actor = {"actor_tenant": self._actor.tenant, "actor_key": self._actor.key_id}
        event = {"id": id, "time": self._now, "action": action, "tenant": tenant, "key": key}
        self._connection.execute(insert(audit).values(event | actor | settings))


def read_events(
    connection: Connection, tenant: str | None, after: int | None, limit: int
) -> Sequence[Row[Any]]:
    """The newest first, beginning with the one that follows the event `after` in that order."""
    query = select(audit).order_by(audit.c.id.desc()).limit(limit)
    if tenant is not None:
        query = query.where(audit.c.tenant == tenant)
    if after is not None:
        query = query.where(audit.c.id < after)
    return connection.execute(query).all()
