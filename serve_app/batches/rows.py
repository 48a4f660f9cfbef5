"""What the tables of files and batches share: ids, and lists that are read a page at a time."""

import re
import secrets
import time
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection, RowMapping, Select, Table

T = TypeVar("T")

ID_PATTERN = r"^(file-|batch_)[0-9a-f]{32}$"


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def is_id(text: str) -> bool:
    """Checked before a query, since PostgreSQL fails on some characters that a URL can hold."""
    return re.fullmatch(ID_PATTERN, text) is not None


@dataclass(frozen=True, slots=True)
class Cursor:
    after: str | None
    limit: int
    newest_first: bool = True


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    has_more: bool


def read_page(connection: Connection, table: Table, query: Select[Any], cursor: Cursor) -> Page[RowMapping]:
    ids = table.c.id
    if cursor.after:
        query = query.where(ids < cursor.after if cursor.newest_first else ids > cursor.after)
    query = query.order_by(ids.desc() if cursor.newest_first else ids).limit(cursor.limit + 1)
    rows = list(connection.execute(query).mappings())
    return Page(rows[: cursor.limit], len(rows) > cursor.limit)
