"""Locks by name, for writers that must take turns although they share no row."""

import zlib
from collections.abc import Iterable

from sqlalchemy import Connection, text

_LOCK = text("SELECT pg_advisory_xact_lock(number) FROM unnest(CAST(:numbers AS bigint[])) AS number")


def lock(connection: Connection, names: Iterable[str]) -> None:
    """Hold these until the write transaction ends. Call it once: locks are taken in order, or could deadlock.

    On SQLite a writer is alone already.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(_LOCK, {"numbers": sorted({zlib.crc32(name.encode()) for name in names})})
