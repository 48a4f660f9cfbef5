"""Stored responses of `/v1/responses`. Each row holds its whole conversation, so none depends on another."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    LargeBinary,
    Table,
    Text,
    delete,
    func,
    insert,
    select,
)

from serve_app.accounting.store.locks import lock
from serve_app.accounting.store.schema import metadata

_ROWS_PER_DELETE = 64

responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False, index=True),  # Unix seconds
    # The bytes of this row and of all that its tenant stored before it. A limit on size then needs no sum.
    Column("end_offset", BigInteger, nullable=False),
    Column("memory_bytes", BigInteger, nullable=False),  # about what the row takes once it is parsed
    # Both are JSON, compressed with zlib.
    Column("response", LargeBinary, nullable=False),
    Column("history", LargeBinary, nullable=False),
    Index("ix_responses_tenant", "tenant", "end_offset"),
)


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    created_at: int
    memory_bytes: int
    response: bytes
    history: bytes


def add(connection: Connection, tenant: str, row: StoredResponse, max_bytes: int) -> None:
    """Also deletes the tenant's oldest rows, if those after them take `max_bytes`."""
    lock(connection, [f"responses/{tenant}"])
    own = responses.c.tenant == tenant
    end = connection.scalar(select(func.max(responses.c.end_offset)).where(own)) or 0
    end += len(row.response) + len(row.history)
    values = {name: getattr(row, name) for name in StoredResponse.__slots__}
    connection.execute(insert(responses).values(values | {"tenant": tenant, "end_offset": end}))
    oldest = select(responses.c.id).where(own, responses.c.end_offset <= end - max_bytes)
    connection.execute(delete(responses).where(responses.c.id.in_(oldest.scalar_subquery())))


def read(connection: Connection, tenant: str, response_id: str, column: str, since: float) -> Any:
    """One column of a row that was stored after `since`, or None."""
    found = responses.c.id == response_id, responses.c.tenant == tenant, responses.c.created_at >= since
    return connection.scalar(select(responses.c[column]).where(*found))


def remove(connection: Connection, tenant: str, response_id: str) -> bool:
    query = delete(responses).where(responses.c.id == response_id, responses.c.tenant == tenant)
    return bool(connection.execute(query).rowcount)


def delete_old_responses(connection: Connection, before: float) -> int:
    """Deletes a few, and tells how many."""
    some = select(responses.c.id).where(responses.c.created_at < before).limit(_ROWS_PER_DELETE)
    return connection.execute(delete(responses).where(responses.c.id.in_(some.scalar_subquery()))).rowcount
