"""Read the tenants, keys and revocations that the database holds."""

import json
import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, select

from serve_app.accounting.state_folder import state_folder
from serve_app.accounting.store.account_tables import audit, keys, revocations, tenants
from serve_app.accounting.store.database import Database
from serve_app.tenants.file import Key, Tenant

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)

_COPY_VERSION = 1
_NEWEST = select(audit.c.id, audit.c.time).order_by(audit.c.id.desc()).limit(1)


class StoredKey(Key):
    created: datetime


@dataclass(frozen=True, slots=True)
class Stored:
    """What the database held after one audit event. Never changed, so any thread may read it."""

    event: tuple[int, datetime] | None = None  # that event's id and time
    tenants: Mapping[str, Tenant] = field(default_factory=dict)  # without their keys
    keys: Mapping[str, tuple[StoredKey, ...]] = field(default_factory=dict)  # by tenant, also the file's
    revoked: frozenset[str] = frozenset()  # ids of keys


def read_stored(connection: Connection, known: Stored) -> Stored:
    """Return `known` itself if nothing has changed. Otherwise only the changed tenants are read again."""
    newest = next(((row.id, row.time) for row in connection.execute(_NEWEST).all()), None)
    if newest == known.event:
        return known
    tenant_rows, key_rows = select(tenants), select(keys).order_by(keys.c.created, keys.c.id)
    found_tenants: dict[str, Tenant] = {}
    found_keys: dict[str, tuple[StoredKey, ...]] = {}
    # After a backup has been restored, the known event is gone, or its id belongs to another.
    if known.event and known.event[1] == connection.scalar(
        select(audit.c.time).where(audit.c.id == known.event[0])
    ):
        since = select(audit.c.tenant).where(audit.c.id > known.event[0])
        changed = set(connection.scalars(since))
        tenant_rows = tenant_rows.where(tenants.c.name.in_(since))
        key_rows = key_rows.where(keys.c.tenant.in_(since))
        found_tenants = {name: each for name, each in known.tenants.items() if name not in changed}
        found_keys = {name: each for name, each in known.keys.items() if name not in changed}
    for row in connection.execute(tenant_rows):
        if tenant := _read(Tenant, row.settings, row.name):
            found_tenants[row.name] = tenant
    for row in connection.execute(key_rows):
        if key := _read(StoredKey, row.settings | {"created": row.created}, row.id):
            found_keys[row.tenant] = (*found_keys.get(row.tenant, ()), key)
    revoked = frozenset(connection.scalars(select(revocations.c.key_id)))
    return Stored(newest, found_tenants, found_keys, revoked)


def _read(model: type[M], settings: Any, name: str) -> M | None:
    """A row with a setting of a later release is left out, since that setting may be a limit."""
    try:
        return model.model_validate(settings)
    except ValidationError:
        logger.error("%s is locked out: this release cannot read its settings in the database", name)
        return None


class RevocationsCopy:
    """The revoked ids in a file of this machine, for an ingress that starts while the database is down."""

    def __init__(self, database: Database) -> None:
        self._path = state_folder() / "revoked" / f"{database.id}.v{_COPY_VERSION}.json"

    def read(self) -> frozenset[str]:
        try:
            return frozenset(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError) as error:
            logger.warning("Cannot read the revoked keys in %s: %s", self._path, error)
        return frozenset()

    def write(self, revoked: frozenset[str]) -> None:
        draft = Path(f"{self._path}.{secrets.token_hex(4)}")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_text(json.dumps(sorted(revoked)))
            os.replace(draft, self._path)
        except OSError as error:
            logger.warning("Cannot copy the revoked keys to %s: %s", self._path, error.strerror)
